"""The tile for Arm's `smmla` and `bfmmla`, which multiply two rows by two columns."""

from collections.abc import Sequence
from dataclasses import replace

from torchkiln.common.dtypes import I32
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index
from torchkiln.lowering.cpu.gemm.micro import instructions
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import Vectors, wrap

_PAIR = Vectors(2)


def _as_words(vectors: Vectors, pair: Scalar) -> Scalar:
    return wrap(instructions.bits(_PAIR.value(pair), vectors.lanes, "i32"), I32)


class PairedTile(RegisterTile):
    """A tile in which a step is a 64-bit word, and an accumulator is two rows by two columns."""

    def zeros(self, rows: int) -> list[Scalar]:
        return super().zeros(rows + rows % 2)

    def advance(
        self,
        sums: Sequence[Scalar],
        source: Memory,
        rows: Sequence[Index],
        panel: Memory,
        at: Index,
    ) -> list[Scalar]:
        vectors, pairs, news = source.vectors, replace(panel, vectors=_PAIR), list[Scalar]()
        columns = [_as_words(vectors, pairs.load(at + x)) for x in range(0, self.columns, 2)]
        for first, second in zip(rows[::2], [*rows[1::2], rows[-1]]):
            both = _PAIR.shuffle(source.element(first), source.element(second), [0, 2])
            left = _as_words(vectors, both)
            news += [
                self.step(vectors, total, left, right)
                for total, right in zip(sums[len(news) :], columns)
            ]
        return news

    def accs(self, vectors: Vectors, sums: Sequence[Scalar], rows: int) -> list[Scalar]:
        return [
            vectors.shuffle(sums[at], sums[at + 1], [x + 2 * (row % 2) for x in (0, 1, 4, 5)])
            for row in range(rows)
            for at in range(row // 2 * 2 * self.width, (row // 2 + 1) * 2 * self.width, 2)
        ]
