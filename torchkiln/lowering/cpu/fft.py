"""The fast Fourier transform, by Stockham's algorithm, with a signal in each lane.

A workgroup copies its signals into scratch, and transposes them if they are rows. Every butterfly
is then plain arithmetic on whole vectors, and no stage leaves the cache.
"""

import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from torchkiln.common.dtypes import F32
from torchkiln.dialect import Fft
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.ir.constants import derive
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import ceil_div, round_up
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.elementwise.prologues import load_each, prologue_pays
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.formulas import Point, each_axis
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.prologues import Prologue
from torchkiln.passes.decompose.fft import radices_of

_MOST_REPEATS = 2  # Of a prologue, since up to half of the lanes may be idle.

_Signal = Operand | Prologue


class _Complex(NamedTuple):
    real: Scalar
    imag: Scalar

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: "_Complex") -> "_Complex":
        real = self.real.apply("fma", other.real, -(self.imag * other.imag))
        return _Complex(real, self.real.apply("fma", other.imag, self.imag * other.real))

    def scaled(self, factor: float) -> "_Complex":
        return _Complex(self.real * factor, self.imag * factor)

    def quarter_turned(self, sign: int) -> "_Complex":
        return _Complex(-self.imag, self.real) if sign > 0 else _Complex(self.imag, -self.real)

    def turned(self, sign: int, eighths: int) -> "_Complex":
        """Turns by less than half a circle."""
        x = self.quarter_turned(sign) if eighths >= 2 else self
        return x.plus(x.quarter_turned(sign)).scaled(math.sqrt(0.5)) if eighths % 2 else x


