"""Normalizations and softmax. Each becomes one `kiln.map`, and so one dispatch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.dialect import BatchNorm, build
from torchkiln.dialect.powers import power
from torchkiln.dialect.scalar import Scalar, read, select
from torchkiln.ir.constants import constant
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, results_of
from torchkiln.passes.torch_to_kiln.arguments import axis_of, store, widened
from torchkiln.passes.torch_to_kiln.reductions import Over

PASS = Pass("convert-norms", "Turn batch, layer and group norm, renorm and softmax into kiln ops")


def affine(value: Scalar, weight: Tensor | None, bias: Tensor | None = None) -> Scalar:
    value = value if weight is None else value * read(weight).to(value.dtype)
    return value if bias is None else value + read(bias).to(value.dtype)


def _normalize(
    result: Tensor,
    x: Tensor,
    axes: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    label: str,
) -> list[Tensor]:
    """Returns the normalized tensor, then the mean and inverse deviation if the op returns them."""
    over = Over(x, axes)
    mean, centred, variance = over.deviations(read(x).widened())
    inverse = 1 / (variance + epsilon).apply("sqrt")
    olds = results_of(result.op)
    statistics = [value.to(old.dtype) for value, old in zip((mean, inverse), olds[1:])]
    normalized = affine(centred * inverse, weight, bias).to(result.dtype)
    news = over.emit(label, [normalized], statistics)
    return [build.reshape(new, old.shape) for new, old in zip(news, olds)]


@PASS.rewrite("aten.native_layer_norm", "aten.layer_norm")
def layer_norm(
    result: Tensor,
    x: Tensor,
    shape: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *_: Any,
) -> list[Tensor]:
    return _normalize(result, x, range(-len(shape), 0), weight, bias, epsilon, "layer_norm")


@PASS.rewrite("aten.group_norm")
def group_norm(
    result: Tensor,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *_: Any,
) -> list[Tensor]:
    split = (groups, x.shape[1] // groups)
    x = build.reshape(x, build.replaced(x.shape, 1, *split))
    weight, bias = (v and build.along(build.reshape(v, split), 1, x.rank) for v in (weight, bias))
    return _normalize(result, x, range(2, x.rank), weight, bias, epsilon, "group_norm")


@PASS.rewrite("aten.native_group_norm")
def native_group_norm(
    result: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> list[Tensor]:
    *_, groups, epsilon = rest
    return group_norm(result, x, groups, weight, bias, epsilon)


@PASS.rewrite("aten._native_batch_norm_legit_no_training")
def batch_norm(
    result: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    _momentum: float,
    epsilon: float,
) -> list[Tensor]:
    def filled(value: int) -> Tensor:
        if isinstance(channels := mean.shape[0], int):
            return constant(np.full(channels, value, mean.dtype.numpy))
        return build.compute(mean.shape, read(mean).like(value))

    vectors = {"mean": mean, "variance": variance, "weight": weight or filled(1)}
    op = BatchNorm(
        input=x, axis=1, epsilon=epsilon, bias=bias or filled(0), types=(x.type,), **vectors
    )
    unused = [store(old, read(mean).like(0)) for old in results_of(result.op)[1:3]]
    return [op.emit(), *unused]


@PASS.rewrite("aten._native_batch_norm_legit.no_stats")
def batch_norm_of_batch(
    result: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> list[Tensor]:
    weight, bias = (vector and build.along(vector, 1, x.rank) for vector in (weight, bias))
    return _normalize(result, x, [0, *range(2, x.rank)], weight, bias, rest[-1], "batch_norm")


@PASS.rewrite("aten._native_batch_norm_legit_functional")
def batch_norm_in_training(
    result: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    if not training:
        return [*batch_norm(result, x, weight, bias, mean, variance, 0, epsilon), mean, variance]
    over = Over(x, [0, *range(2, x.rank)])
    batch_mean, _, biased = over.deviations(read(x).widened())
    unbiased = biased * over.count / (over.count - 1)
    advanced = []
    for running, new in ((mean, batch_mean), (variance, unbiased)):
        old = read(build.along(running, 1, x.rank)).to(new.dtype)
        advanced.append((old * (1 - momentum) + new * momentum).to(running.dtype))
    running_statistics = [
        build.reshape(new, mean.shape) for new in over.emit("batch_norm", [], advanced)
    ]
    return batch_norm_of_batch(result, x, weight, bias, epsilon) + running_statistics


def _softmax(result: Tensor, x: Tensor, axis: int, label: str) -> Tensor:
    # A wider result dtype means that the input is converted first.
    value = widened(x, result.dtype)
    peak = value.reduce("max")
    shifted = value - peak
    total = shifted.apply("exp").reduce("sum")
    if label == "log_softmax":
        final = shifted - total.apply("log")
    else:
        final = shifted.apply("exp") * (1 / total)
        final = select(peak.equals(-math.inf), 0, final) if label == "safe_softmax" else final
    return build.reshape(Over(x, axis).emit(label, [final.to(result.dtype)], [])[0], result.shape)


@PASS.rewrite("aten._softmax", "aten.softmax.int")
def softmax(result: Tensor, x: Tensor, axis: int, _: Any) -> Tensor:
    return _softmax(result, x, axis, "softmax")


@PASS.rewrite("aten._log_softmax", "aten.log_softmax.int")
def log_softmax(result: Tensor, x: Tensor, axis: int, _: Any) -> Tensor:
    return _softmax(result, x, axis, "log_softmax")


@PASS.rewrite("aten._safe_softmax")
def safe_softmax(result: Tensor, x: Tensor, axis: int, _: Any) -> Tensor:
    return _softmax(result, x, axis, "safe_softmax")


@PASS.rewrite("aten.renorm")
def renorm(result: Tensor, x: Tensor, p: float, axis: int, limit: float) -> Tensor:
    over = Over(x, [other for other in range(x.rank) if other != axis_of(axis, x.rank)])
    value = read(x).widened()
    if p == math.inf:
        norm = abs(value).reduce("max")
    else:
        total = power(value if p == 2 else abs(value), value.like(p)).reduce("sum")
        norm = power(total, value.like(1 / p))
    factor = select(norm > limit, limit / (norm + 1e-7), 1)
    return over.emit("renorm", [(value * factor).to(result.dtype)], [])[0]
