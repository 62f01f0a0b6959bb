"""torchvision's `nms`, `batched_nms`, `roi_align` and `roi_pool`."""

import numpy as np

from torchkiln.common.dtypes import BOOL, I32, I64
from torchkiln.dialect import build, scalar
from torchkiln.dialect.scalar import Operand, Scalar, indices, lookup, read, select
from torchkiln.dialect.sequential import Nms
from torchkiln.dialect.unbacked import require, unbacked_size
from torchkiln.ir.locations import current_line
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.passes.torch_to_kiln.compaction import picked, placed, taken
from torchkiln.passes.torch_to_kiln.scans import running
from torchkiln.passes.torch_to_kiln.sorts import order_of

PASS = Pass("convert-detection", "Turn nms into kiln.nms, and pooled regions into kiln.map")

_MOST_SAMPLES = 4096  # Along one side of a bin. A wild box would keep a call busy for days.
_FARTHEST = 1 << 22  # Of a corner, so that f32 holds each pixel's position exactly.
_LOWEST = float(np.finfo(np.float32).min)  # Where roi_pool's maximum starts, whatever the dtype.


def _require_floats(**operands: Tensor) -> None:
    for name, tensor in operands.items():
        if not tensor.dtype.is_float:
            raise NoMatch(f"its {name} must be floats, not {tensor.dtype}. Convert with .float()")


def _kept(boxes: Tensor, order: Tensor, starts: Tensor, threshold: float) -> Tensor:
    _require_floats(boxes=boxes)
    if not isinstance(threshold, int | float):
        raise NoMatch("its threshold is computed at run time")
    row, corner = indices(shape := (*order.shape, 4))
    ordered = build.compute(shape, lookup(boxes, [lookup(order, [row]), corner]).widened(), "nms")
    types = (TensorType(order.shape, BOOL),)
    return Nms(boxes=ordered, starts=starts, threshold=threshold, types=types).emit()


