"""`kiln explain`: running every pass but not IREE, and reporting what each pass did."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torchkiln import passes
from torchkiln.common.options import QUANTIZATIONS, Options
from torchkiln.driver.calibration import calibrate, check_request
from torchkiln.driver.trace import trace
from torchkiln.frontend.compat.quiet import one_at_a_time
from torchkiln.frontend.sources.source import Source
from torchkiln.ir.locations import IllegalOp, at_line, source_line
from torchkiln.ir.program import Remark, torch_ops
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.torch_ops import op_name
from torchkiln.lowering import PORTABLE
from torchkiln.lowering.host import ops
from torchkiln.pipeline.iree_backend import IreeBackend, Lowered
from torchkiln.pipeline.legality import find_unsupported
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.registry import Registry
from torchkiln.targets import find_target
from torchkiln.tuning.store import with_stored_schedules

# What a near miss was not, by the first word of its pass.
_VERBS = {
    "fold": "folded",
    "fuse": "fused",
    "outline": "outlined as an RMSNorm",
    "integer": "computed in int8",
    "int4": "stored in 4 bits",
    "quantize": "quantized",
    "narrow": "given 16-bit operands",
    "split": "split",
    "place": "stored in place",
    "cpu": "given a tuned kernel",
    "cuda": "given a tuned kernel",
}
_REWRITING = (
    "raise",
    "fold",
    "fuse",
    "fuse-cpu",
    "fold-depth-taps",
    "split-windows",
    "f16-weights",
    *(f"quantize-{x}" for x in QUANTIZATIONS),
)
_TO_IREE = {step.name for step in PORTABLE if step.name.startswith("lower-")} - {ops.PASS.name}


def _counted(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        dict(row, count=count) for row, count in Counter(tuple(row.items()) for row in rows).items()
    ]


def _places(pairs: Iterable[tuple[str, str | None]]) -> list[dict[str, Any]]:
    return _counted({"op": op.removeprefix("kiln."), "source": source} for op, source in pairs)


def explain(
    sources: Mapping[str, Source],
    options: Options,
    progress: Progress | None = None,
    batches: Iterable[Any] | None = None,
    generator: Any = None,
) -> dict[str, Any]:
    """Returns what `kiln explain --json` prints."""
    backend, progress = IreeBackend(with_stored_schedules(options)), progress or Progress()
    if batches is not None:
        check_request(batches, options, generator)
    with one_at_a_time(), progress.stage("export", options.time_limit):
        traced = trace(sources, progress)
    if batches is not None and not generator:  # Texts change only the weights' values.
        with progress.stage("calibrate", options.time_limit):
            backend.calibration = calibrate(traced, batches, options, progress).statistics
    with backend.dry_run(traced, progress) as lowered:
        illegal_ops = find_unsupported(
            lowered.program, lowered.illegal_ops, backend.target, options
        )
        return {"target": backend.target.name, **_report(lowered, illegal_ops)}


def _near_miss(remark: Remark) -> dict[str, Any]:
    op = remark.op.removeprefix("kiln.")
    noun = {"map": "elementwise op"}.get(op, op if "." in op else op.replace("_", " "))
    verb = _VERBS.get(remark.pass_name.partition("-")[0], "rewritten")
    message = f"{noun}{at_line(remark.source)} not {verb}: {remark.reason}"
    return {
        "pass": remark.pass_name,
        "op": op,
        "source": remark.source,
        "reason": remark.reason,
        "message": message,
    }


def _report(lowered: Lowered, illegal_ops: list[IllegalOp]) -> dict[str, Any]:
    program, kernels = lowered.program, lowered.kernels
    refused = {(x.op, x.source) for x in illegal_ops}
    applied = [x for x in program.remarks if x.reason is None]
    # A pass that runs twice meets the same near miss twice.
    misses = dict.fromkeys(
        x for x in program.remarks if x.reason and (x.op, x.source) not in refused
    )
    by_iree = [
        (x.op, x.source) for x in applied if x.pass_name in _TO_IREE and x.op != "kiln.reshape"
    ]
    unconverted = [(op_name(op), source_line(op.location)) for op in torch_ops(program)]
    counts = Counter(x.pass_name for x in applied if x.pass_name in summaries())
    return {
        "rewrites": dict(counts),
        "near_misses": [_near_miss(x) for x in misses],
        "tuned_kernels": _places((x.op, x.source) for x in reversed(kernels.dispatches)),
        "schedules": _counted(
            {"schedule": str(x.candidate), "source": x.source} for x in reversed(kernels.choices)
        ),
        "iree_kernels": _places(by_iree + [place for place in unconverted if place not in refused]),
        "unsupported": _counted(
            {"op": x.op, "source": x.source, "reason": x.reason} for x in illegal_ops
        ),
    }


@functools.cache
def summaries() -> dict[str, str]:
    """Returns the summary of each pass that rewrites ops into other ops, by the pass's name."""
    steps = [
        *Registry(find_target("cpu"), Options()).steps(*_REWRITING),
        *passes.BEFORE_CPU_KERNELS,
    ]
    rewriting = (step for step in steps if isinstance(step, Pass))
    return {part.name: part.summary for step in rewriting for part in step.parts or [step]}
