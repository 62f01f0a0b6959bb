"""Attention with an online softmax: the score matrix never leaves a block of scratch.

Vectors lie along the queries, so the softmax needs no reduction across lanes. A worker copies a
block of keys and values into scratch, and several tiles of queries pass over it.
"""

import itertools
import math
from collections.abc import Sequence

from torchkiln.analysis.layout import Layout
from torchkiln.analysis.scores import without_scale
from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import BOOL, F32, I32
from torchkiln.dialect import Attention, Map, producer
from torchkiln.dialect.movement import View
from torchkiln.dialect.scalar import ACCUMULATOR, READ, Scalar, accumulator, number, select
from torchkiln.ir.index import Index, maximum, minimum, to_index
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, product, static
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.attention.masks import may_hide_keys, with_flipped_masks
from torchkiln.lowering.cpu.gemm.micro.floats import in_f32
from torchkiln.lowering.cpu.gemm.register_tile import Panel, Parked, Tile, accumulate, pitch_for
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.partition import parts_of
from torchkiln.lowering.kernels.control import changed_if, fold, if_below, loop
from torchkiln.lowering.kernels.formulas import TOGETHER, Epilogue, Formulas, Point
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import integer
from torchkiln.passes.fuse.attention import MOST_FEATURES

_MOST_BLOCK_KEYS = 132
_MOST_TILES = 24  # Of queries, that pass over one copy of a block.
FLOOR = -3.4028234e38  # A running maximum above -∞ keeps fully masked rows free of NaN.
# A score below the first has a weight of exactly zero, in a row that has one above the second.
_HIDDEN, _ORDINARY = -1e30, -1e20
_ROWS_AHEAD = 8
_GAP = accumulator(F32)  # Stands for a score less its peak.
_DECAY = _GAP.apply("decay")


def is_rows(layout: Layout) -> bool:
    return layout.stride(-1) == 1 and layout.stride(-2) is not None


def unwidened(tensor: Tensor) -> Tensor:
    """The same view of 16-bit floats, if a map only widens them."""
    if view := producer(tensor, View):
        narrow = unwidened(view.input)
        types = (view.type.with_dtype(narrow.dtype),)
        return tensor if narrow == view.input else view.but(input=narrow, types=types).emit()
    source = producer(tensor, Map)
    if source and len(source.body) == 1 and source.body[0].op == "arith.extf":
        (value,) = source.body[0].operands
        if value.op == READ and value.detail.shape == tensor.shape:
            return value.detail
    return tensor


def head_sizes(op: Attention) -> tuple[int, ...]:
    """Of a key, and of a value."""
    sizes = static([op.query.shape[-1], op.type.shape[-1]])
    if sizes is None or max(sizes) > MOST_FEATURES:
        raise NoMatch(f"its head size is dynamic or above {MOST_FEATURES}")
    return sizes


def plan(op: Attention, launch: CpuLaunch) -> Plan:
    flops = 2 * product(op.scores_shape) * sum(head_sizes(op))
    schedule = _Schedule(op, launch)
    return Plan("attention", launch, [schedule.heads], lambda x: _Worker(schedule, x).run(), flops)


