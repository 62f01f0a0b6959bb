"""Discrete Fourier transforms of any static length in n log n, as a few small matmuls.

Signals are `[B, parts, n]`, where the parts are the real and, if there is one, the imaginary.
"""

import math
from collections.abc import Callable

import numpy as np

from torchkiln.common.dtypes import F32, DType
from torchkiln.dialect import Fft, build
from torchkiln.dialect.scalar import indices, lookup, read
from torchkiln.ir.constants import derive
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import ceil_div
from torchkiln.ir.tensor import Tensor, TensorType

PASS = Pass("fft-to-matmuls", "Turn a Fourier transform into matmuls and maps")
WITHOUT_KERNEL = Pass(
    "other-ffts-to-matmuls", "The same, for those that the CPU's kernel cannot do"
)

_LONGEST_AT_ONCE = 48
_LARGEST_FACTOR = 128
_LEAST_KERNEL_ROWS, _LEAST_KERNEL_COLUMNS, _LONGEST_IN_KERNEL = 3, 8, 4096


def _turns(numerators: np.ndarray, denominator: int) -> np.ndarray:
    return np.exp(2j * np.pi * (numerators % denominator) / denominator)


def _table(key: object, dtype: DType, make: Callable[[], np.ndarray]) -> Tensor:
    return derive(("fourier", key, dtype), [], lambda: make().astype(dtype.numpy))


def _directly(x: Tensor, length: int, sign: int, parts: int, count: int) -> Tensor:
    """Transforms `x[..., parts, length]` by one matmul."""
    given = 1 if x.shape[-2] == 1 else 2

    def matrix() -> np.ndarray:
        turns = _turns(sign * np.outer(range(length), range(count)), length)
        whole = np.block([[turns.real, turns.imag], [-turns.imag, turns.real]])
        return whole[: given * length, : parts * count]

    table = _table((length, sign, given, parts, count), x.dtype, matrix)
    product = build.matmul(build.reshape(x, (*x.shape[:-2], given * length)), table, cancels=True)
    return build.reshape(product, (*x.shape[:-2], parts, count))


def _times(x: Tensor, key: object, make: Callable[[], np.ndarray], parts: int = 2) -> Tensor:
    """Multiplies by complex factors, whose last axis is that of `x[..., parts, n]`."""
    terms = []
    for part, unit in enumerate((1, 1j)[: 1 if x.shape[-2] == 1 else 2]):

        def factors(unit: complex = unit) -> np.ndarray:
            turned = make() * unit
            return np.stack([turned.real, turned.imag][:parts], -2)

        table = _table((key, part, parts), x.dtype, factors)
        terms.append(read(build.narrow(x, -2, part, 1)) * read(table))
    return build.compute(build.replaced(x.shape, -2, parts), sum(terms[1:], terms[0]), "fft")


def _extended(x: Tensor, length: int) -> Tensor:
    """Appends zeros to the last axis."""
    shape = build.replaced(x.shape, -1, length)
    return x if x.shape == shape else build.compute(shape, lookup(x, indices(shape)), "pad")


def _first_factor(length: int) -> int | None:
    """Returns the factor of the length that makes the stages most alike."""
    ideal = length ** (1 / math.ceil(math.log(length, _LONGEST_AT_ONCE)))
    factors = (x for x in range(2, _LARGEST_FACTOR + 1) if length % x == 0)
    return min(factors, key=lambda x: abs(math.log(x / ideal)), default=None)


def _transform(x: Tensor, length: int, sign: int, parts: int, count: int) -> Tensor:
    """Returns the first `parts` parts of the first `count` frequencies."""
    first = length if length <= _LONGEST_AT_ONCE else _first_factor(length)
    if first is None:
        return _by_convolution(x, length, sign, parts, count)
    if first == length:
        return _directly(x, length, sign, parts, count)
    (batch, given, _), rest, wanted = x.shape, length // first, ceil_div(count, first)
    columns = build.move_axis(build.reshape(x, (batch, given, first, rest)), -1, 1)
    turned = _times(
        _directly(columns, first, sign, 2, first),
        (first, rest, sign),
        lambda: _turns(sign * np.outer(range(rest), range(first)), length),
    )
    rows = build.reshape(build.transpose(turned, (0, 3, 2, 1)), (batch * first, 2, rest))
    done = build.reshape(_transform(rows, rest, sign, parts, wanted), (batch, first, parts, wanted))
    ordered = build.reshape(build.move_axis(done, 1, -1), (batch, parts, wanted * first))
    return build.narrow(ordered, -1, 0, count)


def _by_convolution(x: Tensor, length: int, sign: int, parts: int, count: int) -> Tensor:
    """Transforms by Bluestein's algorithm, for a length that has only large factors."""
    padded, key = 1 << (2 * length - 2).bit_length(), (length, sign)
    chirp = _turns(sign * np.arange(length) ** 2, 2 * length)

    def response() -> np.ndarray:
        taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]])
        return np.fft.fft(taps.conj()) / padded

    x = _extended(_times(x, ("chirp", key), lambda: chirp), padded)
    x = _times(_transform(x, padded, -1, 2, padded), ("response", key), response)
    x = _transform(x, padded, 1, 2, count)
    return _times(x, ("chirp", key, count), lambda: chirp[:count], parts)


def _as_rows(part: Tensor) -> Tensor:
    outer, given, inner = part.shape
    return build.reshape(build.move_axis(part, 1, -1), (outer * inner, given))


def _from_rows(op: Fft, rows: Tensor) -> Tensor:
    """Returns the op's result, given as `[parts, B, count]`."""
    parts, outer, count, inner = op.type.shape
    return build.move_axis(build.reshape(rows, (parts, outer, inner, count)), -1, 2)


@PASS.rewrite(Fft)
def to_matmuls(op: Fft) -> Tensor:
    (parts, outer, count, inner), length = op.type.shape, op.length
    assert isinstance(parts, int) and isinstance(count, int)
    rows = (_extended(_as_rows(part), length) for part in op.signal)
    x = build.concat([build.reshape(y, (outer * inner, 1, length)) for y in rows], 1)
    return _from_rows(op, build.move_axis(_transform(x, length, op.sign, parts, count), 1, 0))


@WITHOUT_KERNEL.rewrite(Fft)
def if_no_kernel(op: Fft) -> Tensor | None:
    """The kernel gives each lane a signal of its own, and keeps all of them in scratch."""
    parts, outer, count, inner = op.type.shape
    is_batched = outer * inner not in range(_LEAST_KERNEL_ROWS)
    fits = op.type.dtype is F32 and op.length <= _LONGEST_IN_KERNEL and radices_of(op.length)
    if not (is_batched and fits):
        return to_matmuls(op)
    if inner not in range(2, _LEAST_KERNEL_COLUMNS):
        return None
    # So few columns would leave most lanes idle.
    signal = tuple(build.reshape(x, (*x.shape, 1)) for x in map(_as_rows, op.signal))
    type = TensorType((parts, outer * inner, count, 1), F32)
    return _from_rows(op, op.but(signal=signal, types=(type,)).emit())


def radices_of(length: int) -> list[int]:
    """Returns the factors of the length as the kernel takes them, or none if one is too large."""
    radices = []
    for radix in (8, 4, 2, 3, 5, 7):
        while length > 1 and length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices if length == 1 else []