@PASS.rewrite("torchvision.nms")
def nms(result: Tensor, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    order = order_of(scores, descending=True)
    kept = _kept(boxes, order, build.compute(order.shape, scalar.size(0)), threshold)
    return picked(kept, result.shape[0], order)


@PASS.rewrite("kiln.batched_nms")
def batched_nms(
    result: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float
) -> Tensor:
    by_score = order_of(scores, descending=True)
    by_class = order_of(taken(classes, by_score))
    order = taken(by_score, by_class)
    ordered, (at,) = taken(classes, order), indices(order.shape)
    is_first = read(ordered).compare("ne", lookup(ordered, [at - 1]))
    starts = running("max", build.compute(order.shape, select(is_first, at, 0)), 0)
    kept = placed(_kept(boxes, order, starts, threshold), read(by_class), order.shape[0])
    return picked(kept, result.shape[0], by_score)


def _check_regions(name: str, image: Tensor, regions: Tensor) -> None:
    _require_floats(input=image, boxes=regions)
    owner = lookup(regions, [*indices(regions.shape[:1]), 0]).widened()
    is_known = (owner > -1) & (owner < owner.like(image.shape[0]))
    build.check(regions.shape[:1], ~is_known, f"a region of {name}{current_line()} names no image")


def _neighbours(x: Scalar, size: Size) -> list[tuple[Scalar, Scalar]]:
    """Returns the index and the weight of each neighbour along one axis."""
    is_inside = (x >= -1) & (x <= x.like(size))
    x = select(is_inside, x, 0).max(0).min(x.like(size - 1))
    low = x.apply("floor")
    weights = (select(is_inside, weight, 0) for weight in (1 - (x - low), x - low))
    return list(zip((low.to(I64), (low.to(I64) + 1).min(size - 1)), weights))


@PASS.rewrite("torchvision.roi_align")
def roi_align(
    result: Tensor,
    image: Tensor,
    regions: Tensor,
    scale: float,
    height: Size,
    width: Size,
    samples: int,
    aligns: bool,
) -> Tensor:
    _check_regions("roi_align", image, regions)
    count, channels = result.shape[:2]

    def extent(region: Scalar, axis: int, bins: Size) -> tuple[Scalar, Scalar, Scalar]:
        """Returns where a region starts, the size of a bin, and the number of samples in one."""
        start, end = (
            lookup(regions, [region, axis + corner]).widened() * scale - 0.5 * aligns
            for corner in (1, 3)
        )
        size = (end - start if aligns else (end - start).max(1)) / start.like(bins)
        return start, size, size.like(samples) if samples > 0 else size.apply("ceil")

    def most_samples(axis: int, bins: Size) -> Size:
        if samples > 0:
            return samples
        own = extent(indices((count,))[0], axis, bins)[2]
        own = select(own > 0, own.min(_MOST_SAMPLES + 1), 0).to(I32).reduce("max").max(0)
        most = read(build.reshape(build.compute_all((count,), [], [own], [0], "size")[0], ()))
        message = f"a region of roi_align{current_line()} has bins of over {_MOST_SAMPLES} pixels"
        require(most <= _MOST_SAMPLES, message)
        return unbacked_size("the number of samples in a bin", most.max(1))

    shape = (count, height, width, most_samples(1, height), most_samples(0, width), channels)
    region, row, column, down, across, channel = indices(shape)

    def taps(axis: int, bins: Size, at: Scalar, sample: Scalar) -> list[tuple[Scalar, Scalar]]:
        start, size, own = extent(region, axis, bins)
        at, sample = at.to(size.dtype), sample.to(size.dtype)
        x = start + at * size + (sample + 0.5) * size / own
        pairs = _neighbours(select(sample < own, x, -2), image.shape[3 - axis])
        return [(index, weight / own.max(1)) for index, weight in pairs]

    pixels, batch = build.move_axis(image, 1, -1), lookup(regions, [region, 0]).to(I64)
    xs, ys = taps(0, width, column, across), taps(1, height, row, down)
    first, *others = (
        lookup(pixels, [batch, y, x, channel]).widened() * (x_weight * y_weight)
        for y, y_weight in ys
        for x, x_weight in xs
    )
    total = sum(others, first).reduce("sum").to(result.dtype)
    (pooled,) = build.compute_all(shape, [], [total], [3, 4], "roi_align")
    return build.move_axis(build.reshape(pooled, (count, height, width, channels)), -1, 1)


@PASS.rewrite("torchvision.roi_pool")
def roi_pool(
    result: Tensor, image: Tensor, regions: Tensor, scale: float, height: Size, width: Size
) -> list[Tensor | None]:
    """Converts `roi_pool`. Its other result serves only the backward pass."""
    _check_regions("roi_pool", image, regions)
    count, channels = result.shape[:2]

    def corner(region: Scalar, column: Operand) -> Scalar:
        x = lookup(regions, [region, column]).widened() * scale
        whole = abs(x).apply("floor")
        rounded = whole + (abs(x) - whole >= 0.5).to(x.dtype)  # Halves go away from zero.
        return select(x < 0, -rounded, rounded)

    def extent(region: Scalar, at: Scalar, axis: int, bins: Size) -> list[Scalar]:
        """Returns a bin's first pixel and its end."""
        start, end = (corner(region, axis + column) for column in (1, 3))
        size = (end - start + 1).max(1) / start.like(bins)
        edges = (
            (at.to(size.dtype) * size).apply("floor"),
            ((at + 1).to(size.dtype) * size).apply("ceil"),
        )
        return [
            select(x + start > 0, x + start, 0).min(x.like(image.shape[3 - axis])).to(I32).to(I64)
            for x in edges
        ]

    def largest(axis: int, bins: Size) -> Size:
        region, at = indices((count, bins))
        first, end = extent(region, at, axis, bins)
        (most,) = build.compute_all(
            (count, bins), [], [(end - first).to(I32).reduce("max")], [0, 1], "size"
        )
        return unbacked_size("the number of pixels in a bin", read(build.reshape(most, ())).max(1))

    region, column = indices((count, 4))
    message = f"a region of roi_pool{current_line()} has a corner that is NaN or over {_FARTHEST}"
    build.check((count, 4), ~(abs(corner(region, column + 1)) <= _FARTHEST), message)
    shape = (count, height, width, largest(1, height), largest(0, width), channels)
    region, row, column, down, across, channel = indices(shape)
    (left, right), (top, bottom) = extent(region, column, 0, width), extent(region, row, 1, height)
    pixels, batch = build.move_axis(image, 1, -1), lookup(regions, [region, 0]).to(I64)
    pixel = lookup(pixels, [batch, top + down, left + across, channel]).widened()
    counts = (top + down < bottom) & (left + across < right) & (pixel > _LOWEST)
    peak = select(counts, pixel, _LOWEST).reduce("max")
    value = select((bottom > top) & (right > left), peak, 0).to(result.dtype)
    (pooled,) = build.compute_all(shape, [], [value], [3, 4], "roi_pool")
    return [build.move_axis(build.reshape(pooled, (count, height, width, channels)), -1, 1), None]
