"""Threads that share a reduction. They combine their sums by shuffles, then in shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from torchkiln.common.dtypes import DType
from torchkiln.dialect.scalar import Scalar, combine
from torchkiln.ir.builder import create, parse_type
from torchkiln.ir.index import Index, to_integer
from torchkiln.lowering.gpu.threads import SHARED, barrier
from torchkiln.lowering.gpu.vectors import SCALARS
from torchkiln.lowering.kernels.control import fold
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import wrap


def shuffled(value: Scalar, mode: str, lane: Index, subgroup: int) -> Scalar:
    """Returns another thread's value: that of `lane`, or with the mode `xor`, of one's own xor
    `lane`.
    """
    own = SCALARS.number(value)
    operands = [own, to_integer(lane, "i32"), to_integer(subgroup, "i32")]
    spelled = ir.Attribute.parse(f"#gpu<shuffle_mode {mode}>")
    op = create("gpu.shuffle", operands, [own.type, parse_type("i1")], mode=spelled)
    return wrap(op.results[0], value.dtype)


@dataclass(frozen=True)
class Team:
    """`size` of a workgroup's `threads`, each `step` threads after the one before."""

    size: int
    step: int
    threads: int
    subgroup: int
    _scratch: dict[tuple[Kernel, DType, int], Memory] = field(default_factory=dict, repr=False)

    @property
    def count(self) -> int:
        return self.threads // self.size

    def number(self, thread: Index) -> Index:
        return thread // self.size if self.step == 1 else thread % self.count

    def member(self, thread: Index) -> Index:
        return thread // self.step % self.size

    def combined(
        self, kernel: Kernel, thread: Index, kind: str, values: Sequence[Scalar]
    ) -> list[Scalar]:
        """Reduces each value over the team. Every member gets the same results."""
        dtype, distance, span = values[0].dtype, self.step, self.size * self.step
        while distance < min(span, self.subgroup) and dtype.bytes == 4:
            values = SCALARS.evaluate(
                [combine(kind, x, shuffled(x, "xor", distance, self.subgroup)) for x in values]
            )
            distance *= 2
        if distance == span:
            return list(values)
        if (key := (kernel, dtype, len(values))) not in self._scratch:
            self._scratch[key] = kernel.scratch(dtype, self.threads * len(values), SHARED)
        shared, starts = self._scratch[key], range(0, self.threads * len(values), self.threads)
        for start, value in zip(starts, values):
            shared.store_element(thread + start, value)
        barrier()
        first = thread // span * span + thread % self.step

        def partials(offset: Index) -> list[Scalar]:
            return [shared.element(first + offset + start) for start in starts]

        def add(offset: Index, accs: list[Scalar]) -> list[Scalar]:
            return [combine(kind, *pair) for pair in zip(accs, partials(offset))]

        accs = fold(SCALARS, (distance, span, distance), partials(0), add)
        barrier()
        return accs
