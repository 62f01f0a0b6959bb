"""Running sums, products and extrema."""

from functools import partial
from typing import Any

from torchkiln.common.dtypes import BOOL, I64
from torchkiln.dialect import Scan, build, scalar
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import axis_of

PASS = Pass("convert-scans", "Turn running sums, products and extrema into kiln.scan")


def _scanned(kind: str, x: Tensor, axis: int, *, finds: bool = False) -> list[Tensor]:
    """Scans in the dtype that arithmetic on `x` is done in."""
    wide = I64 if x.dtype is BOOL or x.dtype.is_unsigned else x.dtype.widened
    if 0 in x.shape or not x.rank:
        return [build.convert(x, wide), build.compute(x.shape, scalar.size(0))]
    axis = axis_of(axis, x.rank)
    rows = build.reshape(x, (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))
    types = (rows.type.with_dtype(wide), rows.type.with_dtype(I64))[: 1 + finds]
    return [build.reshape(y, x.shape) for y in Scan(input=rows, kind=kind, types=types).emit_all()]


def running(kind: str, x: Tensor, axis: int) -> Tensor:
    return _scanned(kind, x, axis)[0]


def _cumulative(kind: str, result: Tensor, x: Tensor, axis: int, *_: Any) -> Tensor:
    return build.convert(running(kind, build.convert(x, result.dtype), axis), result.dtype)


def _running_extreme(kind: str, result: Tensor, x: Tensor, axis: int) -> list[Tensor]:
    extremes, positions = _scanned(kind, x, axis, finds=True)
    return [build.convert(extremes, result.dtype), positions]


PASS.rewrite("aten.cumsum")(partial(_cumulative, "sum"))
PASS.rewrite("aten.cumprod")(partial(_cumulative, "product"))
PASS.rewrite("aten.logcumsumexp")(partial(_cumulative, "logsumexp"))
PASS.rewrite("aten.cummax")(partial(_running_extreme, "max"))
PASS.rewrite("aten.cummin")(partial(_running_extreme, "min"))