def _butterfly(x: Sequence[_Complex], sign: int) -> list[_Complex]:
    """Returns the transform of 2, 4 or 8 points, or of an odd number."""
    if len(x) == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if len(x) in (4, 8):
        evens, odds = _butterfly(x[::2], sign), _butterfly(x[1::2], sign)
        odds = [y.turned(sign, 8 * k // len(x)) for k, y in enumerate(odds)]
        return [*map(_Complex.plus, evens, odds), *map(_Complex.minus, evens, odds)]
    # Mirrored points share a cosine, and have opposite sines.
    pairs, total = range(1, len(x) // 2 + 1), partial(functools.reduce, _Complex.plus)
    sums, gaps = zip(*(_butterfly([x[t], x[-t]], sign) for t in pairs))
    result = [total([x[0], *sums])] * len(x)
    for k in pairs:
        angles = [2 * math.pi * k * t / len(x) for t in pairs]
        even = total([x[0], *(y.scaled(math.cos(angle)) for y, angle in zip(sums, angles))])
        odd = total([y.scaled(math.sin(angle)) for y, angle in zip(gaps, angles)]).quarter_turned(
            sign
        )
        result[k], result[-k] = even.plus(odd), even.minus(odd)
    return result


def _roots(length: int, sign: int) -> np.ndarray:
    return (
        np.exp(sign * 2j * np.pi * np.arange(length) / length).astype(np.complex64).view(np.float32)
    )


class _Scratch:
    """A workgroup's signals, as `[point][part][lane]`."""

    def __init__(self, kernel: Kernel, length: int) -> None:
        self.vectors, lanes = kernel.vectors, kernel.vectors.lanes
        self._memory = kernel.scratch(F32, round_up(length, lanes) * 2 * lanes)

    def load(self, point: Index, part: Index) -> Scalar:
        return self._memory.load((point * 2 + part) * self.vectors.lanes)

    def store(self, point: Index, part: Index, value: Scalar) -> None:
        self._memory.store((point * 2 + part) * self.vectors.lanes, value)


def _stage(
    source: _Scratch, target: _Scratch, roots: Memory, length: int, done: int, radix: int, sign: int
) -> None:
    """Merges transforms of `done` points, `radix` at a time."""
    vectors, blocks = source.vectors, length // (done * radix)
    for k in loop(0, done):
        twiddles = [
            _Complex(*(roots.element(k * (2 * t * blocks) + part) for part in (0, 1)))
            for t in range(radix)
        ]
        for block in loop(0, blocks):
            places = (block * done + k + t * (length // radix) for t in range(radix))
            x = [_Complex(source.load(at, 0), source.load(at, 1)) for at in places]
            x[1:] = map(_Complex.times, x[1:], twiddles[1:]) if done > 1 else x[1:]
            values = vectors.evaluate([part for y in _butterfly(x, sign) for part in y])
            for i, value in enumerate(values):
                target.store((block * radix + i // 2) * done + k, i % 2, value)


class _Rows:
    """Moves signals that lie along memory to and from scratch, by transposing square blocks."""

    def __init__(self, kernel: Kernel, outer: Index) -> None:
        self._kernel, lanes = kernel, kernel.vectors.lanes
        # Lanes past the last signal repeat it.
        self._rows = [minimum(kernel.place[0] * lanes + lane, outer - 1) for lane in range(lanes)]

    def load(self, signal: _Signal, given: int, target: _Scratch, part: int) -> None:
        vectors = self._kernel.vectors
        for at in loop(0, given, vectors.lanes):
            mask = vectors.tail_mask(at, given)
            block = load_each(self._kernel, signal, [Point([row, at], mask) for row in self._rows])
            for point, value in enumerate(vectors.transpose(block)):
                target.store(at + point, part, value)

    def store(self, output: Operand, count: int, source: _Scratch, part: Index) -> None:
        vectors, target = self._kernel.vectors, self._kernel[output.grouped([[0], [1], [2, 3]])]
        for at in loop(0, count, lanes := vectors.lanes):
            block = [source.load(at + point, part) for point in range(lanes)]
            for row, value in zip(self._rows, vectors.transpose(block)):
                target.store([part, row, at], value, vectors.tail_mask(at, count))


class _Columns:
    """Moves signals that lie side by side in memory to and from scratch."""

    def __init__(self, kernel: Kernel, inner: Index) -> None:
        self._kernel = kernel
        self._outer, self._column = kernel.place[0], kernel.place[1] * kernel.vectors.lanes
        self._mask = kernel.vectors.tail_mask(self._column, inner)

    def load(self, signal: _Signal, given: int, target: _Scratch, part: int) -> None:
        for point in loop(0, given):
            at = Point([self._outer, point, self._column], self._mask)
            target.store(point, part, *load_each(self._kernel, signal, [at]))

    def store(self, output: Operand, count: int, source: _Scratch, part: Index) -> None:
        for point in loop(0, count):
            value = source.load(point, part)
            self._kernel[output].store([part, self._outer, point, self._column], value, self._mask)


def _bound(op: Fft, part: Tensor, launch: CpuLaunch) -> _Signal:
    groups = [[0], [1, 2]] if part.shape[2] == 1 else each_axis(3)
    if prologue_pays(op, part, _MOST_REPEATS, groups):
        return Prologue(launch, part, groups)
    return launch.input(part, lambda layout: layout.grouped(groups).stride(-1) == 1).grouped(groups)


def plan(op: Fft, launch: CpuLaunch) -> Plan:
    (parts, outer, count, inner), length, lanes = op.type.shape, op.length, launch.machine.lanes
    given, signal = cast(int, op.signal[0].shape[1]), [_bound(op, x, launch) for x in op.signal]
    roots = launch.input(derive(("roots", length, op.sign), [], lambda: _roots(length, op.sign)))
    output, radices = launch.temporary(op.type, op.result), radices_of(length)

    def body(kernel: Kernel) -> None:
        signals = (
            _Rows(kernel, kernel.size(outer))
            if inner == 1
            else _Columns(kernel, kernel.size(inner))
        )
        source, target = _Scratch(kernel, length), _Scratch(kernel, length)
        for part, operand in enumerate(signal):
            signals.load(operand, given, source, part)
        for part in (0, 1):
            for point in loop(given if part < len(signal) else 0, length):
                source.store(point, part, number(0, F32))
        for stage, radix in enumerate(radices):
            done = math.prod(radices[:stage])
            _stage(source, target, kernel[roots].memory, length, done, radix, op.sign)
            source, target = target, source
        for own in loop(0, kernel.size(parts)):
            signals.store(output, cast(int, count), source, own)

    grid = [ceil_div(outer, lanes)] if inner == 1 else [outer, ceil_div(inner, lanes)]
    return Plan("fft", launch, grid, body, 2 * op.work)
