"""A transposed convolution as one ordinary convolution for each phase of its result.

With a stride of s, the outputs whose position is r modulo s only ever meet every s-th tap. So no
product is stored or wasted, and each phase runs on the ordinary convolution kernels.
"""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from torchkiln.dialect import Conv, build
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Shape, ceil_div
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.bias import bias_of

PASS = Pass("transposed-to-phases", "Turn a transposed convolution into one for each phase")
_MOST_PHASES = 16
# With fewer outputs a phase fills few lanes, and one matmul over all of the taps does better.
_LEAST_OUTPUTS = 8


@PASS.rewrite(Conv)
def to_phases(op: Conv) -> Tensor | None:
    weights, bias = array_of(op.weight), bias_of(op) if op.transposed else None
    if weights is None or bias is None or not op.input.dtype.is_float or 0 in op.input.shape:
        return None
    *window, inputs, outputs = weights.shape
    is_wide = outputs // op.groups >= _LEAST_OUTPUTS or (inputs, outputs) == (1, op.groups)
    # Windows that do not overlap are a matmul whose results only change places.
    overlaps = tuple(window) != op.stride and all(map(operator.ge, window, op.stride))
    if (
        not (is_wide and overlaps and set(op.dilation) == {1})
        or math.prod(op.stride) > _MOST_PHASES
    ):
        return None
    axes = [_phases(*axis) for axis in zip(window, op.stride, op.padding)]
    # Zeros stand in for the pixels past an edge, and must add nothing.
    if any(padding < 0 for axis in axes for _, padding in axis) or not np.isfinite(weights).all():
        return None
    lengths = tuple(map(ceil_div, op.type.shape[1:-1], op.stride))
    pieces = [_convolution(op, phase, lengths) for phase in itertools.product(*axes)]
    return _interleaved(op, build.concat(pieces, -1), lengths)


def _phases(taps: int, stride: int, padding: int) -> list[tuple[tuple[int, ...], int]]:
    """Returns each phase's taps along one axis, in the order of its inputs, and its padding."""
    shifts = (divmod(phase + padding, stride) for phase in range(stride))
    owns = ((tuple(range(first, taps, stride))[::-1], shift) for shift, first in shifts)
    return [(own, len(own) - 1 - shift) for own, shift in owns]


def _convolution(op: Conv, phase: Sequence[tuple[tuple[int, ...], int]], lengths: Shape) -> Tensor:
    taps, paddings = zip(*phase)
    return op.but(
        weight=derive(("phase", taps), [op.weight], lambda x: x[np.ix_(*taps)]),
        stride=(1,) * len(phase),
        padding=paddings,
        transposed=False,
        types=(op.type.with_shape((op.type.shape[0], *lengths, op.type.shape[-1])),),
    ).emit()


def _interleaved(op: Conv, phases: Tensor, lengths: Shape) -> Tensor:
    """Rearranges `[N, *lengths, phases × outputs]` into the op's result, by views alone."""
    (batch, *space, outputs), spatial = op.type.shape, len(lengths)
    split = build.reshape(phases, (batch, *lengths, *op.stride, outputs))
    paired = [x for axis in range(1, spatial + 1) for x in (axis, axis + spatial)]
    moved = build.transpose(split, (0, *paired, split.rank - 1))
    result = build.reshape(moved, (batch, *map(operator.mul, lengths, op.stride), outputs))
    for axis, size in enumerate(space, 1):
        result = build.narrow(result, axis, 0, size)
    return result
