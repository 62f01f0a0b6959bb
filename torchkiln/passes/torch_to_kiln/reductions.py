"""Sums, products, extrema and variance."""

from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.common.dtypes import BOOL, I64
from torchkiln.dialect import build
from torchkiln.dialect.scalar import Scalar, indices, read, select
from torchkiln.dialect.unbacked import rely_on
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import axes_of, widened

PASS = Pass("convert-reductions", "Turn reductions into kiln.map")

Axes = int | Sequence[int] | None


class Over:
    """Reductions of a tensor's shape over some of its axes."""

    def __init__(self, x: Tensor, axes: Axes) -> None:
        self.shape = x.shape or (1,)
        self.axes = axes_of(axes, len(self.shape))
        self.count = product(self.shape[axis] for axis in self.axes)

    def mean(self, value: Scalar) -> Scalar:
        return value.reduce("sum") / self.count

    def deviations(self, value: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """Returns the mean, the distance from it, and the biased variance.

        The second pass also sums what rounding left of the mean, so a large mean costs no accuracy.
        """
        rough = self.mean(value)
        offset = value - rough
        residue = self.mean(offset)
        variance = (self.mean(offset * offset) - residue * residue).max(0)
        return rough + residue, offset - residue, variance

    def emit(self, label: str, whole: Sequence[Scalar], reduced: Sequence[Scalar]) -> list[Tensor]:
        return build.compute_all(self.shape, whole, reduced, self.axes, label)

    def store(self, result: Tensor, value: Scalar, label: str) -> Tensor:
        return build.reshape(self.emit(label, [], [value.to(result.dtype)])[0], result.shape)


def _reduction(kind: str) -> Callable[..., Tensor]:
    def rewrite(result: Tensor, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
        over = Over(x, axes)
        rely_on(over.count, at_least=int(kind in ("max", "min")))  # Nothing has no extreme.
        return over.store(result, widened(x, result.dtype).reduce(kind), kind)

    return rewrite


def _over_everything(rewrite: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda result, x, *_: rewrite(result, x, None)


for _kind, _partial, _total in (
    ("sum", ("aten.sum.dim_IntList", "prims.sum"), "aten.sum"),
    ("product", ("aten.prod.dim_int", "prims.prod"), "aten.prod"),
    ("max", ("aten.amax", "prims.amax"), "aten.max"),
    ("min", ("aten.amin", "prims.amin"), "aten.min"),
):
    PASS.rewrite(*_partial)(_reduction(_kind))
    PASS.rewrite(_total)(_over_everything(_reduction(_kind)))


@PASS.rewrite("aten.any", "aten.any.dim", "aten.any.dims")
def any_(result: Tensor, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    truth = read(x).to(BOOL)
    if axes == []:
        return build.compute(result.shape, truth.to(result.dtype))
    return Over(x, axes).store(result, truth.to(I64).reduce("max") > 0, "any")


@PASS.rewrite("aten.mean.dim")
def mean(result: Tensor, x: Tensor, axes: Axes, *_: Any) -> Tensor:
    over = Over(x, axes)
    return over.store(result, over.mean(widened(x, result.dtype)), "mean")


PASS.rewrite("aten.mean")(_over_everything(mean))


@PASS.rewrite("aten.var.correction", "prims.var")
def variance(result: Tensor, x: Tensor, axes: Axes, correction: float | None, *_: Any) -> Tensor:
    over = Over(x, axes)
    biased = over.deviations(widened(x, result.dtype))[2]
    count = biased.like(over.count)
    freedom = (count - (1 if correction is None else correction)).max(0)
    return over.store(result, biased * count / freedom, "variance")


def first_at(value: Scalar, extreme: Scalar, position: Scalar) -> Scalar:
    """Returns the first position that holds the extreme, or a NaN."""
    found = value.equals(extreme) | value.is_nan()
    return select(found, position, I64.limits[1]).reduce("min")


def _extreme_with_index(kind: str, keeps_values: bool) -> Callable[..., list[Tensor]]:
    def rewrite(result: Tensor, x: Tensor, axis: int | None, _keep: bool) -> list[Tensor]:
        if axis is None:
            x, axis = build.reshape(x, [x.type.count]), 0
        over, value = Over(x, axis), read(x).widened()
        rely_on(over.count, at_least=1)
        extreme = value.reduce(kind)
        index = first_at(value, extreme, indices(over.shape)[axis])
        wanted = [extreme.to(x.dtype), index] if keeps_values else [index]
        return [build.reshape(out, result.shape) for out in over.emit(f"arg{kind}", [], wanted)]

    return rewrite


for _kind in ("max", "min"):
    PASS.rewrite(f"aten.{_kind}.dim")(_extreme_with_index(_kind, True))
    PASS.rewrite(f"aten.arg{_kind}")(_extreme_with_index(_kind, False))
