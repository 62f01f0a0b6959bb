"""Attention with an online softmax: the score matrix never leaves a block of scratch.

Vectors lie along the queries. So keys and values are read in place through any strides, and the
softmax needs no reduction across lanes.
"""

from dataclasses import replace

from torchkiln.analysis.layout import Layout, locate
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Attention, Transpose, build
from torchkiln.dialect.scalar import READ, Scalar, number, select, substitute
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.micro.floats import in_f32
from torchkiln.lowering.cpu.tiles import Panel, Parked, Tile, accumulate
from torchkiln.lowering.kernels.control import fold, if_below, loop
from torchkiln.lowering.kernels.formulas import Epilogue, Formulas
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan

_MOST_BLOCK_KEYS = 256
_MOST_FEATURES = 256
_FLOOR = -3.4028234e38  # A running maximum above -∞ keeps fully masked rows free of NaN.


def _is_rows(layout: Layout) -> bool:
    return layout.stride(-1) == 1 and layout.stride(-2) is not None


def _along_queries(node: Scalar) -> Scalar | None:
    """Read a mask from a transposed copy. IREE merges the copies that layers have in common."""
    if node.op != READ or node.detail.rank < 2 or locate(node.detail)[1].stride(-2) in (0, 1):
        return None
    if array_of(node.detail) is None:
        flipped = build.copy(build.move_axis(node.detail, -1, -2))
    else:
        flipped = derive("flip", [node.detail], lambda mask: mask.swapaxes(-1, -2).copy())
    order = (*range(flipped.rank - 2), flipped.rank - 1, flipped.rank - 2)
    return replace(
        node, detail=Transpose(input=flipped, order=order, types=(node.detail.type,)).emit()
    )


