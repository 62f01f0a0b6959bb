"""Flash attention: with an online softmax, the score matrix never leaves a block of scratch.

Vectors lie along the queries, so the softmax needs no reduction across lanes. A worker copies a
block of keys and values into scratch, and several tiles of queries pass over it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torchkiln.analysis.layout import Layout
from torchkiln.analysis.scores import may_hide_keys, without_scale
from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import BOOL, F32, I32
from torchkiln.dialect import Attention, Map, producer
from torchkiln.dialect.movement import View
from torchkiln.dialect.scalar import ACCUMULATOR, READ, Scalar, accumulator, number, select
from torchkiln.ir.index import Index, maximum, minimum, to_index
from torchkiln.ir.program import keeps_floats
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, product, round_up, static
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.attention.masks import with_flipped_masks
from torchkiln.lowering.cpu.attention.operands import Bf16Pairs, Floats
from torchkiln.lowering.cpu.gemm.micro.floats import in_f32
from torchkiln.lowering.cpu.gemm.register_tile import (
    AccumulatorBuffer,
    Panel,
    RegisterTile,
    TileShape,
    accumulate,
    pitch_for,
)
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.partition import parts_of
from torchkiln.lowering.kernels.control import changed_if, fold, if_below, loop
from torchkiln.lowering.kernels.family import Family, at_least_if_dynamic
from torchkiln.lowering.kernels.formulas import TOGETHER, Epilogue, Formulas, Point
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.softmax import LOWEST_PEAK, raised_peak
from torchkiln.lowering.kernels.vectors import integer
from torchkiln.passes.fuse.attention import MOST_FEATURES

_MOST_BLOCK_KEYS = (132, 64)
_LEAST_QUERIES = 64  # To schedule for, if their number is dynamic.
_MOST_TILES = 24  # Of queries, that pass over one copy of a block.
# A score below the first has a weight of exactly zero, in a row that has one above the second.
_HIDDEN, _ORDINARY = -1e30, -1e20
_ROWS_AHEAD = 8
_GAP = accumulator(F32)  # Stands for a score less its peak.
_DECAY = _GAP.apply("decay")


@dataclass(frozen=True)
class FlashSchedule:
    tile: TileShape  # Its rows are keys, and its vectors hold queries.
    block_keys: int  # That are copied to scratch at once. It is a multiple of the tile's rows.
    block_tiles: int  # The tiles of queries that pass over one such copy.
    skips_hidden_keys: bool


def is_rows(layout: Layout) -> bool:
    return layout.stride(-1) == 1 and layout.stride(-2) is not None


def unwidened(tensor: Tensor) -> Tensor:
    """Returns the same view of the 16-bit floats behind a tensor, if a map only widens them."""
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
    """Returns the number of features in a key, and in a value."""
    sizes = static([op.query.shape[-1], op.type.shape[-1]])
    if sizes is None or max(sizes) > MOST_FEATURES:
        raise NoMatch(f"its head size is dynamic or above {MOST_FEATURES}")
    return sizes


class FlashAttention(Family[FlashSchedule]):
    NAME = "attention"

    def __init__(self, op: Attention, launch: CpuLaunch, *, in_bf16: bool = False) -> None:
        self.op, self.launch = op, launch
        self.form = Bf16Pairs() if in_bf16 and not keeps_floats(op.origin) else Floats()
        self.features, self.outputs = head_sizes(op)
        self.heads, self.queries, self.keys = product(op.type.shape[:-2]), *op.scores_shape[-2:]
        rank = op.type.rank
        groups = [range(rank - 2), [rank - 2], [rank - 1]]
        self.query, self.key, self.value = (
            launch.input(x, is_rows).grouped(groups)
            for x in (in_f32(op.query), unwidened(in_f32(op.key)), unwidened(in_f32(op.value)))
        )
        self.scores, self.scale = without_scale(with_flipped_masks(op.masked_scores))
        self.formulas = Formulas(launch, [self.scores], op.scores_shape)
        self.formulas.groups = groups
        self.epilogue = Epilogue(launch, op, groups)

    def schedules(self) -> Iterator[FlashSchedule]:
        machine, queries = self.launch.machine, at_least_if_dynamic(self.queries, _LEAST_QUERIES)
        for tile, most in itertools.product(
            RegisterTile.ranked(machine, queries), _MOST_BLOCK_KEYS
        ):
            keys = most // tile.rows * tile.rows
            if isinstance(self.keys, int):
                keys = round_up(ceil_div(self.keys, ceil_div(self.keys, most)), tile.rows)
            each = F32.bytes * tile.columns * (self.features + self.outputs)
            tiles = max(min(_MOST_TILES, machine.l2_bytes // 2 // each), 1)
            best = FlashSchedule(tile.shape, keys, tiles, may_hide_keys(self.op.scores))
            yield from (best, replace(best, block_tiles=1), replace(best, skips_hidden_keys=False))

    def emit(self, schedule: FlashSchedule) -> Plan:
        tile = self.form.tile(schedule.tile, self.launch.machine.lanes)
        tiles = ceil_div(self.queries, tile.columns)
        self.launch.divide_places(*((1, tiles) if isinstance(tiles, int) else (tiles, 1)))
        flops = 2 * product(self.op.scores_shape) * (self.features + self.outputs)

        def body(kernel: Kernel) -> None:
            _FlashEmitter(self, schedule, tile, kernel).run()

        return Plan(f"attention{self.form.suffix}", self.launch, [self.heads], body, flops)


class _FlashEmitter:
    def __init__(
        self, family: FlashAttention, schedule: FlashSchedule, tile: RegisterTile, kernel: Kernel
    ) -> None:
        self.family, self.form = family, family.form
        self.kernel, self.vectors = kernel, kernel.vectors
        self.schedule, self.tile, (self.head,) = schedule, tile, kernel.place
        self.query_count, lanes = kernel.size(family.queries), self.tile.lanes
        # A tile's own rows of scratch: its queries, its sums, and their peaks and totals.
        self.sums_row = family.features + -family.features % lanes
        self.peaks_row = self.sums_row + family.outputs + -family.outputs % lanes
        self.tile_size = (self.peaks_row + 2) * self.tile.columns
        self.tiles = kernel.scratch(F32, self.schedule.block_tiles * self.tile_size)
        rows = max(self.schedule.block_keys + TOGETHER, lanes)
        self.weights = AccumulatorBuffer(self.tile, kernel.scratch(F32, rows * self.tile.columns))
        self.key_pitch, self.value_pitch = map(pitch_for, (family.features, family.outputs))
        self.keys = kernel.scratch(F32, self.schedule.block_keys * self.key_pitch)
        self.values = kernel.scratch(F32, self.schedule.block_keys * self.value_pitch)

    def run(self) -> None:
        family = self.family
        for tiles in parts_of(self.kernel.run, self.schedule.block_tiles):
            spoiled = self._start_all(*tiles)
            key_count = self.kernel.size(family.keys)
            if family.op.causal:
                key_count = minimum(key_count, tiles[1] * self.tile.columns)
            for first_key in loop(0, key_count, self.schedule.block_keys):
                count = minimum(key_count - first_key, self.schedule.block_keys)
                is_finite = self._copy_block(first_key, count, spoiled)
                for tile in loop(*tiles):
                    self._attend(*self._own(tile, tiles[0]), first_key, count, is_finite)
            for tile in loop(*tiles):
                self._finish(*self._own(tile, tiles[0]))

    def _own(self, tile: Index, first_tile: Index) -> tuple[AccumulatorBuffer, Index]:
        """Returns a tile's part of scratch, and its first query."""
        own = AccumulatorBuffer(self.tile, self.tiles, (tile - first_tile) * self.tile_size)
        return own, tile * self.tile.columns

    def _start_all(self, first_tile: Index, end: Index) -> Scalar:
        def start(tile: Index, carried: list[Scalar]) -> list[Scalar]:
            return [self._start(*self._own(tile, first_tile), *carried)]

        return fold(self.vectors, (first_tile, end, 1), [number(0, F32)], start)[0]

    def _start(self, own: AccumulatorBuffer, first: Index, spoiled: Scalar) -> Scalar:
        """Transposes a tile's queries into scratch. `spoiled` turns to NaN if one is not finite."""
        family, vectors, lanes = self.family, self.vectors, self.tile.lanes
        distinct = min(lanes, family.queries if isinstance(family.queries, int) else lanes)
        per_word = self.form.per_word

        def pack(v: Index, carried: list[Scalar]) -> list[Scalar]:
            rows = [minimum(first + v * lanes + i, self.query_count - 1) for i in range(distinct)]

            def square(at: Index, carried: list[Scalar]) -> list[Scalar]:
                loaded = [
                    self._load(family.query, row, at, family.features, family.scale) for row in rows
                ]
                words = vectors.evaluate([self.form.along(vectors, x) for x in loaded])
                for i, column in enumerate(
                    vectors.transpose(words + words[-1:] * (lanes - distinct))
                ):
                    own.memory.store(own.place(at // per_word + i, v), column)
                return self._spoiled_by([x for row in loaded for x in row], *carried)

            for row in loop(self.sums_row, self.peaks_row + 2):
                own.memory.store(own.place(row, v), number(0, F32))
            own.memory.store(own.place(self.peaks_row, v), number(LOWEST_PEAK, F32))
            return fold(vectors, (0, family.features, lanes * per_word), carried, square)

        return fold(vectors, (0, self.tile.width, 1), [spoiled], pack)[0]

    def _load(
        self, operand: Operand, row: Index, column: Index, length: int, scale: float = 1
    ) -> list[Scalar]:
        """Loads as many of a row's features as fill one vector of words."""
        vectors, loaded = self.vectors, []
        is_even = length % (vectors.lanes * self.form.per_word) == 0
        for at in (column + i * vectors.lanes for i in range(self.form.per_word)):
            mask = None if is_even else vectors.mask(length - at)
            found = self.kernel[operand].load([self.head, row, at], mask).to(F32)
            loaded.append(found if scale == 1 else found * scale)
        return vectors.evaluate(loaded)

    def _spoiled_by(self, values: Sequence[Scalar], spoiled: Scalar) -> list[Scalar]:
        return [
            sum(values[1:], values[0]) * 0 + spoiled if self.schedule.skips_hidden_keys else spoiled
        ]

    def _copy_block(self, first_key: Index, count: Index, spoiled: Scalar) -> Scalar:
        """Returns whether all is finite. Only then does a hidden key count for nothing."""
        per_word = self.form.per_word

        def copy(first: Index, carried: list[Scalar]) -> list[Scalar]:
            places = [first_key + minimum(first + i, count - 1) for i in range(per_word)]
            for i, at in enumerate(places):
                carried = self._spoiled_by(self._copy_key(at, first + i), *carried)
            return self._spoiled_by(self._copy_values(places, first, count), *carried)

        rows = (count + (self.tile.rows - 1)) // self.tile.rows * self.tile.rows
        (spoiled,) = fold(self.vectors, (0, rows, per_word), [spoiled], copy)
        return self.vectors.now(self.vectors.across("sum", spoiled).equals(0))

    def _copy_key(self, at: Index, row: Index) -> list[Scalar]:
        family, per_word, copied = self.family, self.form.per_word, []
        self._prefetch(family.key, at, family.features)
        for column in range(0, family.features, self.tile.lanes * per_word):
            copied += (loaded := self._load(family.key, at, column, family.features))
            words = self.form.along(self.vectors, loaded)
            self.keys.store(row * self.key_pitch + column // per_word, words)
        return copied

    def _copy_values(self, places: Sequence[Index], first: Index, count: Index) -> list[Scalar]:
        """Copies the values at `places` into one row of words. They are the `first` of `count`."""
        family, lanes, copied = self.family, self.tile.lanes, []
        start = first // self.form.per_word * self.value_pitch
        for at in places:
            self._prefetch(family.value, at, family.outputs)
        for column in range(0, family.outputs, lanes * self.form.per_word):
            rows = [self._load(family.value, at, column, family.outputs) for at in places]
            for at, (lead, *others) in zip(range(column, family.outputs, lanes), zip(*rows)):
                # A repeat of the last value might be infinite, and its weight of zero make a NaN.
                others = [select(integer(first + 1) < integer(count), x, 0) for x in others]
                self.values.store(start + at, self.form.across([lead, *others]))
                copied += [lead, *others]
        return copied

    def _prefetch(self, operand: Operand, row: Index, length: int) -> None:
        for column in range(0, length, CACHE_LINE // operand.dtype.bytes):
            self.kernel[operand].prefetch([self.head, row + _ROWS_AHEAD, column])

    def _points(self, first: Index, key: Index, accs: Sequence[Scalar]) -> list[Point]:
        """Returns a tile's queries, for one key.

        A vector that lies past the end stands in for the last.
        """
        lanes, count = self.tile.lanes, self.query_count
        places = [first + v * lanes for v in range(self.tile.width)]
        if not isinstance(count, int) or count % self.tile.columns:
            places[1:] = [minimum(at, (count - 1) // lanes * lanes) for at in places[1:]]
        return [
            Point([self.head, at, key], self.vectors.tail_mask(at, count), [total])
            for at, total in zip(places, accs)
        ]

    def _scored(self, points: Sequence[Point]) -> list[Scalar]:
        family = self.family
        found = family.formulas.evaluate_each(self.kernel, [family.scores], points, axis=1)
        return [value for (value,) in found]

    def _needed(
        self,
        peaks: Sequence[Scalar],
        first: Index,
        first_key: Index,
        count: Index,
        is_finite: Scalar,
    ) -> Index:
        """Counts the block's keys up to the last that any of the tile's queries sees."""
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
        self,
        own: AccumulatorBuffer,
        first: Index,
        first_key: Index,
        count: Index,
        is_finite: Scalar,
    ) -> None:
        family, tile, weights, per_word = self.family, self.tile, self.weights, self.form.per_word
        if family.op.causal:
            count = maximum(minimum(count, first + tile.columns - first_key), 0)
        if self.schedule.skips_hidden_keys:
            seen = self._needed(
                own.row(self.peaks_row), first, first_key, maximum(count, 1), is_finite
            )
            count = minimum(seen, count)
        for _ in if_below(
            0, count, is_certain=not (family.op.causal or self.schedule.skips_hidden_keys)
        ):
            for start in loop(0, count, tile.rows):
                rows = [start + i for i in range(tile.rows)]
                starts, queries = [x * self.key_pitch for x in rows], Panel(own.memory, own.offset)
                depth = [(ceil_div(family.features, per_word), 1)]
                weights.save(rows, accumulate(tile, self.keys, starts, depth, queries))
            fades = self._soften(own, first, first_key, count)
            steps = [((count + (per_word - 1)) // per_word, self.value_pitch)]
            panel = Panel(weights.memory, 0)
            for _, rows in tile.cover(family.outputs):
                slots = [self.sums_row + row for row in rows]
                news = accumulate(tile, self.values, rows, steps, panel)
                for i, slot in enumerate(slots):
                    terms = zip(own.row(slot), fades, news[i * tile.width :])
                    own.save([slot], [self.vectors.fma(*term) for term in terms])

    def _soften(
        self, own: AccumulatorBuffer, first: Index, first_key: Index, count: Index
    ) -> list[Scalar]:
        """Turns a block's products into weights.

        Returns the factors that rescale the earlier sums.
        """
        vectors, weights, width = self.vectors, self.weights, self.tile.width
        per_word = self.form.per_word
        together = round_up(ceil_div(TOGETHER, width), per_word)

        def score(k: Index, peaks: list[Scalar]) -> list[Scalar]:
            scores = self._scored(self._points(first, first_key + k, weights.row(k)))
            if self.family.scores.op != ACCUMULATOR:
                weights.save([k], scores)
            return list(map(raised_peak, peaks, scores))

        def decayed(values: Sequence[Scalar]) -> list[Scalar]:
            cases = [
                ({_GAP: vectors.now(x - peak)}, None)
                for x, peak in zip(values, itertools.cycle(peaks))
            ]
            return [x for (x,) in vectors.evaluate_each([_DECAY], cases)]

        def weigh(k: Index, denominators: list[Scalar]) -> list[Scalar]:
            rows = [k + i for i in range(together)]
            found = decayed([x for row in rows for x in weights.row(row)])
            for i in range(0, together, per_word):
                paired = found[i * width : (i + per_word) * width]
                words = [self.form.weights_across(paired[v::width]) for v in range(width)]
                weights.save([(k + i) // per_word], words)
            return [
                sum(found[v + width :: width], found[v]) + denominators[v] for v in range(width)
            ]

        old_peaks = own.row(self.peaks_row)
        peaks = fold(vectors, (0, count, 1), old_peaks, score)
        for extra in range(together - 1):
            weights.save([count + extra], [number(-math.inf, F32)] * width)
        fades = decayed(old_peaks)
        news = fold(vectors, (0, count, together), [number(0, F32)] * width, weigh)
        denominators = [
            vectors.fma(*term) for term in zip(own.row(self.peaks_row + 1), fades, news)
        ]
        own.save([self.peaks_row, self.peaks_row + 1], [*peaks, *denominators])
        return fades

    def _finish(self, own: AccumulatorBuffer, first: Index) -> None:
        family, vectors, lanes = self.family, self.vectors, self.tile.lanes
        spare, left = self.weights.memory, self.query_count - first
        for v in loop(0, minimum((left + (lanes - 1)) // lanes, self.tile.width)):
            total = own.memory.load(own.place(self.peaks_row + 1, v))
            scale = 1 / total
            scale = vectors.now(
                scale if family.op.nan_if_hidden else select(total.equals(0), 0, scale)
            )
            for at in loop(0, family.outputs, lanes):
                places = (own.place(self.sums_row + at + i, v) for i in range(lanes))
                columns = vectors.evaluate([own.memory.load(place) * scale for place in places])
                for lane, row in enumerate(vectors.transpose(columns)):
                    spare.store(lane * lanes, row)
                mask = vectors.tail_mask(at, family.outputs)
                for i in loop(0, minimum(left - v * lanes, lanes)):
                    position = [self.head, first + v * lanes + i, at]
                    family.epilogue.store(self.kernel, position, [spare.load(i * lanes)], mask)
