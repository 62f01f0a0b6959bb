"""A radix sort of each row, a byte at a time. It is stable, and its time is linear.

Where only some ranks are wanted, a count of the keys' top bits first drops most of the others.
"""

from collections.abc import Iterator

from torchkiln.common.dtypes import I64
from torchkiln.dialect import Order, build
from torchkiln.dialect.scalar import Scalar, number, select
from torchkiln.ir.index import Index, to_index
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import integer

_DIGIT_BITS, _TOP_BITS = 8, 11


def plan(op: Order, launch: CpuLaunch) -> Plan:
    rows, length = op.input.shape
    keys = launch.input(build.compute(op.input.shape, op.key, "sort keys"))
    first, result = launch.input(op.first), launch.output(op.result)
    # Two of each, which the passes go back and forth between.
    moved, positions = (
        launch.temporary(TensorType((rows, 2, length), x)) for x in (keys.dtype, I64)
    )

    def body(kernel: Kernel) -> None:
        row = _Row(kernel, keys, moved, positions, kernel.size(length))
        wanted = kernel[first].element([row.number, 0])
        count = kernel.size(op.type.shape[1])
        kept, dropped = row.take_all() if op.type.shape[1] == length else row.take(wanted, count)
        row.sort(kept)
        start = row.index(wanted.max(0)) - dropped
        for rank in loop(0, count):
            place = kernel[result].at.offset([row.number, rank])
            is_there = integer(start + rank) < integer(kept)
            position = row.positions.element_if(is_there, row.start + start + rank)
            kernel[result].memory.store_element(place, position)

    return Plan("sort", launch, [rows], body)


class _Row:
    def __init__(
        self, kernel: Kernel, given: Operand, keys: Operand, positions: Operand, length: Index
    ) -> None:
        (self.number,), self._length, self._vectors = kernel.place, length, kernel.vectors
        self._given, self._keys = kernel[given], kernel[keys].memory
        self.positions, self.start = kernel[positions].memory, self.number * 2 * length
        self._bits = 8 * given.dtype.bytes
        self._counts, self._tallies = (kernel.scratch(I64, n) for n in (1 << _TOP_BITS, 5))

    def index(self, value: Scalar) -> Index:
        return to_index(self._vectors.number(value.to(I64)))

    def _digit(self, key: Scalar, shift: Scalar | int, bits: int) -> Scalar:
        return (key >> shift) & ((1 << bits) - 1)

    def _each_given(self) -> Iterator[tuple[Index, Scalar]]:
        for at in loop(0, self._length):
            yield at, self._given.element([self.number, at])

    def _put(self, place: Index, key: Scalar, position: Scalar) -> None:
        self._keys.store_element(place, key)
        self.positions.store_element(place, position)

    def _clear(self, bits: int) -> None:
        for at in loop(0, 1 << bits, self._vectors.lanes):
            self._counts.store(at, number(0, I64))

    def _next(self, digit: Index) -> Scalar:
        """Returns a digit's count, and adds one to it."""
        old = self._counts.element(digit)
        self._counts.store_element(digit, old + 1)
        return old

    def take_all(self) -> tuple[Index, Index]:
        for at, key in self._each_given():
            self._put(self.start + at, key, integer(at))
        return self._length, 0

    def take(self, first: Scalar, count: Index) -> tuple[Index, Index]:
        """Keeps the keys whose top bits a wanted rank has.

        Returns how many, and how many lie below them.
        """
        tallies, shift = self._tallies, self._bits - _TOP_BITS
        seen, low, high, dropped, kept = range(5)
        self._clear(_TOP_BITS)
        for _, key in self._each_given():
            self._next(self.index(self._digit(key, shift, _TOP_BITS)))
        for tally in range(5):
            tallies.store_element(tally, number(0, I64))
        for digit in loop(0, 1 << _TOP_BITS):
            before = tallies.element(seen)
            after = self._vectors.now(before + self._counts.element(digit))
            tallies.store_element(seen, after)
            tallies.store_element(dropped, select(after <= first, after, tallies.element(dropped)))
            tallies.store_element(low, tallies.element(low) + (after <= first).to(I64))
            is_reached = before < first + integer(count)
            tallies.store_element(high, tallies.element(high) + is_reached.to(I64))
        least, end = (self.index(tallies.element(x)) for x in (low, high))
        for at, key in self._each_given():
            top = self._digit(key, shift, _TOP_BITS).to(I64)
            is_kept = (top >= integer(least)) & (top < integer(end))
            # Each is stored, and the next overwrites one that is not kept: there is no branch.
            self._put(self.start + self.index(tallies.element(kept)), key, integer(at))
            tallies.store_element(kept, tallies.element(kept) + is_kept.to(I64))
        return self.index(tallies.element(kept)), self.index(tallies.element(dropped))

    def sort(self, count: Index) -> None:
        """Sorts the kept keys.

        An even number of passes leaves them in the buffer where they began.
        """
        counts, total = self._counts, self._tallies
        for turn in loop(0, self._bits // _DIGIT_BITS):
            source, target = (self.start + x % 2 * self._length for x in (turn, turn + 1))
            shift = integer(turn * _DIGIT_BITS, self._keys.dtype)
            self._clear(_DIGIT_BITS)
            for at in loop(source, source + count):
                self._next(self.index(self._digit(self._keys.element(at), shift, _DIGIT_BITS)))
            total.store_element(0, number(0, I64))
            for digit in loop(0, 1 << _DIGIT_BITS):
                before, own = total.element(0), counts.element(digit)
                counts.store_element(digit, before)
                total.store_element(0, before + own)
            for at in loop(source, source + count):
                key = self._keys.element(at)
                place = self.index(self._next(self.index(self._digit(key, shift, _DIGIT_BITS))))
                self._put(target + place, key, self.positions.element(at))
