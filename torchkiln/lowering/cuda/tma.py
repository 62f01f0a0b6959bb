"""Hopper's Tensor Memory Accelerator, and the mbarriers that its copies complete on.

A kernel builds its own tensor maps, since IREE's host code cannot call the driver to encode one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torchkiln.common.dtypes import I32
from torchkiln.common.gpus import WARP
from torchkiln.dialect.scalar import number
from torchkiln.ir.index import Index, to_integer
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.instructions import Shared, assembly
from torchkiln.lowering.cuda.panels import SwizzledPanel
from torchkiln.lowering.gpu.operands import ROW_BYTES
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.kernels.control import if_below
from torchkiln.lowering.kernels.memory import Buffer

MAP_BYTES, MBARRIER_BYTES = 128, 8
# Three axes of bytes, swizzled as a panel is, with zeros for what lies outside.
_FIXED_FIELDS = {
    "rank": 2,
    "elemtype": 0,
    "interleave_layout": 0,
    "swizzle_mode": 3,
    "fill_mode": 0,
}


def _words(*indices: Index) -> list[ir.Value]:
    return [to_integer(index, "i32") for index in indices]


@dataclass(frozen=True)
class Mbarrier:
    place: Shared

    def initialize(self, arrivals: int) -> None:
        assembly(
            f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", inputs=_words(self.place.address)
        )

    def arrive_expecting(self, bytes: int) -> None:
        text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};"
        assembly(text, inputs=_words(self.place.address))

    def arrive_unless(self, skip: Index) -> None:
        """Arrives if `skip` is zero. A branch would part the warp between two `wgmma`."""
        text = "{ .reg .pred p; setp.eq.b32 p, $1, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }"
        assembly(text, inputs=_words(self.place.address, skip))

    def wait(self, parity: Index) -> None:
        """Waits until the phase of this parity is complete. At first, that of parity 1 is."""
        text = "{ .reg .pred p; WAIT${:uid}: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
        assembly(text + " @!p bra WAIT${:uid}; }", inputs=_words(self.place.address, parity))


@dataclass(frozen=True)
class TensorMap:
    """Describes `[batch, row, K]` to TMA, which then loads panels of so many rows."""

    address: Index  # In global memory.
    has_batches: bool  # Otherwise every batch is the same matrix.

    @staticmethod
    def build(
        source: Buffer, sizes: Sequence[Index], rows: int, draft: Shared, address: Index
    ) -> TensorMap:
        """Builds the map with all the threads of a warp, by way of `draft`."""
        at, bytes, lane = source.at, source.memory.dtype.bytes, thread_number() % WARP
        has_batches = any(run.stride != 0 for run in at.layout.axes[0])
        extents = [sizes[2] * bytes, sizes[1], sizes[0] if has_batches else 1]
        strides = [at.along(1, 1) * bytes, at.along(0, 1) * bytes if has_batches else ROW_BYTES]
        start = instructions.global_address(source.memory) + at.offset([]) * bytes

        def replace(field: str, value: str, *inputs: ir.Value) -> None:
            width = 64 if field in ("global_address", "global_stride") else 32
            text = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{width} [$0], {value};"
            assembly(text, inputs=[*_words(draft.address), *inputs])

        (draft + lane * I32.bytes).store(number(0, I32), 1)
        instructions.warp_barrier()
        for _ in if_below(lane, 1):
            replace("global_address", "$1", to_integer(start))
            for field, value in _FIXED_FIELDS.items():
                replace(field, str(value))
            for axis, (extent, box) in enumerate(zip(extents, (ROW_BYTES, rows, 1))):
                replace("global_dim", f"{axis}, $1", *_words(extent))
                replace("box_dim", f"{axis}, $1", *_words(box))
                replace("element_stride", f"{axis}, $1", *_words(1))
            for axis, stride in enumerate(strides):
                replace("global_stride", f"{axis}, $1", to_integer(stride))
        instructions.warp_barrier()
        assembly(
            "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
            f" [$0], [$1], {MAP_BYTES};\n"
            f"fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};",
            inputs=[to_integer(address), *_words(draft.address)],
        )
        return TensorMap(address, has_batches)

    def load(
        self, panel: SwizzledPanel, batch: Index, row: Index, step: Index, done: Mbarrier
    ) -> None:
        """Starts filling a panel. `done` counts its bytes, even those outside the tensor."""
        corner = _words(step * ROW_BYTES, row, batch if self.has_batches else 0)
        assembly(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [$0], [$1, {$2, $3, $4}], [$5];",
            inputs=[
                *_words(panel.start.address),
                to_integer(self.address),
                *corner,
                *_words(done.place.address),
            ],
        )