def plan(op: Attention, launch: CpuLaunch) -> Plan:
    features, outputs = op.query.shape[-1], op.type.shape[-1]
    if not (
        isinstance(features, int)
        and isinstance(outputs, int)
        and max(features, outputs) <= _MOST_FEATURES
    ):
        raise NoMatch(f"its head size is dynamic or above {_MOST_FEATURES}")
    rank, lanes = op.type.rank, launch.machine.lanes
    groups = [range(rank - 2), [rank - 2], [rank - 1]]
    heads, queries, keys = product(op.type.shape[:-2]), *op.scores_shape[-2:]
    query, key, value = (
        launch.input(in_f32(x), _is_rows).grouped(groups) for x in (op.query, op.key, op.value)
    )
    (scores,) = substitute([op.masked_scores], _along_queries)
    formulas = Formulas(launch, [scores], op.scores_shape)
    formulas.groups = groups
    epilogue = Epilogue(launch, op, groups)
    tile = Tile.choose(
        launch.machine, queries if isinstance(queries, int) else max(launch.estimate(queries), 64)
    )
    block_keys = (
        -(-keys // -(-keys // _MOST_BLOCK_KEYS)) if isinstance(keys, int) else _MOST_BLOCK_KEYS
    )

    def body(kernel: Kernel) -> None:
        vectors, (head, block) = kernel.vectors, kernel.place
        first, query_count = block * tile.columns, kernel.size(queries)
        packed, weights, sums = (
            Parked(tile, kernel.scratch(F32, (rows + -rows % lanes) * tile.columns))
            for rows in (features, block_keys, outputs)
        )
        peaks, totals = (Parked(tile, kernel.scratch(F32, tile.columns)) for _ in range(2))
        width = minimum((query_count - first + (lanes - 1)) // lanes, tile.width)

        def pack_queries() -> None:
            for v in loop(0, tile.width):
                rows = [
                    minimum(first + v * lanes + i, query_count - 1)
                    for i in range(min(lanes, queries if isinstance(queries, int) else lanes))
                ]
                for at in loop(0, features, lanes):
                    loaded = [
                        kernel[query].load([head, row, at], vectors.tail_mask(at, features))
                        for row in rows
                    ]
                    for i, column in enumerate(
                        vectors.transpose(loaded + loaded[-1:] * (lanes - len(rows)))
                    ):
                        packed.memory.store(packed.place(at + i, v), column)
                peaks.memory.store(peaks.place(0, v), number(_FLOOR, F32))
                totals.memory.store(totals.place(0, v), number(0, F32))
                for at in loop(0, outputs):
                    sums.memory.store(sums.place(at, v), number(0, F32))

        def soften(start: Index, count: Index, v: Index) -> None:
            mask = vectors.tail_mask(first + v * lanes, query_count)

            def score(k: Index, carried: list[Scalar]) -> list[Scalar]:
                at, product = (
                    [head, first + v * lanes, start + k],
                    weights.memory.load(weights.place(k, v)),
                )
                (scored,) = formulas.evaluate(kernel, [scores], at, mask, axis=1, totals=[product])
                weights.memory.store(weights.place(k, v), scored)
                # A NaN is left out of the maximum, and still spoils the row's sum.
                return [select(scored > carried[0], scored, carried[0])]

            def weigh(k: Index, carried: list[Scalar]) -> list[Scalar]:
                weight = vectors.now((weights.memory.load(weights.place(k, v)) - peak).apply("exp"))
                weights.memory.store(weights.place(k, v), weight)
                return [carried[0] + weight]

            old_peak = peaks.memory.load(peaks.place(0, v))
            (peak,) = fold(vectors, (0, count, 1), [old_peak], score)
            fade = vectors.now((old_peak - peak).apply("exp"))
            (total,) = fold(
                vectors, (0, count, 1), [totals.memory.load(totals.place(0, v)) * fade], weigh
            )
            peaks.memory.store(peaks.place(0, v), peak)
            totals.memory.store(totals.place(0, v), total)
            for _ in if_below(0, start):
                for at in loop(0, outputs):
                    sums.memory.store(sums.place(at, v), sums.memory.load(sums.place(at, v)) * fade)

        def finish(v: Index) -> None:
            total = totals.memory.load(totals.place(0, v))
            scale = vectors.now(select(total.equals(0), 0, 1 / total))
            for at in loop(0, outputs, lanes):
                columns = [sums.memory.load(sums.place(at + i, v)) * scale for i in range(lanes)]
                for lane, row in enumerate(vectors.transpose(vectors.evaluate(columns))):
                    packed.memory.store(lane * lanes, row)
                for i in loop(0, minimum(query_count - first - v * lanes, lanes)):
                    position = [head, first + v * lanes + i, at]
                    epilogue.store(
                        kernel,
                        position,
                        [packed.memory.load(i * lanes)],
                        vectors.tail_mask(at, outputs),
                    )

        pack_queries()
        key_count = (
            minimum(kernel.size(keys), first + tile.columns) if op.causal else kernel.size(keys)
        )
        for start in loop(0, key_count, block_keys):
            count = minimum(key_count - start, block_keys)
            for _, rows in tile.cover(count):
                starts = [kernel[key].at.offset([head, start + row, 0]) for row in rows]
                weights.save(
                    rows,
                    accumulate(
                        tile, kernel[key].memory, starts, [(features, 1)], Panel(packed.memory, 0)
                    ),
                )
            for v in loop(0, width):
                soften(start, count, v)
            base, steps = (
                kernel[value].at.offset([head, start, 0]),
                [(count, kernel.size(value.layout.stride(1) or 0))],
            )
            for _, rows in tile.cover(outputs):
                starts = [base + row for row in rows]
                sums.save(
                    rows,
                    accumulate(
                        tile,
                        kernel[value].memory,
                        starts,
                        steps,
                        Panel(weights.memory, 0),
                        sums.resume(rows, 1),
                    ),
                )
        for v in loop(0, width):
            finish(v)

    flops = 2 * product(op.scores_shape) * (features + outputs)
    return Plan("attention", launch, [heads, ceil_div(queries, tile.columns)], body, flops)
