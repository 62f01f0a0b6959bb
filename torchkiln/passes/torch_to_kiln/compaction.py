"""Stream compaction: packing together the elements that a mask picks, in linear time."""

from torchkiln.common.dtypes import BOOL, I64
from torchkiln.dialect import Scatter, build, scalar
from torchkiln.dialect.scalar import Scalar, indices, lookup, read, select
from torchkiln.dialect.unbacked import settle
from torchkiln.ir.sizes import Shape, Size
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.scans import running


def flat(x: Tensor) -> Tensor:
    return build.reshape(x, [x.type.count])


def counted(mask: Tensor) -> Tensor:
    """Returns, for each element in order, how many up to it are not zero."""
    return running("sum", flat(build.convert(mask, BOOL)), 0)


def last_of(totals: Tensor) -> Scalar:
    """Returns the last of the running counts, or zero if there are none."""
    return lookup(totals, [totals.shape[0] - 1])


def placed(values: Tensor, places: Scalar, count: Size, fill: float = 0) -> Tensor:
    """Returns a vector with each of `values` at its own place.

    One that is out of range is dropped.
    """
    (length,) = values.shape
    blank = build.compute((count, 1), scalar.number(fill, values.dtype))
    scattered = Scatter(
        destination=blank,
        rows=build.compute((length,), places, "places"),
        updates=build.reshape(values, (length, 1)),
        distinct=True,
        types=(blank.type,),
    )
    return flat(scattered.emit())


def packed(values: Tensor, mask: Tensor, totals: Tensor, count: Size, fill: float = 0) -> Tensor:
    """Returns the first `count` of `values` where `mask` holds. `totals` have counted it."""
    places = select(read(flat(mask)).to(BOOL), read(totals) - 1, -1)
    return placed(flat(values), places, count, fill)


def taken(vector: Tensor, positions: Tensor) -> Tensor:
    return build.compute(positions.shape, lookup(vector, [read(positions)]))


def numbering(count: Size) -> Tensor:
    return build.compute((count,), indices((count,))[0])


def picked(mask: Tensor, count: Size, values: Tensor | None = None) -> Tensor:
    """Returns `values` where `mask` holds, or else their flat positions.

    It defines the size `count`.
    """
    totals = counted(mask)
    settle(count, last_of(totals), most=mask.type.count)
    return packed(values or numbering(mask.type.count), mask, totals, count)


def coordinates(position: Scalar, shape: Shape) -> list[Scalar]:
    """Returns the coordinates of a flat position."""
    at: list[Scalar] = []
    for size in reversed(shape[1:]):
        extent = scalar.size(size).max(1).to(I64)
        at, position = [position % extent, *at], position / extent
    return [position, *at] if shape else []
