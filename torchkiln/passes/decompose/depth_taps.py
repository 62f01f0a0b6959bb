"""A 3-D convolution as a 2-D one over every frame, so that Winograd's method applies.

The frames under a window are put side by side as channels.
"""

import numpy as np

from torchkiln.common.dtypes import F32
from torchkiln.dialect import Conv, build
from torchkiln.dialect.scalar import indices, lookup
from torchkiln.ir.constants import array_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.fold.reshapes import rebatched_epilogue

PASS = Pass("fold-depth-taps", "Turn a 3-D convolution into a 2-D one on stacked frames")
# With fewer, Winograd's method saves less than the copy costs.
_LEAST_CHANNELS, _LEAST_SIDE = 32, 4


@PASS.rewrite(Conv)
def to_frames(op: Conv) -> Tensor | None:
    if len(op.window) != 3 or op.groups > 1 or op.weight.dtype.widened is not F32:
        return None
    weights, (count, frames, *space, outputs) = array_of(op.weight), op.type.shape
    if weights is None or op.transposed or {*op.stride[1:], *op.dilation[1:]} != {1}:
        return None
    _, *window, inputs, _ = weights.shape
    is_large = min(weights.shape[-2:]) >= _LEAST_CHANNELS and not set(space) & set(
        range(_LEAST_SIDE)
    )
    if window != [3, 3] or not is_large or 0 in op.input.shape:
        return None
    epilogue, taps = rebatched_epilogue(op, (count * frames, space[0])), _useful_taps(op, weights)
    batch, frame, row, column, tap, channel = indices(
        shape := (count, frames, *op.input.shape[2:4], len(taps), inputs)
    )
    source = frame * op.stride[0] + (tap + taps.start) * op.dilation[0] - op.padding[0]
    is_unchanged = (len(taps), op.stride[0], taps.start * op.dilation[0], frames) == (
        1,
        1,
        op.padding[0],
        op.input.shape[1],
    )
    stacked = (
        op.input
        if is_unchanged
        else build.compute(shape, lookup(op.input, [batch, source, row, column, channel]), "frames")
    )
    weight = build.move_axis(build.narrow(op.weight, 0, taps.start, len(taps)), 0, 2)
    flat = op.but(
        input=build.reshape(stacked, (count * frames, *shape[2:4], len(taps) * inputs)),
        weight=build.reshape(weight, (*window, len(taps) * inputs, outputs)),
        stride=(1, 1),
        padding=op.padding[1:],
        dilation=(1, 1),
        epilogue=epilogue,
        types=(op.type.with_shape((count * frames, *space, outputs)),),
    )
    return build.reshape(flat.emit(), op.type.shape)


def _useful_taps(op: Conv, weights: np.ndarray) -> range:
    """Returns the taps along the depth, less any at its ends that only ever meet the padding."""
    given, made, every = op.input.shape[1], op.type.shape[1], range(len(weights))
    if not (isinstance(given, int) and isinstance(made, int) and np.isfinite(weights).all()):
        return every
    starts = ((tap, tap * op.dilation[0] - op.padding[0]) for tap in every)
    useful = [tap for tap, at in starts if at < given and at + (made - 1) * op.stride[0] >= 0]
    return range(useful[0], useful[-1] + 1) if useful else every
