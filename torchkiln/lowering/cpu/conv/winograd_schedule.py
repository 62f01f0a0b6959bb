"""Listing the schedules of a Winograd convolution, and estimating their cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchkiln.common.cpus import MOST_SCRATCH, Machine
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Conv
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.lowering.cpu.conv.costs import winograd_cycles
from torchkiln.lowering.cpu.conv.direct import static_weight_shape
from torchkiln.lowering.cpu.conv.winograd_forms import SPANS, Form
from torchkiln.lowering.cpu.conv.winograd_tiles import WinogradTiling
from torchkiln.lowering.cpu.elementwise.prologues import prologue_pays
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile, TileShape, pitch_for
from torchkiln.lowering.kernels.family import estimated

_LEAST_TASKS = 12  # With fewer, workers divide the weights and not the tiles.
_WIDE, _LEAST_WIDE_PANELS = 64, 8  # With fewer, panels are halved so that workers can divide them.
_ROWS_OF_TILES = 3  # That pass over a weight, so that the last-level cache keeps up.
_MOST_SHARING_ROWS = 9


@dataclass(frozen=True)
class WinogradSchedule:
    span: int  # Input pixels along each side of a Winograd tile.
    tile: TileShape  # Each of its rows is one Winograd tile.
    # Whether one kernel does both transforms and the products. Otherwise the input transform is a
    # kernel of its own, and workers divide the weights.
    fused: bool
    block: int  # Winograd tiles that share a pass over the weights.
    prefetching_tiles: int
    fuses_prologue: bool


class WinogradProblem:
    """The sizes of a convolution under one span and one register tile."""

    def __init__(self, op: Conv, span: int, tile: RegisterTile) -> None:
        *window, self.k_size, self.outputs = static_weight_shape(op)
        self.op, self.span, self.tile, self.inputs = op, span, tile, self.k_size * op.groups
        self.tiling = WinogradTiling(op, *(Form.fitting(span, taps) for taps in (1, *window)[-2:]))
        self.count = product(self.tiling.grid)
        self.panels = ceil_div(self.outputs, tile.columns)
        self.panel_size = self.k_size * tile.columns  # At one point.
        self.fused_pitch = pitch_for(max(self.inputs, self.panels * tile.columns))
        self.sums_size = pitch_for(self.tiling.points * tile.columns)  # Of one tile and one panel.

    def cycles(self, machine: Machine) -> float:
        count, points = estimated(self.count), self.tiling.points
        return winograd_cycles(machine, count, points, self.inputs, self.k_size, self.outputs)


def winograd_schedules(op: Conv, machine: Machine) -> Iterator[WinogradSchedule]:
    *window, _, outputs = static_weight_shape(op)
    tiles = RegisterTile.ranked(machine, outputs // op.groups)
    # A panel must lie within one group.
    fitting = [x for x in tiles if op.groups == 1 or outputs // op.groups % x.columns == 0]
    if tiles[0] not in fitting:
        return
    problems = [WinogradProblem(op, span, tiles[0]) for span in SPANS if max(window) < span]
    for problem in sorted(problems, key=lambda problem: problem.cycles(machine)):
        best = _best_guess(problem, machine)
        yield from (best, replace(best, fuses_prologue=False))
        for other in (WinogradProblem(op, problem.span, tile) for tile in fitting):
            yield _unfused(other, machine)
            if rows := _fused_rows(other, machine):
                yield _fused(other, rows)


def _best_guess(problem: WinogradProblem, machine: Machine) -> WinogradSchedule:
    tile, rows = problem.tile, _fused_rows(problem, machine)
    weight_bytes = F32.bytes * problem.tiling.points * problem.panels * problem.panel_size
    has_tasks = estimated(problem.count) >= _LEAST_TASKS * tile.rows
    is_small = weight_bytes <= machine.l2_bytes // 2
    if (has_tasks or is_small) and rows >= 2 and weight_bytes <= machine.shared_cache_bytes:
        return _fused(problem, rows)
    if problem.panels < _LEAST_WIDE_PANELS and tile.columns == _WIDE:
        problem = WinogradProblem(
            problem.op, problem.span, RegisterTile.ranked(machine, _WIDE // 2)[0]
        )
    return _unfused(problem, machine)


def _fused_rows(problem: WinogradProblem, machine: Machine) -> int:
    """Returns how many register tiles a worker should take at once, within its scratch."""
    room = min(2 * machine.l2_bytes, MOST_SCRATCH * 7 // 8)
    each = F32.bytes * (problem.tiling.points + 1) * problem.fused_pitch * problem.tile.rows
    return min(room // each, _ROWS_OF_TILES)


def _fused(problem: WinogradProblem, rows: int) -> WinogradSchedule:
    # All register tiles have one height, so the last may repeat a row.
    tallest = problem.tile.rows
    count = problem.count if isinstance(problem.count, int) else tallest
    height = min((tallest, tallest - 1), key=lambda x: ceil_div(count, x) * (x + 0.25))
    shape = TileShape(height, problem.tile.width)
    return WinogradSchedule(problem.span, shape, True, rows * height, 2, _prologue_pays(problem))


def _unfused(problem: WinogradProblem, machine: Machine) -> WinogradSchedule:
    tile, count, room = problem.tile, estimated(problem.count), machine.l2_bytes * 3 // 4
    most = min(room // (F32.bytes * problem.sums_size), _MOST_SHARING_ROWS * tile.rows)
    block = ceil_div(count, ceil_div(count, most)) if isinstance(problem.count, int) else most
    tiles = tile.count(min(block, count))
    return WinogradSchedule(problem.span, tile.shape, False, block, tiles, _prologue_pays(problem))


def _prologue_pays(problem: WinogradProblem) -> bool:
    tiling = problem.tiling
    repeats = tiling.points / (tiling.down.side * tiling.across.side)
    return prologue_pays(problem.op, problem.op.input, repeats)
