"""The ops that select, arrange or place elements, and do no arithmetic."""

from dataclasses import dataclass

from torchkiln.common.dtypes import BOOL
from torchkiln.dialect.base import Ints, Op, Tensors, kiln_op
from torchkiln.dialect.invariants import agree, at_least, require
from torchkiln.dialect.scalar import REDUCTIONS, Scalar, combine
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class View(Op):
    """Another way to address `input`. CPU kernels read through views without a copy."""

    IS_FREE = True

    input: Tensor

    def verify(self) -> None:
        require(self.type.dtype is self.input.dtype, "cannot change the dtype")


@kiln_op("reshape")
class Reshape(View):
    def verify(self) -> None:
        super().verify()
        require(agree([self.type.count], [self.input.type.count]), "changes the element count")


@kiln_op("transpose")
class Transpose(View):
    """Axis i of the result is axis `order[i]` of the input."""

    order: Ints

    def verify(self) -> None:
        super().verify()
        require(sorted(self.order) == list(range(self.input.rank)), "needs a permutation")
        expected = [self.input.shape[axis] for axis in self.order]
        require(agree(expected, self.type.shape), "has a result of the wrong shape")


@kiln_op("slice")
class Slice(View):
    axis: int
    start: Size
    step: int = 1

    def verify(self) -> None:
        super().verify()
        require(0 <= self.axis < self.input.rank == self.type.rank, "has an axis out of range")
        count = self.type.shape[self.axis]
        slack = self.input.shape[self.axis] - 1 - self.start - (count - 1) * self.step
        inside = count == 0 or (at_least(self.start, 0) and at_least(slack, 0))
        require(inside, "runs past its input")


@kiln_op("broadcast")
class Broadcast(View):
    """Repeat along axes of size 1."""

    def verify(self) -> None:
        super().verify()
        require(self.input.rank == self.type.rank, "cannot change the rank")
        spread = [new if old == 1 else old for old, new in zip(self.input.shape, self.type.shape)]
        require(agree(spread, self.type.shape), "can stretch only axes of size 1")


@kiln_op("concat")
class Concat(Op):
    inputs: Tensors
    axis: int

    def verify(self) -> None:
        require(self.inputs and 0 <= self.axis < self.type.rank, "has an axis out of range")
        total = sum(piece.shape[self.axis] for piece in self.inputs)
        require(agree([total], [self.type.shape[self.axis]]), "has a result of the wrong length")


@kiln_op("blank")
class Blank(Op):
    """A tensor whose elements are yet to be inserted."""


@kiln_op("insert")
class Insert(Op):
    """`destination` with `piece` in place of its slice from `start` on, along `axis`."""

    destination: Tensor
    piece: Tensor
    axis: int
    start: Size

    def verify(self) -> None:
        require(0 <= self.axis < self.piece.rank == self.type.rank, "has an axis out of range")
        require(self.destination.type == self.type, "must keep its destination's type")
        slack = self.type.shape[self.axis] - self.start - self.piece.shape[self.axis]
        require(at_least(self.start, 0) and at_least(slack, 0), "runs past its destination")


@kiln_op("scatter")
class Scatter(Op):
    """`destination[R, C]` with `updates[U, C]` placed at `rows[U]`, in order.

    `kind` is `replace` or a reduction. An update whose row is out of range is dropped. If the
    other rows are `distinct`, order does not matter, and a GPU places all updates at once. If
    they are `grouped`, the updates to each row are adjacent, and a GPU reduces runs in parallel.
    """

    destination: Tensor
    rows: Tensor
    updates: Tensor
    kind: str = "replace"
    distinct: bool = False
    grouped: bool = False

    def merge(self, old: Scalar, update: Scalar) -> Scalar:
        if self.kind == "replace":
            return update
        return combine(self.kind, old.widened(), update.widened()).to(old.dtype)

    def verify(self) -> None:
        require(self.kind in ("replace", *REDUCTIONS), "has an unknown kind")
        expected = (*self.rows.shape, *self.destination.shape[1:])
        require(self.destination.rank == 2, "needs a destination of rank 2")
        require(agree(self.updates.shape, expected), "needs one row of updates for each index")


@kiln_op("check", pure=False)
class Check(Op):
    """Fail the call with `message` if `failed`, a single boolean, is true."""

    failed: Tensor
    message: str

    def verify(self) -> None:
        require(self.failed.dtype is BOOL and self.failed.type.count == 1, "needs one boolean")
