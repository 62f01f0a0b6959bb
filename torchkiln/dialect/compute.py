"""The ops that do arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from torchkiln.common.dtypes import I32, DType
from torchkiln.dialect.base import Ints, Op, Tensors, kiln_op
from torchkiln.dialect.invariants import agree, at_least, require
from torchkiln.dialect.powers import power
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    READ,
    REDUCE,
    REDUCTIONS,
    Formula,
    Scalar,
    contains,
    indices,
    select,
    tensors_in,
    walk,
)
from torchkiln.ir.sizes import Shape, Size, product
from torchkiln.ir.tensor import Tensor


def _verify_formula(formula: Formula, shape: Sequence[Size], *forbidden: str) -> None:
    for tensor in tensors_in(formula, READ):
        tail = shape[len(shape) - tensor.rank :]
        spread = [whole if size == 1 else size for size, whole in zip(tensor.shape, tail)]
        fits = tensor.rank <= len(shape) and agree(spread, tail)
        require(
            fits, f"reads shape {list(tensor.shape)}, which does not broadcast to {list(shape)}"
        )
    for name in forbidden:
        require(not contains(formula, name), f"cannot hold {name}")


@kiln_op("map")
class Map(Op):
    """Evaluate `body` at each position of `shape`.

    `kiln.reduce` in the body combines over `axes`. A result has the whole shape, or size 1 on those
    axes. So one op covers elementwise work, gathers, reductions, norms and softmax, and any fusion
    of them. `label` says which, for reports alone. A `stored` map is there to put its result in
    memory, so it must not be fused away.
    """

    MOST_RESULTS = 6

    shape: Shape
    axes: Ints = ()
    label: str = "elementwise"
    stored: bool = False
    body: Formula

    @property
    def work(self) -> Size:
        return product(self.shape) * len(list(walk(self.body)))

    @property
    def copied(self) -> Tensor | None:
        """The tensor that this map copies, or None if it does more than copy."""
        value, *others = self.body
        is_copy = not others and value.op == READ and value.detail.shape == self.shape
        return value.detail if is_copy else None

    @property
    def reduced_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))

    def verify(self) -> None:
        require(all(0 <= axis < len(self.shape) for axis in self.axes), "has an axis out of range")
        require(len(self.body) == len(self.types), "must yield one value for each result")
        for value, type in zip(self.body, self.types):
            require(value.dtype.mlir == type.dtype.mlir, "yields a value of the wrong dtype")
            fits = type.shape == self.reduced_shape or agree(type.shape, self.shape)
            require(fits, "has a result of neither the whole nor the reduced shape")
        kinds = {node.detail for node in walk(self.body) if node.op == REDUCE}
        require(kinds <= set(REDUCTIONS), f"can reduce only by {', '.join(REDUCTIONS)}")
        _verify_formula(self.body, self.shape, ACCUMULATOR, *([] if self.axes else [REDUCE]))


@dataclass(frozen=True, kw_only=True, eq=False)
class Fused(Op):
    """An op whose accumulator passes through an elementwise formula on its way to memory."""

    # In an epilogue. With the operands, masks, scales and result, it is what a GPU kernel can take.
    MOST_TENSORS: ClassVar[int] = 11

    epilogue: Scalar

    def finishing_with(self, epilogue: Scalar) -> Self:
        return self.but(epilogue=epilogue, types=(self.type.with_dtype(epilogue.dtype),))

    def verify(self) -> None:
        require(len(self.types) == 1, "has one result")
        require(self.epilogue.dtype.mlir == self.type.dtype.mlir, "yields the wrong dtype")
        _verify_formula((self.epilogue,), self.type.shape, REDUCE)


def accumulator_dtype(operand: DType) -> DType:
    if operand.is_float:
        return operand.widened
    return I32 if operand.bytes < 4 else operand


@dataclass(frozen=True, kw_only=True, eq=False)
class Windowed(Fused):
    """An op that slides a window over `input[N, *space, C]`.

    `padding` is what comes before each axis. The result's shape implies what comes after.
    """

    input: Tensor
    stride: Ints
    padding: Ints
    dilation: Ints

    def verify(self) -> None:
        super().verify()
        spatial = self.input.rank - 2
        require(spatial >= 1 and self.type.rank == self.input.rank, "needs matching ranks above 2")
        for name in ("stride", "padding", "dilation"):
            require(len(getattr(self, name)) == spatial, f"needs a {name} for each spatial axis")
        require(min(self.stride + self.dilation) >= 1, "needs positive strides and dilations")
        require(all(at_least(size, 1) for size in self.type.shape[1:-1]), "has an empty result")


@kiln_op("conv")
class Conv(Windowed):
    """Convolve with `weight[*window, C / groups, outputs]`. `fill` is the value of the padding."""

    weight: Tensor
    groups: int = 1
    transposed: bool = False
    fill: int = 0

    @property
    def accumulator_dtype(self) -> DType:
        return accumulator_dtype(self.input.dtype)

    @property
    def work(self) -> Size:
        return self.type.count * product(self.weight.shape[:-1])

    @property
    def window(self) -> Shape:
        return self.weight.shape[:-2]

    def verify(self) -> None:
        super().verify()
        require(self.weight.rank == self.input.rank, "needs a weight of the input's rank")
        inputs, outputs = self.weight.shape[-2:]
        require(agree([inputs * self.groups], self.input.shape[-1:]), "has unequal input channels")
        require(agree([outputs], self.type.shape[-1:]), "has unequal output channels")


@kiln_op("pool")
class Pool(Windowed):
    """The `max` or `sum` of each window. Padding takes no part."""

    kind: str
    window: Ints

    def taps(self) -> tuple[Shape, range, list[Scalar]]:
        """Returns the shape `[N, *space, *window, C]`, its window axes, and each position in
        the input.
        """
        *leading, channels = self.type.shape
        shape = (*leading, *self.window, channels)
        batch, *at, channel = indices(shape)
        geometry = zip(at, at[len(self.window) :], self.stride, self.dilation, self.padding)
        space = [
            out * stride + tap * dilation - pad for out, tap, stride, dilation, pad in geometry
        ]
        return shape, range(len(leading), len(shape) - 1), [batch, *space, channel]

    def verify(self) -> None:
        super().verify()
        require(self.kind in ("max", "sum"), "pools by max or sum")
        require(len(self.window) == len(self.stride), "needs a window for each spatial axis")


@kiln_op("matmul")
class Matmul(Fused):
    """`lhs[..., M, K] @ rhs[..., K, parts * N]`, with broadcast batch axes.

    The columns fall into `parts` equal blocks, and the epilogue gets an accumulator from each.
    An epilogue that `cancels` takes away most of the accumulator, so the operands must stay exact.
    """

    lhs: Tensor
    rhs: Tensor
    parts: int = 1
    cancels: bool = False

    @property
    def work(self) -> Size:
        return self.type.count * self.lhs.shape[-1] + 8 * self.rhs.type.count

    @property
    def accumulator_dtype(self) -> DType:
        return accumulator_dtype(self.lhs.dtype)

    def verify(self) -> None:
        super().verify()
        require(min(self.lhs.rank, self.rhs.rank) >= 2, "needs operands of rank 2 or more")
        require(agree(self.lhs.shape[-1:], self.rhs.shape[-2:-1]), "has unequal inner sizes")
        rows, columns = self.type.shape[-2:]
        expected = [self.lhs.shape[-2], self.rhs.shape[-1]]
        require(agree([rows, columns * self.parts], expected), "has a result of the wrong shape")


@kiln_op("grouped_matmul")
class GroupedMatmul(Fused):
    """`lhs[M, K]` times `rhs[G, K, N]`, where each run of rows has its own matrix: its expert's.

    Run g is from `offsets[g]` up to `offsets[g + 1]`. The offsets rise from 0 to M.
    """

    lhs: Tensor
    rhs: Tensor
    offsets: Tensor

    @property
    def work(self) -> Size:
        return self.type.count * self.lhs.shape[-1]

    def verify(self) -> None:
        super().verify()
        require((self.lhs.rank, self.rhs.rank) == (2, 3), "needs operands of ranks 2 and 3")
        (rows, k_size), (groups, depth, columns) = self.lhs.shape, self.rhs.shape
        require(agree([k_size], [depth]), "has unequal inner sizes")
        require(agree(self.offsets.shape, [groups + 1]), "needs one offset more than it has groups")
        require(agree(self.type.shape, [rows, columns]), "has a result of the wrong shape")


@kiln_op("block_matmul")
class BlockMatmul(Fused):
    """A matmul of int8 `lhs[..., K]` by int4 `rhs[parts * N, K / 2]`, with scales for each block of
    K.

    A weight is its four bits less 8. The low halves of the bytes hold the first half of a block.
    `lhs_sums` are -8 times the sum of each block's integers. `parts` is as for a matmul.
    Accumulators are f32.
    """

    BLOCK = 32

    lhs: Tensor
    lhs_scales: Tensor
    lhs_sums: Tensor
    rhs: Tensor
    rhs_scales: Tensor
    parts: int = 1

    @property
    def work(self) -> Size:
        return self.type.count * self.lhs.shape[-1] + 16 * self.rhs.type.count

    def verify(self) -> None:
        super().verify()
        *rows, columns = self.type.shape
        blocks, outputs = self.rhs_scales.shape[-1], columns * self.parts
        depth = blocks * self.BLOCK
        shapes = [(*rows, depth), *[(*rows, blocks)] * 2, (outputs, depth // 2), (outputs, blocks)]
        tensors = (self.lhs, self.lhs_scales, self.lhs_sums, self.rhs, self.rhs_scales)
        fits = all(agree(tensor.shape, shape) for tensor, shape in zip(tensors, shapes))
        require(fits, "has operands whose blocks do not match")


@kiln_op("distance")
class Distance(Fused):
    """Σ|a - b|ᵖ between the rows of `lhs[..., P, M]` and `rhs[..., R, M]`, before any root.

    p = 0 counts unequal elements and p = ∞ takes the largest difference. A `condensed` result
    lists only the pairs above the diagonal.
    """

    lhs: Tensor
    rhs: Tensor
    p: float
    condensed: bool = False

    @property
    def work(self) -> Size:
        return self.type.count * self.lhs.shape[-1]

    @property
    def reduction(self) -> str:
        return "max" if self.p == math.inf else "sum"

    def term(self, left: Scalar, right: Scalar) -> Scalar:
        gap = left - right
        if self.p == 0:
            return select(gap.is_nan(), gap, gap.compare("ne", 0).to(gap.dtype))
        if self.p == math.inf:  # Eager's cdist passes over a NaN here, and its pdist does not.
            return abs(gap) if self.condensed else select(gap.is_nan(), 0, abs(gap))
        return power(gap if self.p == 2 else abs(gap), gap.like(self.p))

    def verify(self) -> None:
        super().verify()
        require(self.p >= 0, "needs p ≥ 0")
        require(agree(self.lhs.shape[-1:], self.rhs.shape[-1:]), "has rows of unequal length")
        require(not self.condensed or self.type.rank == 1, "has rank 1 when condensed")


@kiln_op("attention")
class Attention(Fused):
    """`softmax(scores(query @ keyᵀ)) @ value`, over operands `[..., length, features]`.

    `scores` scales and masks each product. A row whose scores are all -∞ gives zeros, or
    with `nan_if_hidden` NaN, as a plain softmax does.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    causal: bool = False
    nan_if_hidden: bool = False
    scores: Scalar

    @property
    def work(self) -> Size:
        return 2 * self.type.count * self.key.shape[-2]

    @property
    def scores_shape(self) -> Shape:
        return (*self.type.shape[:-1], self.key.shape[-2])

    @property
    def masked_scores(self) -> Scalar:
        *_, query, key = indices(self.scores_shape)
        return select(key <= query, self.scores, -math.inf) if self.causal else self.scores

    def verify(self) -> None:
        super().verify()
        require(agree(self.query.shape[-1:], self.key.shape[-1:]), "has unequal feature sizes")
        require(agree(self.key.shape[-2:-1], self.value.shape[-2:-1]), "needs a value for each key")
        _verify_formula((self.scores,), self.scores_shape, REDUCE)


