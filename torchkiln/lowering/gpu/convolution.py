"""Convolution on the block tile: a row is an output pixel, and K is that pixel's window.

The windows are gathered as they are loaded, so neither they nor the padding are ever stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchkiln.analysis.layout import locate
from torchkiln.common.dtypes import U32
from torchkiln.dialect import Conv, build
from torchkiln.dialect.scalar import Scalar, indices, lookup
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.index import Index, unravel
from torchkiln.ir.sizes import Size, product, static
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu.gemm import Gemm, Operands, TiledGemm
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.operands import Chunk, GlobalMatrix, Row, below, in_whole_chunks, matrix
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST
from torchkiln.lowering.gpu.windows import has_one_input_each
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Buffer
from torchkiln.lowering.kernels.vectors import integer

_MOST_GATHERED, _MOST_GATHERING_ACCUMULATORS = 4, 32


@dataclass(frozen=True, kw_only=True)
class _Convolution(Gemm):
    """A convolution as an implicit GEMM, in which each group is a batch."""

    op: Conv
    image: Tensor  # [N, *space, groups, channels]
    weight: Tensor  # [groups, outputs, K]
    gathers: bool  # Element by element, since a pixel has too few channels to fill a chunk.

    def sources(self, launch: GpuLaunch) -> Operands:
        image, weight = launch.input(self.image), launch.input(self.weight)

        def of_group(kernel: Kernel, group: Index) -> tuple[GlobalMatrix, GlobalMatrix]:
            return (
                self._windows(kernel, kernel[image], group),
                matrix(kernel[weight], group, kernel.size(self.columns), self.k_size),
            )

        return of_group

    def _windows(self, kernel: Kernel, image: Buffer, group: Index) -> GlobalMatrix:
        op, at, lanes = self.op, image.at, WIDEST // self.mma.left.bytes
        pixels = [kernel.size(size) for size in op.type.shape[:-1]]
        window = [kernel.size(size) for size in (*op.window, self.image.shape[-1])]
        strides = [kernel.size(at.layout.stride(axis + 1) or 0) for axis in range(len(op.stride))]
        # Compared without sign, a position before the image is past its end.
        extents = [integer(kernel.size(size), U32) for size in op.input.shape[1:-1]]

        def row(pixel: Index) -> Row:
            sample, *space = unravel(pixel, pixels)
            corner = [x * step - pad for x, step, pad in zip(space, op.stride, op.padding)]
            start = at.offset([sample, *[0] * len(space), group, 0])
            start += sum(x * stride for x, stride in zip(corner, strides))
            exists = below(pixel, kernel.size(self.rows))
            narrow_corner = [integer(x, U32) for x in corner]

            def gathered(k: Index) -> Chunk:
                return Chunk(0, exists, tuple(chunk(k + i) for i in range(lanes)))

            def chunk(k: Index) -> Chunk:
                *tap, channel = unravel(k, window)
                reach = [x * dilation for x, dilation in zip(tap, op.dilation)]
                present = exists & below(k, kernel.size(self.k_size))
                for first, further, extent in zip(narrow_corner, reach, extents):
                    present &= first + integer(further, U32) < extent
                within = sum((x * y for x, y in zip(reach, strides)), at.along(-1, channel))
                return Chunk(start + within, SCALARS.now(present))

            return gathered if self.gathers else chunk

        return GlobalMatrix(image.memory, row, op.fill)

    def sink(self, launch: GpuLaunch) -> Sink:
        last = self.op.type.rank - 1
        whole = Sink.of(self.op, launch, [range(last), [last]], [self.columns])

        def store(kernel: Kernel, position: Sequence[Index], accs: Sequence[Scalar]) -> None:
            group, pixel, output = position
            whole.store(kernel, [pixel, group * kernel.size(self.columns) + output], accs)

        return Sink(store, whole.width)


def _packed(op: Conv, channels: Size) -> Tensor:
    """Packs the weight as `[groups, outputs, window × channels]`, with zeros for added channels."""
    taps, (given, outputs) = product(op.window), op.weight.shape[-2:]
    split = build.reshape(op.weight, (taps, given, op.groups, outputs // op.groups))
    rows = build.transpose(split, (2, 3, 0, 1))
    shape = build.replaced(rows.shape, -1, channels)
    if array_of(rows) is not None and isinstance(added := channels - given, int):
        widths = [(0, 0)] * 3 + [(0, added)]
        rows = derive(("pack", channels), [rows], lambda x: np.ascontiguousarray(np.pad(x, widths)))
    else:
        rows = build.compute(shape, lookup(rows, indices(shape)), "pack")
    return build.reshape(rows, (*shape[:2], taps * channels))


def match(op: Conv, launch: GpuLaunch) -> TiledGemm | None:
    if has_one_input_each(op):
        return None
    mma = launch.mma_for(op.input, op.weight)
    image = build.reshape(op.input, (*op.input.shape[:-1], op.groups, op.weight.shape[-2]))
    channels, lanes = image.shape[-1], WIDEST // mma.left.bytes
    gathers = channels in range(min(_MOST_GATHERED + 1, lanes)) and static(op.window) is not None
    if gathers:  # The elements wait in registers.
        mma.most_accumulators = min(mma.most_accumulators, _MOST_GATHERING_ACCUMULATORS)
    else:
        image = in_whole_chunks(image, lanes)
    if any(len(runs) > 1 for runs in locate(image)[1].axes[1:-2]):
        image = build.copy(image)
    weight = _packed(op, image.shape[-1])
    convolution = _Convolution(
        op=op,
        name="conv",
        mma=mma,
        batches=op.groups,
        rows=product(op.type.shape[:-1]),
        columns=weight.shape[1],
        k_size=weight.shape[2],
        image=image,
        weight=in_whole_chunks(weight, lanes),
        gathers=gathers,
    )
    return TiledGemm(convolution, launch)
