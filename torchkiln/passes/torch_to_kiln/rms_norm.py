"""RMSNorm, however it is spelt, as one `kiln.map`; and its backward as at most two.

Only `x / sqrt(mean(x²) + eps)` is matched. Casts, weights and a residual add around it are
ordinary neighbours, which the fusion passes take in.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.dialect import Map, build
from torchkiln.dialect.scalar import Scalar, read
from torchkiln.ir.constants import uniform_value
from torchkiln.ir.rewrite import NoMatch, Pass, replace_uses
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, results_of
from torchkiln.ir.torch_ops import arguments_of, called, op_name
from torchkiln.passes.torch_to_kiln.arguments import axes_of
from torchkiln.passes.torch_to_kiln.norms import affine
from torchkiln.passes.torch_to_kiln.reductions import Over

PASS = Pass("outline-rms-norm", "Turn RMSNorm, built in or written by hand, into one kiln.map")
BACKWARD = Pass("convert-rms-norm-backward", "Turn the backward of RMSNorm into two kiln.map ops")

_LABEL = "rms_norm"


def _inverse_rms(over: Over, value: Scalar, epsilon: float) -> Scalar:
    return 1 / (over.mean(value * value) + epsilon).apply("sqrt")


@PASS.rewrite("aten.rms_norm", "aten._fused_rms_norm")
def built_in(
    result: Tensor, x: Tensor, shape: Sequence[Size], weight: Tensor | None, epsilon: float | None
) -> list[Tensor]:
    over, value = Over(x, range(-len(shape), 0)), read(x).widened()
    epsilon = float(np.finfo(value.dtype.numpy).eps) if epsilon is None else epsilon
    inverse = _inverse_rms(over, value, epsilon)
    returned = [inverse.to(old.dtype) for old in results_of(result.op)[1:]]
    return over.emit(_LABEL, [affine(value * inverse, weight).to(result.dtype)], returned)


def _number(argument: Any) -> Any:
    return uniform_value(argument, limit=1) if isinstance(argument, Tensor) else argument


def _before_widening(x: Any) -> Any:
    while (cast := called(x, "aten._to_copy")) and cast[0].dtype.widened is x.dtype:
        x = cast[0]
    return x


def _squared(square: Tensor) -> Tensor:
    if (power := called(square, "aten.pow.Tensor_Scalar")) and power[1] == 2:
        return power[0]
    factors = called(square, "aten.mul.Tensor")
    if factors and _before_widening(factors[0]) == _before_widening(factors[1]):
        return factors[0]
    raise NoMatch("the mean is not of a square")


def _mean_and_epsilon(radicand: Any) -> tuple[list[Any], float] | None:
    terms = called(radicand, "aten.add.Scalar", "aten.add.Tensor")
    for first, second in (terms[:2], terms[1::-1]) if terms and terms[2] == 1 else ():
        if (mean := called(first, "aten.mean.dim")) and isinstance(_number(second), int | float):
            return mean, _number(second)
    if called(radicand, "aten.mean.dim"):
        raise NoMatch("no epsilon is added inside the root")
    return None


def _scaled_by(factor: Tensor, x: Tensor, divides: bool) -> list[Tensor]:
    """Returns the results of `x * factor`, or of `x / factor`."""
    found = []
    for reader in factor.readers:
        name, operands = op_name(reader), arguments_of(reader)
        others = [_before_widening(operand) for operand in operands if operand != factor]
        if others != [_before_widening(x)]:
            continue
        if (
            (name == "aten.div.Tensor" and operands[1] == factor)
            if divides
            else name == "aten.mul.Tensor"
        ):
            found.append(Tensor(reader.result))
    return found


def _by_hand(root: Tensor, radicand: Any, divides: bool) -> Tensor | None:
    if not (parts := _mean_and_epsilon(radicand)):
        return None
    (square, axes, keeps_axes, _), epsilon = parts
    x = _squared(square)
    axes = axes_of(axes, x.rank)
    if not keeps_axes or axes != tuple(range(x.rank - len(axes), x.rank)):
        raise NoMatch("the mean is not over the last axes")
    over, value = Over(x, axes), read(x).widened()
    # 16-bit spellings round at each step, and may overflow there. Eager's result is the right one.
    squares = (value * value).to(square.dtype).widened()
    mean = over.mean(squares).to(square.dtype).widened()
    rms = (mean + epsilon).to(root.dtype).widened().apply("sqrt")
    factor = (rms if divides else 1 / rms).to(root.dtype)
    products = _scaled_by(root, x, divides)
    inverted = [Tensor(op.result) for op in root.readers if op_name(op) == "aten.reciprocal"]
    for reciprocal in inverted if divides else ():
        # Python's `1 / rms` is `rms.reciprocal() * 1`.
        ones = [op for op in reciprocal.readers if arguments_of(op)[1:] == [1] and "mul" in op.name]
        for inverse in (reciprocal, *(Tensor(op.result) for op in ones)):
            products += _scaled_by(inverse, x, False)
    if not products:
        raise NoMatch("it does not scale the tensor that was squared")
    del products[Map.MOST_RESULTS - 1 :]
    scaled = value * (1 / factor.widened() if divides else factor.widened())
    *news, new_root = over.emit(_LABEL, [scaled.to(old.dtype) for old in products], [factor])
    for old, new in zip(products, news):
        replace_uses(old, new)
    return new_root


@PASS.rewrite("aten.rsqrt")
def by_rsqrt(root: Tensor, radicand: Any) -> Tensor | None:
    return _by_hand(root, radicand, divides=False)


@PASS.rewrite("aten.sqrt")
def by_sqrt(root: Tensor, radicand: Any) -> Tensor | None:
    return _by_hand(root, radicand, divides=True)


@PASS.rewrite("aten.pow.Tensor_Scalar")
def by_power(root: Tensor, radicand: Any, exponent: Any) -> Tensor | None:
    return _by_hand(root, radicand, divides=exponent > 0) if exponent in (0.5, -0.5) else None


@BACKWARD.rewrite("aten._fused_rms_norm_backward")
def backward(
    _result: Tensor,
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[Size],
    inverse_rms: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    rows = Over(x, range(-len(shape), 0))
    upstream = read(gradient).widened()
    kept = x.shape[: x.rank - len(shape)] + (1,) * len(shape)
    inverse = read(build.reshape(inverse_rms, kept)).to(upstream.dtype)
    normalized = read(x).widened() * inverse
    results: list[Tensor | None] = [None, None]
    if wanted[0]:
        scaled = affine(upstream, weight)
        change = (scaled - normalized * rows.mean(scaled * normalized)) * inverse
        results[0] = rows.emit("rms_norm_backward", [change.to(x.dtype)], [])[0]
    if wanted[1] and weight is not None:
        columns = Over(build.with_rank(x, x.rank + 1), range(x.rank + 1 - len(shape)))
        results[1] = columns.store(
            weight, (upstream * normalized).reduce("sum"), "rms_norm_backward"
        )
    return results
