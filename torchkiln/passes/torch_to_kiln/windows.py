"""Convolution and pooling. The `kiln` ops are channels-last, so transposes surround each one."""

import math
from functools import partial
from typing import Any

from torchkiln.dialect import Conv, Pool, build, scalar
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import Scalar, accumulator, indices, lookup, read, select
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import Size, static
from torchkiln.ir.tensor import Tensor, TensorType, results_of
from torchkiln.passes.torch_to_kiln.arguments import per_axis
from torchkiln.passes.torch_to_kiln.reductions import Over, first_at

PASS = Pass("convert-windows", "Turn convolutions and pools into kiln.conv and kiln.pool")


def _channels_last(x: Tensor, spatial: int) -> Tensor:
    return build.move_axis(build.with_rank(x, spatial + 2), 1, -1)


def _result_type(result: Tensor, spatial: int) -> TensorType:
    batch, channels, *space = (1,) * (spatial + 2 - result.rank) + result.shape
    return result.type.with_shape((batch, *space, channels))


def channels_first(y: Tensor, result: Tensor) -> Tensor:
    return build.reshape(build.move_axis(y, -1, 1), result.shape)


def convolution_op(
    result: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _output_padding: Any,
    groups: int,
) -> Conv:
    if not isinstance(groups, int):
        raise NoMatch("its number of groups is dynamic")
    spatial = weight.rank - 2
    window = range(2, weight.rank)
    if (
        transposed
    ):  # From [groups * inputs, outputs, *window] to [groups * outputs, inputs, *window].
        channels, outputs, *sizes = weight.shape
        split = build.reshape(weight, (groups, channels // groups, outputs, *sizes))
        weight = build.reshape(
            build.move_axis(split, 1, 2), (groups * outputs, channels // groups, *sizes)
        )
    total = accumulator(accumulator_dtype(x.dtype))
    return Conv(
        input=_channels_last(x, spatial),
        weight=build.transpose(weight, (*window, 1, 0)),
        stride=per_axis(stride, spatial),
        padding=per_axis(padding, spatial),
        dilation=per_axis(dilation, spatial),
        groups=groups,
        transposed=transposed,
        epilogue=(total if bias is None else total + read(bias).to(total.dtype)).to(result.dtype),
        types=(_result_type(result, spatial),),
    )


@PASS.rewrite("aten.convolution")
def convolution(result: Tensor, *arguments: Any) -> Tensor:
    return channels_first(convolution_op(result, *arguments).emit(), result)


def _pool(kind: str, spatial: int, result: Tensor, x: Tensor, *geometry: Any) -> Pool:
    window, stride, padding, dilation = geometry
    return Pool(
        input=_channels_last(x, spatial),
        kind=kind,
        window=per_axis(window, spatial),
        stride=per_axis(stride or window, spatial),
        padding=per_axis(padding, spatial),
        dilation=per_axis(dilation, spatial),
        epilogue=accumulator(accumulator_dtype(x.dtype)).to(result.dtype),
        types=(_result_type(result, spatial),),
    )


def max_pool(spatial: int, result: Tensor, x: Tensor, *geometry: Any) -> list[Tensor]:
    op = _pool("max", spatial, result, x, *geometry[:4])
    results = [channels_first(op.emit(), result)]
    if len(results_of(result.op)) > 1:
        shape, axes, at = op.taps()
        position = build.ravel(at[1:-1], op.input.shape[1:-1])
        results.append(
            channels_first(_argmax(op.input, shape, axes, at, position, op.type), result)
        )
    return results


def _argmax(
    x: Tensor, shape: Any, axes: Any, at: list[Scalar], position: Scalar, type: TensorType
) -> Tensor:
    valid = build.inside(at, x.shape)
    value = lookup(x, at).widened()
    peak = select(valid, value, value.dtype.limits[0]).reduce("max")
    first = first_at(value, peak, select(valid, position, position.dtype.limits[1]))
    last_nan = select(valid & value.is_nan(), position, -1).reduce("max")
    index = select(last_nan >= 0, last_nan, first)
    return build.reshape(build.compute_all(shape, [], [index], axes, "max_pool")[0], type.shape)


def average_pool(spatial: int, result: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    window, stride, padding, _ceil_mode, counts_padding, *override = arguments
    op = _pool("sum", spatial, result, x, window, stride, padding, 1)
    total = accumulator(accumulator_dtype(x.dtype))
    divisor: Any = 1
    for axis, at in enumerate(indices(op.type.shape)[1:-1]):
        size, count, pad = op.input.shape[axis + 1], op.type.shape[axis + 1], op.padding[axis]
        low, high = (-pad, size + pad) if counts_padding else (0, size)
        overhang = (count - 1) * op.stride[axis] - pad + op.window[axis] - high
        if low == -pad and isinstance(overhang, int) and overhang <= 0:
            divisor *= op.window[axis]
        else:
            start = at * op.stride[axis] - pad
            divisor *= ((start + op.window[axis]).min(high) - start.max(low)).to(total.dtype)
    divisor = override[0] if override and override[0] else divisor
    return channels_first(op.finishing_with((total / divisor).to(result.dtype)).emit(), result)


def adaptive_pool(kind: str, spatial: int, result: Tensor, x: Tensor, _size: Any) -> list[Tensor]:
    leading = x.rank - spatial
    inputs, outputs = x.shape[leading:], result.shape[leading:]
    if kind == "mean" and all(size == 1 for size in outputs):
        over = Over(x, range(leading, x.rank))
        return [over.store(result, over.mean(read(x).widened()), "mean")]
    known = static(inputs + outputs)
    if kind == "mean" and known and not any(i % o for i, o in zip(known, known[spatial:])):
        window = [i // o for i, o in zip(inputs, outputs)]
        return [average_pool(spatial, result, x, window, window, 0, False, True)]
    spans: list[Size] = [(i + o - 1) // o + 1 for i, o in zip(inputs, outputs)]
    shape = (*result.shape, *spans)
    positions = indices(shape)
    at, count, flat = positions[:leading], scalar.size(1), scalar.size(0)
    for size, parts, part, tap in zip(inputs, outputs, positions[leading:], positions[x.rank :]):
        start, end = part * size / parts, (part * size + (size + parts - 1)) / parts
        at.append(select(start + tap < end, start + tap, -1))
        count, flat = count * (end - start), flat * size + start + tap
    axes, value = range(x.rank, len(shape)), lookup(x, at).widened()
    if kind == "mean":
        pooled = value.reduce("sum") / count.to(value.dtype)
    else:
        pooled = select(build.inside(at, x.shape), value, -math.inf).reduce("max")
    (values,) = build.compute_all(shape, [], [pooled.to(result.dtype)], axes, "adaptive_pool")
    results = [build.reshape(values, result.shape)]
    return results + ([_argmax(x, shape, axes, at, flat, result.type)] if kind == "max" else [])


for _n in (1, 2, 3):
    PASS.rewrite(f"aten.max_pool{_n}d", f"aten.max_pool{_n}d_with_indices")(partial(max_pool, _n))
    PASS.rewrite(f"aten.avg_pool{_n}d")(partial(average_pool, _n))
    _adaptive = (f"aten.adaptive_avg_pool{_n}d", f"aten._adaptive_avg_pool{_n}d")
    PASS.rewrite(*_adaptive)(partial(adaptive_pool, "mean", _n))
    PASS.rewrite(f"aten.adaptive_max_pool{_n}d")(partial(adaptive_pool, "max", _n))
