"""A `kiln.map`, seen as `[rows, reduced depth]`. A team of threads shares each row.

Neighbouring threads take neighbours along the last axis, whichever of the two that belongs to, so
that their loads coalesce.
"""

from collections.abc import Sequence

from torchkiln.dialect import Map
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import (
    INDEX,
    LOOKUP,
    READ,
    REDUCE,
    Scalar,
    combine,
    contains,
    identity_of,
    number,
    tensors_in,
)
from torchkiln.ir.index import Index, is_equal, minimum
from torchkiln.ir.sizes import product
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.team import Team
from torchkiln.lowering.gpu.threads import THREADS, blocks, grid_for, thread_number
from torchkiln.lowering.kernels.control import fold, if_below, loop, when
from torchkiln.lowering.kernels.formulas import Formulas, Results
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.rounds import reduction_rounds

_ENOUGH_THREADS = 1 << 16  # To keep a GPU busy.
_SECTOR = 8  # Neighbouring f32 loads that fill one memory transaction.


def _suits_iree(op: Map) -> bool:
    """Plain arithmetic, which IREE fuses, or a norm of whole rows, which it spreads well."""
    if op.stored or contains(op.body, LOOKUP):
        return False
    if not contains(op.body, REDUCE):
        return True
    width, whole = op.shape[-1], [x for x in tensors_in(op.body, READ) if x.shape == op.shape]
    is_norm = (
        op.axes == (len(op.shape) - 1,)
        and bool(whole)
        and all(type.shape == op.shape for type in op.types)
    )
    is_even = isinstance(width, int) and width % 128 == 0 and width <= 16384
    return is_norm and is_even and not contains(op.body, INDEX)


def _choose_team(rows: int, depth: int, along_depth: bool, subgroup: int) -> Team:
    most = THREADS if along_depth or rows < _SECTOR else THREADS // _SECTOR
    size = 1
    # Even where rows are plenty, a long one takes a warp, or its loads would not coalesce.
    while (
        size < most
        and 2 * size <= depth
        and (rows * size < _ENOUGH_THREADS or (along_depth and size < 32))
    ):
        size *= 2
    return Team(size, 1 if along_depth else THREADS // size, THREADS, subgroup)


def plan(op: Map, launch: GpuLaunch) -> Plan | None:
    if 0 in op.shape or _suits_iree(op):
        return None
    rounds = reduction_rounds(op.body)
    axes = [axis for axis, size in enumerate(op.shape) if size != 1]
    formulas = Formulas(launch, op.body, op.shape)
    formulas.groups = [
        [axis for axis in axes if (axis in op.axes) == reduced] for reduced in (False, True)
    ] + [[]]
    rows, depth, _ = (product(op.shape[axis] for axis in group) for group in formulas.groups)
    results = Results(op, formulas, [launch.output(result) for result in op.results])
    along_depth = not axes or axes[-1] in op.axes
    team = _choose_team(
        launch.estimate(rows), launch.estimate(depth), along_depth, launch.gpu.subgroup
    )

    def body(kernel: Kernel) -> None:
        thread = thread_number()
        member, own_row = team.member(thread), team.number(thread)
        count, length = kernel.size(rows), kernel.size(depth)
        for first in blocks(kernel, rows, team.count):
            # A thread past the last row repeats it, since every thread must reach each barrier.
            row, known = minimum(first + own_row, count - 1), dict[Scalar, Scalar]()
            for nodes in rounds:
                sums = _accumulate(kernel, formulas, nodes, known, row, (member, length, team.size))
                for node, partial in zip(nodes, sums):
                    (total,) = team.combined(kernel, thread, node.detail, [partial])
                    known[node] = kernel.vectors.now(total.to(node.dtype))
            for _ in if_below(first + own_row, count):
                with when(is_equal(member, 0)):
                    results.store(kernel, [row, 0, 0], None, known, whole=False)
                for level in loop(member, length, team.size):
                    results.store(kernel, [row, level, 0], None, known, whole=True)

    return Plan(op.label, launch, grid_for(rows, team.count), body)


def _accumulate(
    kernel: Kernel,
    formulas: Formulas,
    nodes: Sequence[Scalar],
    known: dict[Scalar, Scalar],
    row: Index,
    levels: tuple[Index, Index, int],
) -> list[Scalar]:
    """One thread's share of each reduction."""

    def turn(level: Index, sums: list[Scalar]) -> list[Scalar]:
        terms = formulas.evaluate(
            kernel, [node.operands[0] for node in nodes], [row, level, 0], None, known=known
        )
        return [
            combine(node.detail, old, term.to(old.dtype))
            for node, old, term in zip(nodes, sums, terms)
        ]

    starts = [
        number(identity_of(node.detail, node.dtype), accumulator_dtype(node.dtype))
        for node in nodes
    ]
    return fold(kernel.vectors, levels, starts, turn)
