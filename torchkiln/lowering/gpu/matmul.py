"""Matmul. Both operands are read along K, so a weight is stored as `[columns, K]`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torchkiln.analysis.layout import Groups
from torchkiln.dialect import Fused, Matmul, build
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu import gemv
from torchkiln.lowering.gpu.gemm import Gemm, Operands, TiledGemm, by_rows
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.mma import Mma
from torchkiln.lowering.gpu.operands import GlobalMatrix, in_whole_chunks, matrix
from torchkiln.lowering.gpu.rematerialization import rematerialize, repeatable_maps
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.vectors import WIDEST
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan

_LEAST_TILED_ROWS = 32  # What the tile is planned for, where fewer have a kernel of their own.


@dataclass(frozen=True, kw_only=True)
class MatrixGemm(Gemm):
    """A GEMM of `left[..., rows, K]` by `right[..., columns, K]`, both in whole chunks."""

    left: Tensor
    right: Tensor
    groups: Groups  # The result's axes, as batch, row and column.

    @classmethod
    def of(
        cls, op: Fused, name: str, mma: Mma, left: Tensor, right: Tensor, parts: int
    ) -> "MatrixGemm":
        *leading, columns = op.type.shape
        rank = op.type.rank
        # With shared weights, every leading axis counts as rows.
        split = 0 if product(right.shape[:-2]) == 1 else rank - 2
        k_size = left.shape[-1]
        left, right = (in_whole_chunks(x, WIDEST // mma.left.bytes) for x in (left, right))
        right = right if split else build.reshape(right, right.shape[-2:])
        return cls(
            op=op,
            name=name,
            mma=mma,
            batches=product(leading[:split]),
            rows=product(leading[split:]),
            columns=columns,
            k_size=k_size,
            parts=parts,
            left=build.broadcast(left, (*leading, left.shape[-1])),
            right=build.broadcast(right, (*leading[:split], *right.shape[-2:])),
            groups=[range(split), range(split, rank - 1), [rank - 1]],
        )

    @classmethod
    def of_matmul(cls, op: Matmul, launch: GpuLaunch) -> "MatrixGemm":
        mma, right = launch.mma_for(op.lhs, op.rhs), build.move_axis(op.rhs, -1, -2)
        return cls.of(op, "matmul", mma, op.lhs, right, op.parts)

    def operands(self, launch: GpuLaunch) -> tuple[Operand, Operand]:
        batch = range(self.right.rank - 2)
        return (
            launch.input(self.left).grouped(self.groups),
            launch.input(self.right).grouped([batch, [-2], [-1]]),
        )

    def sources(self, launch: GpuLaunch) -> Operands:
        left, right = self.operands(launch)

        def of_batch(kernel: Kernel, batch: Index) -> tuple[GlobalMatrix, GlobalMatrix]:
            columns = kernel.size(self.parts * self.columns)
            return (
                matrix(kernel[left], batch, kernel.size(self.rows), self.k_size),
                matrix(kernel[right], batch, columns, self.k_size),
            )

        return of_batch

    def sink(self, launch: GpuLaunch) -> Sink:
        return Sink.of(self.op, launch, self.groups, [self.columns])


def match(op: Matmul, launch: GpuLaunch) -> Family[Any]:
    tiled = MatrixGemm.of_matmul(op, launch)
    return (TiledGemm if estimated(tiled.rows) > gemv.MOST_ROWS else _Gemv)(tiled, launch)


@dataclass
class _Gemv(Family[gemv.TeamSchedule]):
    NAME = "gemv"

    product: MatrixGemm
    launch: GpuLaunch

    def schedules(self) -> Iterator[gemv.TeamSchedule]:
        product, gpu = self.product, self.launch.gpu
        is_static = isinstance(product.rows, int)
        may_repeat = product.batches == 1 and repeatable_maps(self.launch, product.left)
        beyond = None if is_static else next(product.schedules(gpu, _LEAST_TILED_ROWS))
        for x in gemv.schedules(product, product.operands(self.launch.another()), gpu, beyond):
            yield from [replace(x, rematerializes_row=True)] if may_repeat else []
            yield x

    def emit(self, schedule: gemv.TeamSchedule) -> Plan:
        def few(launch: GpuLaunch) -> Plan:
            launch.threads = gemv.THREADS
            if schedule.rematerializes_row:
                rematerialize(launch, self.product.left)
            return gemv.emit(self.product, self.product.operands(launch), schedule, launch)

        many = self.product.variants(schedule.beyond) if schedule.beyond else []
        return by_rows(self.launch, self.product.rows, [(schedule.most_rows, few), *many])