class _Schedule:
    def __init__(self, op: Attention, launch: CpuLaunch) -> None:
        self.op, rank, machine = op, op.type.rank, launch.machine
        self.features, self.outputs = (launch.estimate(x.shape[-1]) for x in (op.query, op.type))
        groups = [range(rank - 2), [rank - 2], [rank - 1]]
        self.heads, self.queries, self.keys = product(op.type.shape[:-2]), *op.scores_shape[-2:]
        self.query, self.key, self.value = (
            launch.input(x, is_rows).grouped(groups)
            for x in (in_f32(op.query), unwidened(in_f32(op.key)), unwidened(in_f32(op.value)))
        )
        self.scores, self.scale = without_scale(with_flipped_masks(op.masked_scores))
        self.skips = may_hide_keys(op.scores)
        self.formulas = Formulas(launch, [self.scores], op.scores_shape)
        self.formulas.groups = groups
        self.epilogue = Epilogue(launch, op, groups)
        queries, keys = launch.estimate(self.queries), launch.estimate(self.keys)
        tile = Tile.choose(machine, queries if isinstance(self.queries, int) else max(queries, 64))
        self.tile, self.block_keys = tile, _MOST_BLOCK_KEYS // tile.rows * tile.rows
        if isinstance(self.keys, int):
            self.block_keys = tile.count(-(-keys // -(-keys // _MOST_BLOCK_KEYS))) * tile.rows
        each = F32.bytes * tile.columns * (self.features + self.outputs)
        self.most_tiles = max(min(_MOST_TILES, machine.l2_bytes // 2 // each), 1)
        tiles = ceil_div(self.queries, tile.columns)
        launch.divide_places(*((1, tiles) if isinstance(tiles, int) else (tiles, 1)))


class _Worker:
    def __init__(self, schedule: _Schedule, kernel: Kernel) -> None:
        self.schedule, self.kernel, self.vectors = schedule, kernel, kernel.vectors
        self.tile, (self.head,) = schedule.tile, kernel.place
        self.query_count, lanes = kernel.size(schedule.queries), self.tile.lanes
        # A tile's own rows of scratch: its queries, its sums, and their peaks and totals.
        self.sums_row = schedule.features + -schedule.features % lanes
        self.peaks_row = self.sums_row + schedule.outputs + -schedule.outputs % lanes
        self.tile_size = (self.peaks_row + 2) * self.tile.columns
        self.tiles = kernel.scratch(F32, schedule.most_tiles * self.tile_size)
        rows = max(schedule.block_keys + TOGETHER, lanes)
        self.weights = Parked(self.tile, kernel.scratch(F32, rows * self.tile.columns))
        self.key_pitch, self.value_pitch = map(pitch_for, (schedule.features, schedule.outputs))
        self.keys = kernel.scratch(F32, schedule.block_keys * self.key_pitch)
        self.values = kernel.scratch(F32, schedule.block_keys * self.value_pitch)

    def run(self) -> None:
        schedule = self.schedule
        for tiles in parts_of(self.kernel.run, schedule.most_tiles):
            spoiled = self._start_all(*tiles)
            key_count = self.kernel.size(schedule.keys)
            if schedule.op.causal:
                key_count = minimum(key_count, tiles[1] * self.tile.columns)
            for first_key in loop(0, key_count, schedule.block_keys):
                count = minimum(key_count - first_key, schedule.block_keys)
                is_finite = self._copy_block(first_key, count, spoiled)
                for tile in loop(*tiles):
                    self._attend(*self._own(tile, tiles[0]), first_key, count, is_finite)
            for tile in loop(*tiles):
                self._finish(*self._own(tile, tiles[0]))

    def _own(self, tile: Index, first_tile: Index) -> tuple[Parked, Index]:
        """Its scratch, and its first query."""
        own = Parked(self.tile, self.tiles, (tile - first_tile) * self.tile_size)
        return own, tile * self.tile.columns

    def _start_all(self, first_tile: Index, end: Index) -> Scalar:
        def start(tile: Index, carried: list[Scalar]) -> list[Scalar]:
            return [self._start(*self._own(tile, first_tile), *carried)]

        return fold(self.vectors, (first_tile, end, 1), [number(0, F32)], start)[0]

    def _start(self, own: Parked, first: Index, spoiled: Scalar) -> Scalar:
        """Transposes its queries. `spoiled` turns to NaN if one is not finite."""
        schedule, vectors, lanes = self.schedule, self.vectors, self.tile.lanes
        distinct = min(lanes, schedule.queries if isinstance(schedule.queries, int) else lanes)

        def pack(v: Index, carried: list[Scalar]) -> list[Scalar]:
            rows = [minimum(first + v * lanes + i, self.query_count - 1) for i in range(distinct)]

            def square(at: Index, carried: list[Scalar]) -> list[Scalar]:
                query, mask = self.kernel[schedule.query], vectors.tail_mask(at, schedule.features)
                loaded = [query.load([self.head, row, at], mask) * schedule.scale for row in rows]
                loaded = vectors.evaluate(loaded)
                for i, column in enumerate(
                    vectors.transpose(loaded + loaded[-1:] * (lanes - distinct))
                ):
                    own.memory.store(own.place(at + i, v), column)
                return self._spoiled_by(loaded, *carried)

            for row in loop(self.sums_row, self.peaks_row + 2):
                own.memory.store(own.place(row, v), number(0, F32))
            own.memory.store(own.place(self.peaks_row, v), number(FLOOR, F32))
            return fold(vectors, (0, schedule.features, lanes), carried, square)

        return fold(vectors, (0, self.tile.width, 1), [spoiled], pack)[0]

    def _spoiled_by(self, values: Sequence[Scalar], spoiled: Scalar) -> list[Scalar]:
        return [sum(values[1:], values[0]) * 0 + spoiled if self.schedule.skips else spoiled]

    def _copy_block(self, first_key: Index, count: Index, spoiled: Scalar) -> Scalar:
        """Returns whether all is finite. Only then does a hidden key count for nothing."""
        schedule = self.schedule
        copies = (
            (schedule.key, schedule.features, self.keys, self.key_pitch),
            (schedule.value, schedule.outputs, self.values, self.value_pitch),
        )

        def copy(row: Index, carried: list[Scalar]) -> list[Scalar]:
            at = first_key + minimum(row, count - 1)
            for operand, length, target, pitch in copies:
                source, loaded = self.kernel[operand], []
                for column in range(0, length, CACHE_LINE // operand.dtype.bytes):
                    source.prefetch([self.head, at + _ROWS_AHEAD, column])
                for column in range(0, length, self.tile.lanes):
                    found = source.load([self.head, at, column], self.vectors.mask(length - column))
                    loaded.append(self.vectors.now(found.to(F32)))
                    target.store(row * pitch + column, loaded[-1])
                carried = self._spoiled_by(loaded, *carried)
            return carried

        rows = (count + (self.tile.rows - 1)) // self.tile.rows * self.tile.rows
        (spoiled,) = fold(self.vectors, (0, rows, 1), [spoiled], copy)
        return self.vectors.now(self.vectors.across("sum", spoiled).equals(0))

    def _points(self, first: Index, key: Index, totals: Sequence[Scalar]) -> list[Point]:
        """A tile's queries, for one key. A vector that lies past the end stands in for the last."""
        lanes, count = self.tile.lanes, self.query_count
        places = [first + v * lanes for v in range(self.tile.width)]
        if not isinstance(count, int) or count % self.tile.columns:
            places[1:] = [minimum(at, (count - 1) // lanes * lanes) for at in places[1:]]
        return [
            Point([self.head, at, key], self.vectors.tail_mask(at, count), [total])
            for at, total in zip(places, totals)
        ]

    def _scored(self, points: Sequence[Point]) -> list[Scalar]:
        schedule = self.schedule
        found = schedule.formulas.evaluate_each(self.kernel, [schedule.scores], points, axis=1)
        return [value for (value,) in found]

    def _needed(
        self,
        peaks: Sequence[Scalar],
        first: Index,
        first_key: Index,
        count: Index,
        is_finite: Scalar,
    ) -> Index:
        """How many of the block's keys, up to the last that any of the tile's queries sees."""
        vectors, zeros = self.vectors, [number(0, F32)] * self.tile.width
        limits = vectors.evaluate(
            [select(x > _ORDINARY, x.like(_HIDDEN), -math.inf) for x in peaks]
        )

        def end_if_seen(k: Index) -> Scalar:
            points, seen = self._points(first, first_key + k, zeros), number(0, BOOL)
            for point, score, limit in zip(points, self._scored(points), limits):
                is_seen = ~(score <= limit)
                seen |= is_seen if point.mask is None else is_seen & point.mask
            return select(seen, integer(k + 1, I32), 0)

        def scan() -> list[Scalar]:
            return fold(
                vectors, (0, count, 1), [number(0, I32)], lambda k, x: [x[0].max(end_if_seen(k))]
            )

        ends_hidden = vectors.across("max", end_if_seen(count - 1)).equals(0)
        (end,) = changed_if(vectors, is_finite & ends_hidden, [integer(count, I32)], scan)
        return to_index(vectors.number(vectors.across("max", end)))

    def _attend(
        self, own: Parked, first: Index, first_key: Index, count: Index, is_finite: Scalar
    ) -> None:
        schedule, tile, weights = self.schedule, self.tile, self.weights
        if schedule.op.causal:
            count = maximum(minimum(count, first + tile.columns - first_key), 0)
        if schedule.skips:
            seen = self._needed(
                own.row(self.peaks_row), first, first_key, maximum(count, 1), is_finite
            )
            count = minimum(seen, count)
        for _ in if_below(0, count, is_certain=not (schedule.op.causal or schedule.skips)):
            for start in loop(0, count, tile.rows):
                rows = [start + i for i in range(tile.rows)]
                starts, queries = [x * self.key_pitch for x in rows], Panel(own.memory, own.offset)
                weights.save(
                    rows, accumulate(tile, self.keys, starts, [(schedule.features, 1)], queries)
                )
            fades = self._soften(own, first, first_key, count)
            steps, panel = [(count, self.value_pitch)], Panel(weights.memory, 0)
            for _, rows in tile.cover(schedule.outputs):
                slots = [self.sums_row + row for row in rows]
                news = accumulate(tile, self.values, rows, steps, panel)
                for i, slot in enumerate(slots):
                    terms = zip(own.row(slot), fades, news[i * tile.width :])
                    own.save([slot], [self.vectors.fma(*term) for term in terms])

    def _soften(self, own: Parked, first: Index, first_key: Index, count: Index) -> list[Scalar]:
        """From products to weights. Returns what the earlier blocks' sums fade by."""
        vectors, weights, width = self.vectors, self.weights, self.tile.width
        together = -(-TOGETHER // width)

        def score(k: Index, peaks: list[Scalar]) -> list[Scalar]:
            scores = self._scored(self._points(first, first_key + k, weights.row(k)))
            if self.schedule.scores.op != ACCUMULATOR:
                weights.save([k], scores)
            # A NaN is left out of the maximum, and still spoils the row's sum.
            return [select(x > peak, x, peak) for x, peak in zip(scores, peaks)]

        def decayed(values: Sequence[Scalar]) -> list[Scalar]:
            cases = [
                ({_GAP: vectors.now(x - peak)}, None)
                for x, peak in zip(values, itertools.cycle(peaks))
            ]
            return [x for (x,) in vectors.evaluate_each([_DECAY], cases)]

        def weigh(k: Index, totals: list[Scalar]) -> list[Scalar]:
            rows = [k + i for i in range(together)]
            found = decayed([x for row in rows for x in weights.row(row)])
            weights.save(rows, found)
            return [sum(found[v + width :: width], found[v]) + totals[v] for v in range(width)]

        old_peaks = own.row(self.peaks_row)
        peaks = fold(vectors, (0, count, 1), old_peaks, score)
        for extra in range(together - 1):
            weights.save([count + extra], [number(-math.inf, F32)] * width)
        fades = decayed(old_peaks)
        news = fold(vectors, (0, count, together), [number(0, F32)] * width, weigh)
        totals = [vectors.fma(*term) for term in zip(own.row(self.peaks_row + 1), fades, news)]
        own.save([self.peaks_row, self.peaks_row + 1], [*peaks, *totals])
        return fades

    def _finish(self, own: Parked, first: Index) -> None:
        schedule, vectors, lanes = self.schedule, self.vectors, self.tile.lanes
        spare, left = self.weights.memory, self.query_count - first
        for v in loop(0, minimum((left + (lanes - 1)) // lanes, self.tile.width)):
            total = own.memory.load(own.place(self.peaks_row + 1, v))
            scale = 1 / total
            scale = vectors.now(
                scale if schedule.op.nan_if_hidden else select(total.equals(0), 0, scale)
            )
            for at in loop(0, schedule.outputs, lanes):
                places = (own.place(self.sums_row + at + i, v) for i in range(lanes))
                columns = vectors.evaluate([own.memory.load(place) * scale for place in places])
                for lane, row in enumerate(vectors.transpose(columns)):
                    spare.store(lane * lanes, row)
                mask = vectors.tail_mask(at, schedule.outputs)
                for i in loop(0, minimum(left - v * lanes, lanes)):
                    position = [self.head, first + v * lanes + i, at]
                    schedule.epilogue.store(self.kernel, position, [spare.load(i * lanes)], mask)
