"""Splitting a convolution whose input patch would outgrow the cache into a sum of smaller ones.

A dilated window is split into single taps. Each tap is then a matmul on just the pixels for which
it lies inside the image, so a tap that only ever meets the padding costs nothing.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from torchkiln.analysis.layout import locate
from torchkiln.common.cpus import Machine
from torchkiln.dialect import Conv, build, scalar
from torchkiln.dialect.scalar import Scalar, indices, lookup, read
from torchkiln.ir.constants import array_of
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import ceil_div, static
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.passes.decompose.convolutions import pointwise
from torchkiln.passes.quantize.weight_rows import with_accumulators

_USEFUL_BLOCK = (7, 8)  # Output pixels that must share a pass over the weights to keep a core busy.
_MOST_PIECES = 128
_TERMS_IN_A_MAP = 16  # A kernel can bind only so many buffers.


def split_windows(machine: Machine) -> Pass:
    step = Pass("split-windows", "Split a widely dilated or very large window into smaller ones")
    step.rewrite(Conv)(partial(_split, machine.l2_bytes * 3 // 4))
    return step


def _split(room: int, op: Conv) -> Tensor | None:
    """`room` is the number of bytes that a patch may have."""
    shape = static(op.weight.shape)
    is_depthwise = op.groups > 1 and op.weight.shape[-2:] == (1, op.groups)
    if shape is None or 0 in (*shape, *op.input.shape) or op.transposed or is_depthwise:
        return None
    *window, channels, _ = shape
    sides = _piece_window(op, window, channels, room // op.accumulator_dtype.bytes)
    if sides == window:
        return None
    ranges = [
        [range(n)[at : at + side] for at in range(0, n, side)] for n, side in zip(window, sides)
    ]
    if math.prod(map(len, ranges)) > _MOST_PIECES:
        raise NoMatch(f"its window would fall into more than {_MOST_PIECES} pieces")
    if locate(op.input)[1].stride(-1) != 1:  # Every piece reads it, so one transpose serves all.
        op = op.but(input=build.copy(op.input))
    weights = array_of(op.weight)
    # The padding adds nothing only if it is zero and no weight turns it into a NaN.
    may_crop = op.fill == 0 and weights is not None and bool(np.isfinite(weights).all())
    terms = [
        x for taps in itertools.product(*ranges) if (x := _piece(op, taps, may_crop)) is not None
    ]
    while len(terms) > _TERMS_IN_A_MAP:
        first, *others = terms[:_TERMS_IN_A_MAP]
        terms[:_TERMS_IN_A_MAP] = [
            read(build.compute(op.type.shape, sum(others, first), "conv_sum"))
        ]
    total = sum(terms[1:], terms[0]) if terms else scalar.number(0, op.accumulator_dtype)
    value = with_accumulators(op.epilogue, lambda _: total)
    return build.compute(op.type.shape, value.to(op.type.dtype), "conv_sum")


def _piece_window(op: Conv, window: list[int], channels: int, room: int) -> list[int]:
    """Returns the window of one piece, which is the op's own if it needs no splitting."""

    def patch(block: Sequence[int], sides: Sequence[int]) -> int:
        axes = zip(block, op.stride, sides, op.dilation)
        return channels * math.prod(
            (n - 1) * by + (taps - 1) * gap + 1 for n, by, taps, gap in axes
        )

    pixel = [1] * len(window)
    block = [*pixel[2:], *_USEFUL_BLOCK] if pixel[1:] else [math.prod(_USEFUL_BLOCK)]
    sides = list(window)
    if patch(block, window) > room:
        sides = [1 if gap > 2 else taps for taps, gap in zip(window, op.dilation)]
    if patch(pixel, sides) > room * 7 // 8:
        while patch(pixel, sides) > room // 4 and max(sides) > 1:
            sides[sides.index(max(sides))] = ceil_div(max(sides), 2)
    return sides


def _piece(op: Conv, taps: Sequence[range], may_crop: bool) -> Scalar | None:
    """Returns what some of the taps add to each output, or None if they meet only padding."""
    x, weight, wide = op.input, op.weight, op.accumulator_dtype
    shape, starts = list(op.type.shape), [0] * op.type.rank
    strides, paddings, cropped = list(op.stride), list(op.padding), 0
    for axis, own in enumerate(taps):
        weight = build.narrow(weight, axis, own.start, len(own))
        paddings[axis] -= own.start * op.dilation[axis]
        stride, before, given, made = (
            strides[axis],
            paddings[axis],
            x.shape[axis + 1],
            shape[axis + 1],
        )
        if may_crop and len(own) == 1 and isinstance(given, int) and isinstance(made, int):
            first, end = (
                max(ceil_div(before, stride), 0),
                min(ceil_div(given + before, stride), made),
            )
            if first >= end:
                return None
            x = build.narrow(x, axis + 1, first * stride - before, end - first, stride)
            shape[axis + 1], starts[axis + 1] = end - first, first
            strides[axis], paddings[axis], cropped = 1, 0, cropped + 1
    bare = op.but(
        input=x,
        weight=weight,
        stride=tuple(strides),
        padding=tuple(paddings),
        epilogue=scalar.accumulator(wide),
        types=(TensorType(tuple(shape), wide),),
    )
    products = (pointwise(bare) if cropped == len(taps) else None) or bare.emit()
    if products.shape == op.type.shape:
        return read(products)
    # A lookup outside the piece reads zero.
    at = [x - start if start else x for x, start in zip(indices(op.type.shape), starts)]
    return lookup(products, at)
