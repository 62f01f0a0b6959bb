"""After a failed verification: the first op that departs from eager, and which flags cure it.

Returning every intermediate tensor would undo the folds and fusions that may be at fault. So the
model is cut short instead, and compiled again, in a binary search.
"""

import bisect
import functools
import time
from collections.abc import Iterator
from dataclasses import replace

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.options import Options
from torchkiln.ir.locations import at_line
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.runtime.module import Module, engine_of, entry_of
from torchkiln.verify.calls import verify
from torchkiln.verify.comparison import Disagreement
from torchkiln.verify.probes import Probes
from torchkiln.verify.tolerance import compare, error_of
from torchkiln.verify.traced import Traced


def diagnose(
    found: Disagreement, module: Module, traced: Traced, options: Options
) -> Iterator[str]:
    options = replace(options, samples=False, cache=False, dump_ir=None)
    try:
        yield _first_departure(found, traced, options)
    except Exception as error:  # The mismatch is what matters.
        yield f"The search for its first op failed: {summarize(error)}"
    kernels = [kernel["op"] for kernel in engine_of(module).archive.metadata.kernels.values()]
    for flag, applies in (
        ("exact", any("winograd" in op for op in kernels)),
        ("portable", bool(kernels)),
    ):
        if not getattr(options, flag):
            cures = applies and _passes(traced, replace(options, **{flag: True}))  # type: ignore[arg-type]
            yield f"--{flag} {'cures' if cures else 'does not cure'} it."


def _passes(traced: Traced, options: Options) -> bool:
    try:
        verify(IreeBackend(options).build(traced), traced, options)
    except KilnError:
        return False
    return True


def _first_departure(found: Disagreement, traced: Traced, options: Options) -> str:
    reference = traced.references[found.entry_point]
    probes, deadline = Probes(reference), time.monotonic() + options.time_limit

    @functools.cache
    def errors_after(position: int) -> tuple[float, float] | None:
        """Returns our error and eager's against f64, if a tensor is wrong once this op has run."""
        if time.monotonic() > deadline:
            raise KilnError(
                f"it ran past the limit of {options.time_limit:g} s. Raise it with --time-limit."
            )
        nodes = probes.alive_after(position + 1)
        module = IreeBackend(options).build(Traced({"main": reference}, nodes))
        results, _ = entry_of(module, "main").run(found.inputs)
        expected = zip(
            probes.eager(found.inputs, nodes), probes.eager(found.inputs, nodes, f64=True)
        )
        for ours, (eager, exact) in zip(results, expected):
            tolerance, quantized = found.tolerance, reference.is_quantized
            if not compare(ours, eager, tolerance, quantized=quantized, in_f64=exact.copy).passed:
                return error_of(ours, exact), error_of(eager, exact)
        return None

    positions = range(len(probes.ops))
    first = bisect.bisect_left(
        positions, True, key=lambda position: errors_after(position) is not None
    )
    if first not in positions or (errors := errors_after(first)) is None:
        return (
            "No op departs from eager in a first call, so look at the state, or at Python code "
            "that export did not see."
        )
    op, line = probes.describe(first)
    return (
        f"It first departs at {op}{at_line(line)}: its error against f64 is {errors[0]:.1e}, and "
        f"eager's own is {errors[1]:.1e}."
    )
