"""Warnings about what a compile did differently from what was asked."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln.common.expressions import evaluate, symbols_in
from torchkiln.common.options import Options
from torchkiln.common.shapes import describe_guard, describe_size
from torchkiln.common.signature import Signature, Symbol
from torchkiln.frontend.compat.private import BatchNorm
from torchkiln.frontend.sources.source import Source
from torchkiln.ir.locations import at_line
from torchkiln.runtime.module import Module, engine_of

_log = logging.getLogger("torchkiln")
_MOST_SIZES_TRIED = 64


def give_notices(module: Module, sources: Mapping[str, Source], options: Options) -> None:
    metadata = engine_of(module).archive.metadata
    for signature in metadata.entry_points:
        for notice in _narrowed(signature, sources[signature.name]):
            _log.warning("torchkiln: %s", notice)
    if metadata.verification["status"] == "unverified" and "calls" in metadata.verification:
        _log.warning("torchkiln: the module is unverified: %s", metadata.verification["reason"])
    for source in sources.values():
        if name := _norm_in_training(source.model):
            _log.warning(
                "torchkiln: the batch norm '%s' is in training mode, so it uses each batch's own "
                "statistics and updates the running ones. For inference, call model.eval() first.",
                name,
            )
    changed = {
        "quantize": metadata.quantization and metadata.quantization["layers"].keys() - {"floats"},
        "precision": options.precision == "tf32" or metadata.rewrites.get("narrow-operands"),
    }
    for option, choice in options.roundings.items():
        if not changed[option]:
            _log.warning(
                "torchkiln: the %s option changed nothing: the model has no layer that %s applies "
                "to.",
                option,
                choice,
            )


def name_fallbacks(places: Iterable[tuple[str, str | None]]) -> None:
    for op, line in dict.fromkeys(places):
        _log.warning(
            "torchkiln: the %s%s runs on IREE's generic code, which may be slow. "
            "`kiln explain` says why.",
            op,
            at_line(line),
        )


def _norm_in_training(model: Any) -> str | None:
    if isinstance(model, ExportedProgram):
        nodes = (x for x in model.graph.nodes if x.target is torch.ops.aten.batch_norm.default)
        return next((x.name for x in nodes if x.args[5] and x.args[3] is not None), None)
    norms = ((name, x) for name, x in model.named_modules() if isinstance(x, BatchNorm))
    return next(
        (name or "model" for name, x in norms if x.training and x.track_running_stats), None
    )


def _narrowed(signature: Signature, source: Source) -> Iterator[str]:
    """Yields a notice for each size whose range is narrower than declared, unless it lost only
    0.
    """
    declared = source.dimensions() if source.declares_ranges else {}
    for symbol in signature.symbols:
        asked = declared.get((symbol.input, symbol.axis))
        if asked is None:
            continue
        name = describe_size(signature, symbol.input, symbol.axis)
        least, most = max(getattr(asked, "min", None) or 0, 1), getattr(asked, "max", None)
        low, high = (
            x if x is None else x * symbol.scale + symbol.offset
            for x in (symbol.minimum, symbol.maximum)
        )
        if broken := _broken_guard(signature, symbol, most):
            yield f"{name} cannot take every size that was declared: {broken}."
        elif (low or 0) > least + symbol.scale - 1:
            yield f"{name} was declared from {least}, but the model needs at least {low}."
        elif isinstance(most, int) and high is not None and high < most - symbol.scale + 1:
            yield f"{name} was declared up to {most}, but the model allows at most {high}."


def _broken_guard(signature: Signature, symbol: Symbol, most: object) -> str | None:
    """Describes a guard on this symbol alone that refuses some size in its range."""
    top = symbol.maximum or (most if isinstance(most, int) else 1 << 20)
    values = [*range(max(symbol.minimum, 1), top + 1)[:_MOST_SIZES_TRIED], top]
    for guard in signature.rules:
        if symbols_in(guard.condition) == {symbol.name}:
            with contextlib.suppress(ZeroDivisionError):
                if not all(evaluate(guard.condition, {symbol.name: x}.__getitem__) for x in values):
                    return describe_guard(signature, guard)
    return None
