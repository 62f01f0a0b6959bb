"""Compiling graphs, several to a module, and comparing each call with eager."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from fuzz import graphs
from support import metal, standin
from support.gpus import open_at_low_priority
from support.libraries import as_library

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.common.torch_tensors import to_array
from torchkiln.driver.trace import trace
from torchkiln.dynamo import backend
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.runtime.module import entry_of
from torchkiln.targets.iree import CompilerError
from torchkiln.verify.tolerance import error_of, is_rounding

ROUTES = {
    "default": {},
    "library": {},
    "portable": {"portable": True},
    "cuda": {"target": "cuda"},
    "vulkan": {"target": "vulkan"},
    "metal": {"target": "metal"},
    "torch.compile": {},
}
FAULTS = ("wrong", "misses an error", "internal error", "crashed", "hung")
NUDGES = 6
PRODUCTS = "matmul|linear|conv|bmm|attention|gru|fft"
LIMITED_ROUTES = ("vulkan", "metal")  # The manual says that they lack f64 and subnormal numbers.


class AttentionAsDefined(torch.overrides.TorchFunctionMode):
    """Where a score is not finite, PyTorch's own kernels disagree. The manual gives our answer."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is not F.scaled_dot_product_attention:
            return result
        query, key, value = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in args)
        scores = query @ key.mT / query.size(-1) ** 0.5
        is_usual = scores.isfinite().all(-1, keepdim=True)
        if kwargs["is_causal"]:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        defined = torch.ops.aten._safe_softmax(scores, -1) @ value
        return torch.where(is_usual, result, defined.to(result.dtype))


class Flushing(torch.overrides.TorchFunctionMode):
    """These functions may flush subnormal numbers, so what that changes has no one right value."""

    def __init__(self, names):
        super().__init__()
        self._names = names

    def __torch_function__(self, func, types, args=(), kwargs=None):
        torch.set_flush_denormal(bool(re.search(self._names, func.__name__)))
        try:
            return func(*args, **(kwargs or {}))
        finally:
            torch.set_flush_denormal(False)


