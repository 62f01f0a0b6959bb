"""cdist and pdist, without ever building the differences between all pairs of rows."""

import math

from torchkiln.dialect import Distance, build
from torchkiln.dialect.powers import power
from torchkiln.dialect.scalar import Scalar, accumulator, indices, lookup, read, select, size
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import larger, smaller
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.reductions import Over

PASS = Pass("decompose-distances", "Turn cdist and pdist into kiln.distance or kiln.matmul")

_BY_ROW_COUNT, _BY_MATMUL = 0, 1
_DIRECT_ROWS = 25  # PyTorch's own threshold.


def _direct(result: Tensor, lhs: Tensor, rhs: Tensor, p: float, condensed: bool) -> Distance:
    total = accumulator(result.dtype.widened)
    root = total if p in (0, math.inf) else power(total, total.like(1 / p))
    return Distance(
        lhs=lhs,
        rhs=rhs,
        p=p,
        condensed=condensed,
        epilogue=root.to(result.dtype),
        types=(result.type,),
    )


def _by_matmul(result: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    def squared_norms(x: Tensor) -> Tensor:
        value = read(x).widened()
        return Over(x, -1).emit("cdist", [], [(value * value).reduce("sum")])[0]

    rows = read(squared_norms(lhs))
    columns = read(build.reshape(squared_norms(rhs), (*rhs.shape[:-2], 1, rhs.shape[-2])))

    def finish(product: Scalar) -> Scalar:
        # Rounding can take the square of a small distance below zero.
        return (rows + columns - product * 2).max(0).apply("sqrt").to(result.dtype)

    return build.matmul(lhs, build.move_axis(rhs, -1, -2), finish, cancels=True)


@PASS.rewrite("kiln.cdist")
def cdist(result: Tensor, lhs: Tensor, rhs: Tensor, p: float, mode: int) -> Tensor:
    counts = result.shape[-2:]
    many = any(isinstance(count, int) and count > _DIRECT_ROWS for count in counts)
    if p == 2 and (mode == _BY_MATMUL or (mode == _BY_ROW_COUNT and many)):
        return _by_matmul(result, lhs, rhs)
    direct = _direct(result, lhs, rhs, p, False)
    most = larger(*counts)
    if p != 2 or mode != _BY_ROW_COUNT or isinstance(most, int):
        return direct.emit()
    # The row count decides at run time. The direct route covers only a corner that small, so it
    # costs next to nothing when the matmul wins.
    corners = [build.narrow(x, -2, 0, smaller(x.shape[-2], _DIRECT_ROWS)) for x in (lhs, rhs)]
    corner_type = result.type.with_shape((*result.shape[:-2], *(x.shape[-2] for x in corners)))
    corner = direct.but(lhs=corners[0], rhs=corners[1], types=(corner_type,)).emit()
    exact = lookup(corner, indices(result.shape))
    chosen = select(size(most) > _DIRECT_ROWS, read(_by_matmul(result, lhs, rhs)), exact)
    return build.compute(result.shape, chosen)


@PASS.rewrite("kiln.pdist")
def pdist(result: Tensor, x: Tensor, p: float) -> Tensor:
    return _direct(result, x, x, p, True).emit()
