"""How often values occur: `bincount`, histograms and `mode`."""

import math
from typing import Any

from torchkiln.common.dtypes import I64
from torchkiln.dialect import build, scalar
from torchkiln.dialect.scalar import Scalar, indices, lookup, read, select
from torchkiln.dialect.unbacked import settle
from torchkiln.ir.locations import current_line
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import axis_of, element, store
from torchkiln.passes.torch_to_kiln.compaction import flat
from torchkiln.passes.torch_to_kiln.scans import running
from torchkiln.passes.torch_to_kiln.scatters import scatter_at
from torchkiln.passes.torch_to_kiln.sorts import bisected, sort

PASS = Pass("convert-counting", "Turn histograms into scatters, and mode into a sort and a scan")


def _tally(result: Tensor, x: Tensor, bin: Scalar, weights: Tensor | None) -> Tensor:
    """Counts the elements in each bin. A bin that is out of range counts nothing."""
    dtype = result.dtype.widened
    each = build.compute(x.shape, element(flat(weights) if weights else 1, dtype))
    return scatter_at(build.compute(result.shape, scalar.number(0, dtype)), [bin], each, "sum")


def _extreme(x: Tensor, kind: str) -> Scalar:
    (found,) = build.compute_all(x.shape, [], [read(x).widened().reduce(kind)], [0], kind)
    return read(build.reshape(found, ()))


@PASS.rewrite("aten.bincount")
def bincount(result: Tensor, x: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    build.check(x.shape, read(x) < 0, f"an element of bincount{current_line()} is negative")
    largest = _extreme(build.convert(x, I64), "max").max(-1).min(1 << 62)  # So + 1 cannot wrap.
    settle(result.shape[0], (largest + 1).max(least))
    return build.convert(_tally(result, x, read(x).to(I64), weights), result.dtype)


def _span(x: Tensor, given: Any, widening: float) -> tuple[Scalar, Scalar]:
    """Returns the range of a histogram. One without width is widened."""
    dtype = x.dtype.widened
    if given or 0 in x.shape:
        low, high = (scalar.number(end, dtype) for end in given or (0, 1))
    else:
        low, high = _extreme(x, "min"), _extreme(x, "max")
        is_finite = (abs(low) < math.inf) & (abs(high) < math.inf)
        build.check((), ~is_finite, f"the range of the histogram{current_line()} is not finite")
    margin = select(low.equals(high), low.like(widening), 0)
    return low - margin, high + margin


@PASS.rewrite("aten.histc")
def histc(result: Tensor, x: Tensor, bins: int, *ends: float) -> Tensor:
    low, high = _span(x := flat(x), ends[0] != ends[1] and ends, 1)
    value = read(x).widened()
    bin = ((value - low) * bins / (high - low)).to(I64).min(bins - 1)
    counts = _tally(result, x, select((value >= low) & (value <= high), bin, -1), None)
    return build.convert(counts, result.dtype)


@PASS.rewrite("aten.histogram.bins_tensor")
def histogram(
    result: Tensor, x: Tensor, edges: Tensor, weights: Tensor | None, is_density: bool
) -> list[Tensor]:
    (bins,), value = result.shape, read(x := flat(x))
    bin = bisected(bins, lambda at: lookup(edges, [at]) > value) - 1
    counts = _tally(result, x, select(value <= lookup(edges, [bins]), bin, -1), weights)
    if not is_density:
        return [counts, edges]
    width = read(build.narrow(edges, 0, 1, bins)) - read(build.narrow(edges, 0, 0, bins))
    return [store(result, read(counts) / _extreme(counts, "sum") / width), edges]


@PASS.rewrite("aten.histogram.bin_ct")
def even_histogram(result: Tensor, x: Tensor, bins: int, ends: Any, *rest: Any) -> list[Tensor]:
    low, high = _span(flat(x), ends, 0.5)
    at, step = indices((bins + 1,))[0].to(low.dtype), (high - low) / bins
    # As linspace does, from both ends.
    edge = select(at < (bins + 1) // 2, low + step * at, high - step * (bins - at))
    return histogram(result, x, build.compute((bins + 1,), edge), *rest)


@PASS.rewrite("aten.mode")
def mode(result: Tensor, x: Tensor, axis: int, _keeps: bool) -> list[Tensor]:
    """Converts `mode`: the smallest of the commonest values, and its last position."""
    rows = build.move_axis(build.with_rank(x, max(x.rank, 1)), axis_of(axis, x.rank), -1)
    values, positions = sort(rows, rows, -1, False)
    *row, at = indices(shape := rows.shape)
    is_first = read(values).widened().compare("ne", lookup(values, [*row, at - 1]).widened())
    run = at - read(running("max", build.compute(shape, select(is_first, at, 0)), -1))
    end = select(run.equals(run.reduce("max")), at, shape[-1]).reduce("min")
    (ends,) = build.compute_all(shape, [], [end], [rows.rank - 1], "mode")
    at_end = [*indices(ends.shape)[:-1], read(ends)]
    found = (build.compute(ends.shape, lookup(y, at_end)) for y in (values, positions))
    return [build.reshape(y, result.shape) for y in found]