class NudgingTransforms(torch.overrides.TorchFunctionMode):
    """Moves an FFT's input by a rounding. No nudge of the graph's inputs gets past a comparison,
    and a constant signal's bins are zero or nearly so, by the algorithm.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.fft.rfft:
            noise = torch.randn(args[0].shape, generator=torch.Generator().manual_seed(0))
            args = (args[0] * (1 + 1e-6 * noise), *args[1:])
        return func(*args, **(kwargs or {}))


def draw(seed, route):
    if route in LIMITED_ROUTES:
        return graphs.draw(seed, lacks=("double", "subnormal", "tiny values"))
    return graphs.draw(seed)


@metal.standing_in()
def check(batch, route):
    """For each graph, its outcome and the details."""
    if route == "torch.compile":
        return [_check_backend(graph) for graph in batch]
    {"cuda": standin.library, "vulkan": open_at_low_priority}.get(route, tuple)()
    options = Options(verify=False, samples=False, cache=False, **ROUTES[route])
    names = ["main", *(f"graph{i}" for i in range(1, len(batch)))]
    try:
        traced = trace({name: graph.source() for name, graph in zip(names, batch)})
        module = IreeBackend(options).build(traced)
        module = as_library(module) if route == "library" else module
    except Exception as error:
        if len(batch) > 1:
            return [outcome for graph in batch for outcome in check([graph], route)]
        is_refusal = isinstance(error, KilnError) and not isinstance(error, CompilerError)
        return [("refused" if is_refusal else "internal error", f"{error!r:.300}")]
    flushed = ".*" if route in LIMITED_ROUTES else PRODUCTS
    return [
        _compare(x, entry_of(module, name), traced.references[name], flushed)
        for name, x in zip(names, batch)
    ]


class Backend:
    """A graph with breaks under torch.compile, called as an entry point is."""

    def __init__(self, graph, backend, **options):
        torch.compiler.reset()
        function = replace(graph, has_breaks=True).function()
        self._call = torch.compile(function, backend=backend, dynamic=graph.is_dynamic, **options)

    def accepts(self, _shapes):
        return True

    def run(self, inputs):
        tensors = list(map(torch.from_numpy, inputs))
        try:
            results = self._call(*tensors)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            raise KilnError(repr(error)[:300]) from error
        return ([to_array(x) for x in (*results, *tensors)],)


def _check_backend(graph):
    # The inputs too, since a statement may write to them.
    whole = replace(graph, is_dynamic=False, outputs=(*graph.outputs, *graphs.INPUTS))
    try:
        reference = trace({"main": whole.source()}).references["main"]
    except KilnError as error:
        return "refused", f"{error!r:.300}"
    with mock.patch("torchkiln.dynamo.subgraph._log") as log:
        ours = Backend(graph, backend, options={"verify": False, "cache": False})
        outcome = _compare(graph, ours, reference)
    if outcome[0] in FAULTS and _compare(graph, Backend(graph, "aot_eager"), reference) == outcome:
        return "refused", f"PyTorch's own tracing fails too: {outcome[1]}"
    if outcome[0] == "agrees" and log.warning.called:
        return "refused", log.warning.call_args.args[1]
    return outcome


def _compare(graph, entry, reference, flushed=PRODUCTS):
    for call, tensors in enumerate(graph.calls()):
        inputs = [x.numpy() for x in tensors]
        where = f"call {call}, shapes {[x.shape for x in inputs]}"
        if call and not entry.accepts(tuple(x.shape for x in inputs)):
            continue  # Refused by a rule on its sizes.
        try:
            expected = reference.run(inputs)
        except Exception as error:
            expected = error
        try:
            found = entry.run([x.copy() for x in inputs])[0]
        except KilnError as error:
            if isinstance(expected, Exception):
                continue
            return "wrong", f"{where}: eager answers, and we raise: {error}"
        except Exception as error:
            return "internal error", f"{where}: {error!r:.300}"
        if isinstance(expected, Exception):
            return "misses an error", f"{where}: eager raises {expected!r:.200}"
        for position, (ours, theirs) in enumerate(
            zip(found, expected, strict=not isinstance(entry, Backend))
        ):
            if _agrees(reference, inputs, position, ours, theirs, flushed):
                continue
            with AttentionAsDefined():
                defined = reference.run(inputs)[position]
                agrees = _agrees(reference, inputs, position, ours, defined, flushed)
            if not agrees:
                return "wrong", f"{where}: result {position} is off by {error_of(ours, theirs):.2g}"
    return "agrees", ""


def _agrees(reference, inputs, position, ours, theirs, flushed):
    limit = reference.tolerances[position]
    if ours.dtype != theirs.dtype:
        return False
    if ours.shape != theirs.shape:  # A size that depends on values may depend on flushing too.
        with Flushing(flushed):
            theirs = reference.run(inputs)[position]
        return ours.shape == theirs.shape and error_of(ours, theirs) <= limit
    if error_of(ours, theirs) <= limit:
        return True
    try:
        exact = reference.run(inputs, f64=True)[position]
    except RuntimeError:
        exact = theirs
    if is_rounding(ours, theirs, exact, limit):
        return True
    # An element that moves as much when the inputs move by a rounding has no one right value.
    steady = _is_near(exact, theirs, limit)
    for mode in (Flushing(flushed), NudgingTransforms()):
        with mode:
            steady &= _is_near(reference.run(inputs)[position], theirs, limit)
    for seed in range(NUDGES):
        chance = np.random.default_rng(seed)
        nudged = [
            (x * (1 + chance.normal(0, max(limit / 50, 1e-6), x.shape))).astype(x.dtype)
            if x.dtype.kind == "f"
            else x
            for x in inputs
        ]
        steady &= _is_near(reference.run(nudged)[position], theirs, limit)
    return error_of(np.where(steady, ours, theirs).astype(theirs.dtype), theirs) <= limit


def _is_near(first, second, limit):
    if first.shape != second.shape:
        return False
    first, second = first.astype(np.float64), second.astype(np.float64)
    return np.isclose(first, second, rtol=limit / 2, atol=0, equal_nan=True)
