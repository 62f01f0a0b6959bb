"""What a GPU offers its kernels, and the tile shapes that they choose among."""

from dataclasses import dataclass
from typing import NamedTuple

WARP = 32
MOST_BUFFERS = 16  # That IREE's CUDA driver binds to one kernel.
# By the size of a Vulkan subgroup, the side of the f16 fragments that such devices multiply.
COOPERATIVE_SIDES = {8: 8, 32: 16, 64: 16}


class Tiling(NamedTuple):
    """A thread block's tile of a GEMM, its grid of warps, and the number of pipeline stages."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    buffers: int

    @property
    def threads(self) -> int:
        return WARP * self.warps_down * self.warps_across

    @property
    def accumulators_per_thread(self) -> int:
        return self.rows * self.columns // self.threads


SMALLEST_TILING = Tiling(32, 32, 2, 2, 4)


class AttentionTiling(NamedTuple):
    warps: int
    queries_per_warp: int
    keys: int  # In one step.

    @property
    def queries(self) -> int:
        return self.warps * self.queries_per_warp


@dataclass(frozen=True)
class Gpu:
    """What Metal, Vulkan and older NVIDIA cards all have. Kernels stay within 32 KiB shared."""

    subgroup: int = WARP  # How many threads can shuffle values, or 1 if that is unknown.
    has_simdgroup_matrices: bool = False  # Metal's.
    cooperative_side: int | None = None  # Of the f16 fragments that Vulkan's subgroups multiply.
    multiprocessors: int = 20
    most_private_bytes: int = 22 << 10  # Of shared memory, for maps that a kernel recomputes.
    most_lanes: int = 4  # Of a thread's vector.
    most_threads: int = 256  # In a workgroup.
    most_workgroups: int | None = 65535  # Along one axis of the grid.
    tilings: tuple[Tiling, ...] = (
        Tiling(64, 64, 2, 2, 2),
        Tiling(128, 32, 4, 1, 2),
        Tiling(32, 64, 1, 4, 2),
        Tiling(32, 32, 2, 2, 2),
    )
    splits: tuple[int, ...] = (1, 2, 3, 4, 6, 8, 12, 16)  # Of a product's K, among blocks.
    # How many vectors a thread of a memory-bound kernel loads before it uses the first.
    vectors_in_flight: int = 4
    # Rough figures for one multiprocessor of an A100. They have not been fitted to timings.
    busy_threads: int = 512  # Enough to hide the latency of memory.
    cache_bytes_per_cycle: int = 32
    shared_bytes_per_cycle: int = 128
    load_latency_cycles: int = 600
    launch_cycles: int = 3000


@dataclass(frozen=True)
class TensorCoreGpu(Gpu):
    """An NVIDIA card from sm_80 on: one that has `cp.async`, `ldmatrix` and `mma.m16n8k16`."""

    multiprocessors: int = 108
    most_lanes: int = 16
    most_threads: int = 512
    most_workgroups: int | None = None
    has_warpgroups: bool = False  # Hopper's `wgmma`.
    most_private_bytes: int = 44 << 10
    uses_tf32: bool = False  # For products of f32.
    persistent_tilings: tuple[Tiling, ...] = ()  # For blocks that load by TMA.
    shared_bytes: int = 99 << 10  # For one block. Every such card has this much.
    tilings: tuple[Tiling, ...] = (
        Tiling(128, 128, 2, 2, 3),
        Tiling(128, 128, 2, 4, 3),
        Tiling(128, 64, 2, 2, 4),
        Tiling(128, 32, 4, 1, 4),
        Tiling(64, 64, 2, 2, 4),
        Tiling(32, 64, 1, 4, 4),
        SMALLEST_TILING,
    )
    attention_tilings: tuple[AttentionTiling, ...] = (
        AttentionTiling(4, 32, 64),
        AttentionTiling(4, 16, 64),
        AttentionTiling(4, 16, 32),
        AttentionTiling(2, 16, 32),
        AttentionTiling(1, 16, 32),
    )


HOPPER = TensorCoreGpu(
    multiprocessors=132,
    has_warpgroups=True,
    shared_bytes=226 << 10,
    persistent_tilings=(
        Tiling(128, 256, 8, 1, 4),
        Tiling(128, 128, 8, 1, 6),
        Tiling(128, 64, 8, 1, 8),
        Tiling(64, 128, 4, 1, 8),
    ),
    tilings=(
        Tiling(128, 256, 8, 1, 4),
        Tiling(128, 128, 8, 1, 3),
        Tiling(128, 128, 2, 4, 3),
        Tiling(128, 64, 8, 1, 4),
        Tiling(64, 128, 4, 1, 4),
        Tiling(64, 64, 4, 1, 4),
        Tiling(64, 64, 2, 2, 4),
        Tiling(32, 64, 1, 4, 4),
        SMALLEST_TILING,
    ),
    attention_tilings=(
        AttentionTiling(8, 16, 128),
        AttentionTiling(4, 16, 64),
        AttentionTiling(4, 16, 32),
        AttentionTiling(2, 16, 32),
        AttentionTiling(1, 16, 32),
    ),
)
