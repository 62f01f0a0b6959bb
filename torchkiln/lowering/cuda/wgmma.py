"""Hopper's `wgmma`: four warps multiply 64 rows together, straight from the panels.

It runs in the background, and leaves each warp the accumulators of 16 rows as `mma` would.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from torchkiln.common.dtypes import BF16, F16, I8, I32, U8, DType
from torchkiln.common.gpus import WARP, Tiling
from torchkiln.dialect.scalar import CONSTANT, Scalar
from torchkiln.ir.index import to_integer
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.accumulators import WarpAccumulators
from torchkiln.lowering.cuda.mma import TensorCores
from torchkiln.lowering.cuda.panels import SwizzledPanel
from torchkiln.lowering.gpu.operands import CHUNKS, ROW_BYTES
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST
from torchkiln.lowering.kernels.vectors import wrap

_WARPS, _WARP_ROWS = 4, 16
_SWIZZLED_BYTES = 8 * ROW_BYTES  # The pattern of a panel repeats after these.
# A descriptor's fields beside the address: the step between groups of 8 rows, and the swizzle.
_PANEL_LAYOUT = 1 << 16 | _SWIZZLED_BYTES // WIDEST << 32 | 1 << 62
_FORMS = {
    F16: "k16.f32.f16.f16",
    BF16: "k16.f32.bf16.bf16",
    I8: "k32.s32.s8.s8",
    U8: "k32.s32.u8.s8",
}
_LEAST_BUFFERS_TO_LAG = 4


def _descriptor(panel: SwizzledPanel, chunk: int = 0) -> ir.Value:
    return to_integer(panel.start.address // WIDEST + (_PANEL_LAYOUT + chunk))


def _in_order(accs: WarpAccumulators) -> list[tuple[int, int]]:
    """Lists the accumulators in the order of the instruction's registers."""
    tiles = range(0, accs.columns, 8)
    return [(row, tile + i) for tile in tiles for row in (0, 8) for i in (0, 1)]


def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _batch(products: Sequence[str], lag: int | None) -> list[str]:
    waits = [] if lag is None else [_wait(lag)]
    return ["fence.sync.aligned", *products, "commit_group.sync.aligned", *waits]


def _wait(lag: int) -> str:
    return f"wait_group.sync.aligned {lag}"


def _run(
    lines: Sequence[str], accs: WarpAccumulators, inputs: Sequence[ir.Value] = (), adds: bool = True
) -> WarpAccumulators:
    """Inserts the lines as one piece of assembly, so that LLVM moves nothing in between."""
    places, dtype = _in_order(accs), accs.values[0].dtype
    starts = SCALARS.values([accs.at[place] for place in places]) if adds else []
    text = "\n".join(f"wgmma.{line};" for line in lines)
    found = dict(
        zip(places, instructions.assembly(text, [dtype.mlir] * len(places), starts, inputs))
    )
    return accs.holding([wrap(found[place], dtype) for place in accs.at])


class WarpGroups(TensorCores):
    alignment = _SWIZZLED_BYTES

    def __init__(self, left: DType, right: DType) -> None:
        super().__init__(left, right)
        self.products_per_cycle *= 2

    def for_warps(self, count: int, rows_each: int) -> TensorCores:
        in_groups = count % _WARPS == 0 and rows_each == _WARP_ROWS
        return self if in_groups else TensorCores(self.left, self.right)

    def rows_read(self, tiling: Tiling) -> int:
        return tiling.rows + tiling.columns * tiling.warps_down // _WARPS

    def lag(self, tiling: Tiling) -> int:
        return int(tiling.buffers >= _LEAST_BUFFERS_TO_LAG)

    def publish(self, groups_left: int = 0) -> None:
        instructions.wait_for_copies(groups_left)
        instructions.assembly("fence.proxy.async.shared::cta;")
        instructions.barrier()

    def start(
        self,
        accs: WarpAccumulators,
        left: SwizzledPanel,
        right: SwizzledPanel,
        lag: int | None,
        chunks: int = CHUNKS,
    ) -> WarpAccumulators:
        """Starts the product. With no `lag` it waits for nothing, not even for earlier ones."""
        left = left.below(thread_number() // WARP % _WARPS * -_WARP_ROWS)
        count, adds = len(accs.at), any(x.op != CONSTANT or x.detail for x in accs.values)
        options = ", 1, 1, 0, 0" if self.left.is_float else ""  # No negating or transposing.
        inputs, products = list[ir.Value](), []
        for chunk in range(0, chunks, 2):
            own = count + len(inputs)
            operands = f"{_listed(0, count)}, ${own}, ${own + 1}, {int(adds or chunk > 0)}"
            products.append(f"{self._product(accs.columns)} {operands}{options}")
            inputs += [_descriptor(left, chunk), _descriptor(right, chunk)]
        return _run(_batch(products, lag), accs, inputs, adds)

    def settled(self, accs: WarpAccumulators, lag: int = 0) -> WarpAccumulators:
        """Waits for the product into `accs`, after which `lag` others were started."""
        return _run([_wait(lag)], accs)

    def multiply(
        self,
        accs: WarpAccumulators,
        left: SwizzledPanel,
        right: SwizzledPanel,
        chunks: int = CHUNKS,
    ) -> WarpAccumulators:
        return self.start(accs, left, right, 0, chunks)

    def weigh(
        self, accs: WarpAccumulators, weights: WarpAccumulators, values: Sequence[SwizzledPanel]
    ) -> WarpAccumulators:
        return self.start_weighing(accs, self.packed(weights), values, 0)

    def packed(self, weights: WarpAccumulators) -> list[Scalar]:
        """Rounds the weights into words, four for each 16 keys."""
        keys = range(0, weights.columns, 16)
        return [wrap(word, I32) for key in keys for word in self._as_left(weights, 0, key)]

    def start_weighing(
        self,
        accs: WarpAccumulators,
        words: Sequence[Scalar],
        values: Sequence[SwizzledPanel],
        lag: int | None,
    ) -> WarpAccumulators:
        each, inputs, products = ROW_BYTES // self.right.bytes, list[ir.Value](), []
        for key in range(0, 4 * len(words), 16):
            left = _listed(len(accs.at) + len(inputs), 4)
            inputs += SCALARS.values(words[key // 4 :][:4])
            for first, panel in zip(range(0, accs.columns, each), values):
                columns, right = min(each, accs.columns - first), len(accs.at) + len(inputs)
                # The last option transposes the values.
                operands = f"{_listed(first // 2, columns // 2)}, {left}, ${right}, 1, 1, 1, 1"
                products.append(f"{self._product(columns)} {operands}")
                inputs.append(_descriptor(panel.below(key)))
        return _run(_batch(products, lag), accs, inputs)

    def _product(self, columns: int) -> str:
        return f"mma_async.sync.aligned.m64n{columns}{_FORMS[self.left]}"