@kiln_op("fft")
class Fft(Op):
    """The unscaled discrete Fourier transform along the middle axis, with `sign` in its exponent.

    `signal` is the real part `[outer, given, inner]` and perhaps the imaginary. Zeros extend it to
    `length` points. The result `[parts, outer, count, inner]` has the first `count` frequencies:
    their real part, and if `parts` is 2 their imaginary part.
    """

    signal: Tensors
    length: int
    sign: int

    @property
    def work(self) -> Size:
        outer, _, inner = self.signal[0].shape
        return 3 * outer * inner * self.length * self.length.bit_length()

    def verify(self) -> None:
        require(len(self.signal) in (1, 2), "needs a real part, and at most an imaginary one")
        require(self.signal[0].rank == 3, "needs a signal of rank 3")
        given = self.signal[0].shape[1]
        require(isinstance(given, int) and given <= self.length, "needs at most `length` points")
        require(
            self.sign in (-1, 1) and self.type.rank == 4, "needs a sign, and a result of rank 4"
        )


@kiln_op("batch_norm")
class BatchNorm(Op):
    """`(input - mean) / sqrt(variance + epsilon) * weight + bias`, with vectors along `axis`."""

    input: Tensor
    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    axis: int
    epsilon: float

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return self.mean, self.variance, self.weight, self.bias

    def verify(self) -> None:
        require(0 <= self.axis < self.input.rank, "has an axis out of range")
        channels = [self.input.shape[self.axis]]
        fits = all(agree(vector.shape, channels) for vector in self.vectors)
        require(fits, "needs one statistic for each channel")
