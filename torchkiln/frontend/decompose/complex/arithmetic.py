"""Each complex op, on real and imaginary parts. An operand may also be real, or a number."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class Pair(NamedTuple):
    real: Any
    imag: Any


def _has_parts(x: Any) -> bool:
    return isinstance(x, Pair | complex)


def parts_of(x: Any) -> Pair:
    if _has_parts(x):
        return Pair(x.real, x.imag)
    if isinstance(x, list | tuple):
        return Pair(*map(list, zip(*map(parts_of, x))))
    return Pair(x, torch.zeros_like(x) if isinstance(x, Tensor) else 0)


def _part_by_part(op: Any, values: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
    """Applies an op to the real and the imaginary parts separately.

    It must be linear in the arguments at the positions `values`, or only move them.
    """
    if kwargs.get("dtype") is not None:
        kwargs["dtype"] = kwargs["dtype"].to_real()
    split = [parts_of(x) if i in values else (x, x) for i, x in enumerate(args)]
    real, imag = (op(*(x[part] for x in split), **kwargs) for part in (0, 1))
    return [*map(Pair, real, imag)] if isinstance(real, list | tuple) else Pair(real, imag)


def _product(op: Any, x: Any, y: Any) -> Pair:
    if not _has_parts(y):
        return Pair(op(x.real, y), op(x.imag, y))
    if not _has_parts(x):
        return Pair(op(x, y.real), op(x, y.imag))
    return Pair(op(x.real, y.real) - op(x.imag, y.imag), op(x.real, y.imag) + op(x.imag, y.real))


_mul = partial(_product, operator.mul)


def _add(x: Any, y: Any, alpha: Any = 1) -> Pair:
    return _part_by_part(operator.add, (0, 1), x, y if alpha == 1 else _mul(y, alpha))


def _sub(x: Any, y: Any, alpha: Any = 1) -> Pair:
    return _part_by_part(operator.sub, (0, 1), x, y if alpha == 1 else _mul(y, alpha))


def _linear(x: Any, weight: Any, bias: Any = None) -> Pair:
    product = _product(aten.linear, x, weight)
    return product if bias is None else _add(product, bias)


def _div(x: Any, y: Any) -> Pair:
    """Divides, with the operands scaled so that no square overflows."""
    if isinstance(y, complex):
        return _mul(x, 1 / y)
    if not _has_parts(y):
        return Pair(x.real / y, x.imag / y)
    scale = torch.maximum(y.real.abs(), y.imag.abs())
    real, imag = y.real / scale, y.imag / scale
    top, bottom = _mul(Pair(real, -imag), x), (real * real + imag * imag) * scale
    return Pair(*(torch.where(scale == 0, a / scale, b / bottom) for a, b in zip(parts_of(x), top)))


def _abs(x: Pair) -> Tensor:
    return torch.hypot(*x)


def _angle(x: Pair) -> Tensor:
    return torch.atan2(x.imag, x.real)


def _polar(length: Tensor, angle: Tensor) -> Pair:
    return Pair(length * angle.cos(), length * angle.sin())


def _exp(x: Pair) -> Pair:
    return _polar(x.real.exp(), x.imag)


def _log(x: Pair) -> Pair:
    return Pair(_abs(x).log(), _angle(x))


def _sqrt(x: Pair) -> Pair:
    large = (_abs(x) / 2 + x.real.abs() / 2).sqrt()
    small, is_left = torch.where(large == 0, 0, x.imag.abs() / (2 * large)), x.real < 0
    return Pair(small.where(is_left, large), large.where(is_left, small).copysign(x.imag))


def _pow(x: Any, exponent: Any) -> Pair:
    if isinstance(exponent, int | float) and exponent in range(1, 9):
        return x if exponent == 1 else _mul(x, _pow(x, exponent - 1))
    like = parts_of(exponent).real
    x = Pair(*(y if isinstance(y, Tensor) else like.new_full((), y) for y in parts_of(x)))
    power, is_one = (
        _exp(_mul(_log(x), exponent)),
        isinstance(exponent, int | float) and not exponent,
    )
    real, imag = (y.masked_fill(_abs(x) == 0, 0) if _is_positive(exponent) else y for y in power)
    return parts_of(torch.ones_like(real)) if is_one else Pair(real, imag)


def _is_positive(exponent: Any) -> bool:
    return isinstance(exponent, int | float) and exponent > 0


def _unequal(x: Any, y: Any) -> Tensor:
    return torch.logical_or(*_part_by_part(torch.ne, (0, 1), x, y))


def _converted(x: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if dtype is torch.bool:
        return _unequal(x, 0)
    if dtype is None or dtype.is_complex:
        return _part_by_part(aten._to_copy, (0,), x, dtype=dtype, **options)
    return x.real.to(dtype)


def _overwritten(x: Any, source: Any, *_: Any) -> Any:
    return (
        _part_by_part(aten.copy, (0, 1), x, source) if _has_parts(x) else aten.copy(x, source.real)
    )


GUARDS: dict[Any, Callable[..., Any]] = {
    aten._conj: lambda x: Pair(x.real, -x.imag),
    aten._conj_physical: lambda x: Pair(x.real, -x.imag),
    aten._to_copy: _converted,
    aten.abs: _abs,
    aten.add: _add,
    aten.angle: _angle,
    aten.complex: lambda real, imag: Pair(*torch.broadcast_tensors(real, imag)),
    aten.copy: _overwritten,
    aten.cos: lambda x: Pair(x.real.cos() * x.imag.cosh(), -x.real.sin() * x.imag.sinh()),
    aten.div: _div,
    aten.eq: lambda x, y: ~_unequal(x, y),
    aten.exp: _exp,
    aten.full_like: lambda x, value, **options: _part_by_part(
        aten.full_like, (0, 1), x, value, **options
    ),
    aten.isinf: lambda x: x.real.isinf() | x.imag.isinf(),
    aten.isnan: lambda x: x.real.isnan() | x.imag.isnan(),
    aten.linear: _linear,
    aten.log: _log,
    aten.log10: lambda x: _div(_log(x), math.log(10)),
    aten.mul: _mul,
    aten.ne: _unequal,
    aten.polar: _polar,
    aten.pow: _pow,
    aten.reciprocal: lambda x: _div(torch.ones_like(x.real), x),
    aten.rsub: lambda x, y, alpha=1: _sub(y, x, alpha),
    aten.sin: lambda x: Pair(x.real.sin() * x.imag.cosh(), x.real.cos() * x.imag.sinh()),
    aten.sqrt: _sqrt,
    aten.sub: _sub,
    aten.view_as_complex: lambda x: Pair(x[..., 0], x[..., 1]),
    aten.view_as_real: lambda x: torch.stack(list(x), -1),
    **{op: partial(_product, op) for op in (aten.bmm, aten.dot, aten.matmul, aten.mm)},
}
_LINEAR_IN = {
    (0,): """_neg_view _unsafe_index _unsafe_view alias clone cumsum detach diagonal
        embedding empty_like expand flip gather index index_select lift_fresh_copy mean neg permute
        repeat scalar_tensor select slice split_with_sizes squeeze sum unfold unsqueeze view cat
        unfold_backward""",
    (0, 1): "diagonal_scatter select_scatter slice_scatter",
    (0, 2): "_unsafe_index_put constant_pad_nd index_put",
    (0, 3): "index_copy scatter_add",
    (1,): "full",
    (1, 2): "where",
    (): "empty empty_permuted empty_strided",
}
for _values, _names in _LINEAR_IN.items():
    for _op in (getattr(aten, name) for name in _names.split()):
        GUARDS[_op] = partial(_part_by_part, _op, _values)
