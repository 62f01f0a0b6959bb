"""The ops that the host runs between kernels. One that reads a tensor waits for it."""

from torchkiln.common.dtypes import BOOL, I64
from torchkiln.dialect.base import Op, kiln_op
from torchkiln.dialect.invariants import require
from torchkiln.dialect.scalar import Scalar, tensors_in
from torchkiln.ir.sizes import Size, symbol, symbols_of
from torchkiln.ir.tensor import TensorType


def _verify_on_host(value: Scalar) -> None:
    are_numbers = all(x.type == TensorType((), I64) for x in tensors_in([value]))
    require(are_numbers, "can read only single int64s")


@kiln_op("define", pure=False)
class Define(Op):
    """Gives the unbacked symbol `size` its value, from this op on."""

    size: Size
    value: Scalar

    def verify(self) -> None:
        require([self.size] == [*map(symbol, symbols_of(self.size))], "must define a symbol")
        require(self.value.dtype is I64, "needs an int64")
        _verify_on_host(self.value)


@kiln_op("require", pure=False)
class Require(Op):
    """End the call with `message` unless `holds`. Unlike after a check, nothing later runs."""

    message: str
    holds: Scalar

    def verify(self) -> None:
        require(self.holds.dtype is BOOL, "needs a boolean")
        _verify_on_host(self.holds)
