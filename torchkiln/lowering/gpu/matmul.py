"""Matmul. Both operands are read along their depth, so a weight is stored as `[columns, depth]`."""

from dataclasses import dataclass

from torchkiln.analysis.layout import Groups
from torchkiln.dialect import Fused, Matmul, build
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu import gemv
from torchkiln.lowering.gpu.gemm import Product, Sources, by_rows
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.mma import Multiplier
from torchkiln.lowering.gpu.operands import Source, in_whole_chunks, matrix
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.vectors import WIDEST
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan

_LEAST_TILED_ROWS = 32  # What the tile is planned for, where fewer have a kernel of their own.


@dataclass(frozen=True, kw_only=True)
class MatrixProduct(Product):
    """`left[..., rows, depth]` by `right[..., columns, depth]`, both in whole chunks."""

    left: Tensor
    right: Tensor
    groups: Groups  # The result's axes, as batch, row and column.

    @classmethod
    def of(
        cls, op: Fused, name: str, multiplier: Multiplier, left: Tensor, right: Tensor, parts: int
    ) -> "MatrixProduct":
        *leading, columns = op.type.shape
        rank = op.type.rank
        # With shared weights, every leading axis counts as rows.
        split = 0 if product(right.shape[:-2]) == 1 else rank - 2
        depth = left.shape[-1]
        left, right = (in_whole_chunks(x, WIDEST // multiplier.left.bytes) for x in (left, right))
        right = right if split else build.reshape(right, right.shape[-2:])
        return cls(
            op=op,
            name=name,
            multiplier=multiplier,
            batches=product(leading[:split]),
            rows=product(leading[split:]),
            columns=columns,
            depth=depth,
            parts=parts,
            left=build.broadcast(left, (*leading, left.shape[-1])),
            right=build.broadcast(right, (*leading[:split], *right.shape[-2:])),
            groups=[range(split), range(split, rank - 1), [rank - 1]],
        )

    def operands(self, launch: GpuLaunch) -> tuple[Operand, Operand]:
        batch = range(self.right.rank - 2)
        return (
            launch.input(self.left).grouped(self.groups),
            launch.input(self.right).grouped([batch, [-2], [-1]]),
        )

    def sources(self, launch: GpuLaunch) -> Sources:
        left, right = self.operands(launch)

        def of_batch(kernel: Kernel, batch: Index) -> tuple[Source, Source]:
            columns = kernel.size(self.parts * self.columns)
            return (
                matrix(kernel[left], batch, kernel.size(self.rows), self.depth),
                matrix(kernel[right], batch, columns, self.depth),
            )

        return of_batch

    def sink(self, launch: GpuLaunch) -> Sink:
        return Sink.of(self.op, launch, self.groups, [self.columns])


def plan(op: Matmul, launch: GpuLaunch) -> Plan:
    multiplier, right = launch.multiplier_for(op.lhs, op.rhs), build.move_axis(op.rhs, -1, -2)
    tiled = MatrixProduct.of(op, "matmul", multiplier, op.lhs, right, op.parts)
    rows = launch.estimate(tiled.rows)
    if rows > gemv.MOST_ROWS:
        return tiled.plan(launch)

    def few(own: GpuLaunch) -> Plan:
        return gemv.plan(tiled, tiled.operands(own), rows, own)

    others = [] if isinstance(tiled.rows, int) else tiled.variants(launch, _LEAST_TILED_ROWS)
    return by_rows(launch, tiled.rows, [(rows, few), *others])
