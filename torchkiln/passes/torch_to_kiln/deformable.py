"""torchvision's `deform_conv2d`: a map samples each window, and a convolution weighs them."""

import itertools
from typing import Any

from torchkiln.common.dtypes import I64
from torchkiln.dialect import Conv, build
from torchkiln.dialect.scalar import Scalar, accumulator, indices, lookup, read, select
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size, product
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import per_axis

PASS = Pass("convert-deformable", "Turn deform_conv2d into a kiln.map and a kiln.conv")


def _neighbours(x: Scalar, size: Size) -> list[tuple[Scalar, Scalar]]:
    """Returns the index and the weight of each neighbour. One outside the image reads as zero."""
    is_outside = (x <= -1) | (x >= x.like(size))
    x = select(is_outside, -2, x)
    low = x.apply("floor")
    first = select(low.is_nan(), -2, low).to(I64)
    return [(first, 1 - (x - low)), (first + 1, x - low)]


@PASS.rewrite("torchvision.deform_conv2d")
def deform_conv2d(
    result: Tensor,
    image: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor,
    bias: Tensor,
    *settings: Any,
) -> Tensor:
    *geometry, groups, offset_groups, has_mask = settings
    stride, padding, dilation = (per_axis(geometry[i : i + 2], 2) for i in (0, 2, 4))
    (count, outputs, *space), (inputs, *window) = result.shape, weight.shape[1:]
    channels, taps = image.shape[1], product(window)
    shape = (count, *space, *window, offset_groups, channels // offset_groups)
    batch, *at, group, channel = indices(shape)
    tap = (group * window[0] + at[2]) * window[1] + at[3]

    def along(axis: int) -> list[tuple[Scalar, Scalar]]:
        offset = lookup(offsets, [batch, tap * 2 + axis, *at[:2]]).widened()
        start = at[axis] * stride[axis] - padding[axis] + at[2 + axis] * dilation[axis]
        return _neighbours(start.to(offset.dtype) + offset, image.shape[2 + axis])

    pixels = build.reshape(
        build.copy(build.move_axis(image, 1, -1)), (count, *image.shape[2:], *shape[-2:])
    )
    first, *others = (
        lookup(pixels, [batch, y, x, group, channel]).widened() * (y_weight * x_weight)
        for (y, y_weight), (x, x_weight) in itertools.product(along(0), along(1))
    )
    value = sum(others, first)
    value = value * lookup(mask, [batch, tap, *at[:2]]).widened() if has_mask else value
    samples = build.compute(shape, value.to(image.dtype), "deform_conv2d")
    sums = Conv(
        input=build.reshape(samples, (count, product(space) * taps, channels)),
        weight=build.reshape(build.transpose(weight, (2, 3, 1, 0)), (taps, inputs, outputs)),
        stride=per_axis(taps, 1),
        padding=(0,),
        dilation=(1,),
        groups=groups,
        epilogue=(accumulator(image.dtype.widened) + read(bias).widened()).to(result.dtype),
        types=(result.type.with_shape((count, product(space), outputs)),),
    )
    return build.move_axis(build.reshape(sums.emit(), (count, *space, outputs)), -1, 1)
