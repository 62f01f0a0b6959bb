"""The ops in which each step needs the one before. Only a CPU has kernels for them."""

from collections.abc import Sequence

import numpy as np

from torchkiln.common.dtypes import BOOL, I32, I64, U32, U64
from torchkiln.dialect.base import Op, Tensors, kiln_op
from torchkiln.dialect.invariants import agree, require
from torchkiln.dialect.scalar import REDUCTIONS, Scalar, read, select, sigmoid
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor


@kiln_op("scan")
class Scan(Op):
    """The running reduction, or `logsumexp`, along the middle axis of `input[O, N, I]`.

    It computes in its result's dtype. A `max` or `min` may have a second result: where each
    extreme is. Of equals the last counts, and so does each further NaN.
    """

    MOST_RESULTS = 2

    input: Tensor
    kind: str

    def verify(self) -> None:
        require(self.kind in (*REDUCTIONS, "logsumexp"), "has an unknown kind")
        require(self.input.rank == 3, "needs an input of rank 3")
        require(all(agree(x.shape, self.input.shape) for x in self.types), "must keep its shape")
        require(len(self.types) == 1 or self.kind in ("max", "min"), "finds only extremes")


@kiln_op("order")
class Order(Op):
    """For each row of `input[R, N]`, the positions of as many elements as the result is wide.

    They are those from rank `first[R, 1]` on in a stable sort, where NaN is the largest. A rank
    past the end gives 0.
    """

    input: Tensor
    first: Tensor
    descending: bool = False

    @property
    def work(self) -> Size:
        return 64 * self.input.type.count

    @property
    def key(self) -> Scalar:
        """An integer whose bits, read without a sign, are in the wanted order."""
        value = read(self.input).widened()
        dtype = I64 if value.dtype.bytes == 8 or value.dtype is U32 else I32
        lowest, highest = map(int, dtype.limits)
        if value.dtype.is_float:
            bits = select(value.equals(0), 0, value).bitcast(dtype)
            key = select(value.is_nan(), highest, select(bits < 0, bits ^ highest, bits)) ^ lowest
        else:
            key = value.to(dtype) ^ (0 if value.dtype is U64 else lowest)
        return ~key if self.descending else key

    def verify(self) -> None:
        require(self.input.rank == self.type.rank == 2, "needs rows of rank 2")
        require(self.first.dtype is self.type.dtype is I64, "counts in int64")
        rows = self.type.shape[0]
        fits = agree([self.input.shape[0], *self.first.shape], [rows, rows, 1])
        require(fits, "needs a first rank for each row")


GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


@kiln_op("recurrent")
class Recurrent(Op):
    """One direction of one recurrent layer: the hidden state at each step, and the last cell.

    `inputs[T, B, G * H]` are already projected, for `G` gates. A step adds to them
    `hidden[B, P] @ weight[P, G * H] + bias`. An LSTM also has a `cell[B, H]`, and may have a
    `projection[H, P]`. Otherwise P is H, and the cell is passed through.
    """

    MOST_RESULTS = 2

    inputs: Tensor
    hidden: Tensor
    cell: Tensor
    weight: Tensor
    bias: Tensor
    kind: str
    backwards: bool = False
    projection: Tensors = ()

    @property
    def gates(self) -> int:
        return GATES[self.kind]

    @property
    def work(self) -> Size:
        return self.inputs.type.count * self.weight.shape[0]

    def advance(
        self, given: Sequence[Scalar], own: Sequence[Scalar], hidden: Scalar, cell: Scalar
    ) -> tuple[Scalar, Scalar]:
        """Returns the next hidden state and cell, from each gate's input and its product plus
        bias.
        """
        sums = [x + y for x, y in zip(given, own)]
        if self.kind == "lstm":
            cell = sigmoid(sums[1]) * cell + sigmoid(sums[0]) * sums[2].apply("tanh")
            return sigmoid(sums[3]) * cell.apply("tanh"), cell
        if self.kind == "gru":
            new = (given[2] + sigmoid(sums[0]) * own[2]).apply("tanh")
            return (hidden - new) * sigmoid(sums[1]) + new, cell
        return sums[0].apply("tanh") if self.kind == "tanh" else sums[0].max(0), cell

    def verify(self) -> None:
        require(self.kind in GATES, f"must be one of {', '.join(GATES)}")
        (length, batch, width), (_, cells) = self.type.shape, self.cell.shape
        total = self.gates * cells
        shapes = [(length, batch, total), (batch, width), (batch, cells), (width, total), (total,)]
        tensors = (self.inputs, self.hidden, self.cell, self.weight, self.bias, *self.projection)
        fits = all(agree(x.shape, shape) for x, shape in zip(tensors, [*shapes, (cells, width)]))
        require(fits and (self.projection or cells == width), "has operands that do not match")


@kiln_op("nms")
class Nms(Op):
    """Which of `boxes[N, 4]` non-maximum suppression keeps.

    Box j is dropped if it overlaps a kept box, from `starts[j]` up to j, by more than `threshold`.
    `starts[j]` is j itself, or the same as the box before has.
    """

    boxes: Tensor
    starts: Tensor
    threshold: float

    @property
    def work(self) -> Size:
        return 256 * self.type.count

    def overlap(self, first: Sequence[Scalar], second: Sequence[Scalar]) -> Scalar:
        """Returns whether two boxes' intersection over their union passes the threshold."""

        def shared(axis: int) -> Scalar:
            low = select(first[axis] < second[axis], second[axis], first[axis])
            high = select(second[axis + 2] < first[axis + 2], second[axis + 2], first[axis + 2])
            return (high - low).max(0)

        both = shared(0) * shared(1)
        areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)]
        limit = np.asarray(self.threshold, both.dtype.numpy)
        if float(limit) > self.threshold:  # torchvision compares in f64.
            limit = np.nextafter(limit, np.asarray(-np.inf, limit.dtype))
        return both / (areas[0] + areas[1] - both) > float(limit)

    def verify(self) -> None:
        require(self.type.dtype is BOOL and self.starts.dtype is I64, "has the wrong dtypes")
        fits = agree(self.boxes.shape, (*self.type.shape, 4))
        require(fits and agree(self.starts.shape, self.type.shape), "needs a start for each box")
