"""A `kiln.map`, seen as `[rows, reduced depth]`. A team of threads shares each row.

Neighbouring threads take neighbours along the last axis, whichever of the two that belongs to, so
that their loads coalesce. A team combines its sums by subgroup shuffles, then in shared memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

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
from torchkiln.ir.builder import create, parse_type
from torchkiln.ir.index import Index, compare, minimum, to_integer
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu.threads import THREADS, blocks, grid_for, thread_number
from torchkiln.lowering.kernels.control import fold, if_below, loop, when
from torchkiln.lowering.kernels.formulas import Formulas, Results
from torchkiln.lowering.kernels.launch import Kernel, Launch
from torchkiln.lowering.kernels.rounds import reduction_rounds
from torchkiln.lowering.kernels.vectors import wrap

_ENOUGH_THREADS = 1 << 16  # To keep a GPU busy.
_SECTOR = 8  # Neighbouring f32 loads that fill one memory transaction.
_SHARED = "#gpu.address_space<workgroup>"


def _suits_iree(op: Map) -> bool:
    """Plain arithmetic, which IREE fuses, or a norm of whole rows, which it spreads well."""
    if op.label == "copy" or contains(op.body, LOOKUP):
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


@dataclass(frozen=True)
class _Team:
    """`size` threads of a workgroup, each `step` threads after the one before."""

    size: int
    step: int
    subgroup: int

    def combined(self, kernel: Kernel, thread: Index, kind: str, value: Scalar) -> Scalar:
        """Every member gets the same total."""
        distance, span = self.step, self.size * self.step
        while distance < min(span, self.subgroup) and value.dtype.bytes == 4:
            value = kernel.vectors.now(
                combine(kind, value, self._shuffled(kernel, value, distance))
            )
            distance *= 2
        if distance == span:
            return value
        shared = kernel.scratch(value.dtype, THREADS, _SHARED)
        shared.store_element(thread, value)
        create("gpu.barrier")
        first = thread // span * span + thread % self.step

        def add(offset: Index, totals: list[Scalar]) -> list[Scalar]:
            return [combine(kind, totals[0], shared.element(first + offset))]

        (total,) = fold(kernel.vectors, (distance, span, distance), [shared.element(first)], add)
        create("gpu.barrier")
        return total

    def _shuffled(self, kernel: Kernel, value: Scalar, distance: int) -> Scalar:
        own = kernel.vectors.number(value)
        operands = [own, to_integer(distance, "i32"), to_integer(self.subgroup, "i32")]
        mode = ir.Attribute.parse("#gpu<shuffle_mode xor>")
        return wrap(
            create("gpu.shuffle", operands, [own.type, parse_type("i1")], mode=mode).results[0],
            value.dtype,
        )


def _choose_team(rows: int, depth: int, along_depth: bool, subgroup: int) -> _Team:
    most = THREADS if along_depth or rows < _SECTOR else THREADS // _SECTOR
    size = 1
    # Even where rows are plenty, a long one takes a warp, or its loads would not coalesce.
    while (
        size < most
        and 2 * size <= depth
        and (rows * size < _ENOUGH_THREADS or (along_depth and size < 32))
    ):
        size *= 2
    return _Team(size, 1 if along_depth else THREADS // size, subgroup)


def lower(subgroup: int, op: Map, launch: Launch) -> list[Tensor] | None:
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
    team = _choose_team(
        launch.estimate(rows), launch.estimate(depth), not axes or axes[-1] in op.axes, subgroup
    )
    teams = THREADS // team.size

    def body(kernel: Kernel) -> None:
        thread = thread_number()
        member = thread // team.step % team.size
        own_row = thread // team.size if team.step == 1 else thread % teams
        count, length = kernel.size(rows), kernel.size(depth)
        for first in blocks(kernel, rows, teams):
            # A thread past the last row repeats it, since every thread must reach each barrier.
            row, known = minimum(first + own_row, count - 1), dict[Scalar, Scalar]()
            for nodes in rounds:
                sums = _accumulate(kernel, formulas, nodes, known, row, (member, length, team.size))
                for node, partial in zip(nodes, sums):
                    known[node] = kernel.vectors.now(
                        team.combined(kernel, thread, node.detail, partial).to(node.dtype)
                    )
            for _ in if_below(first + own_row, count):
                with when(compare("eq", member, 0)):
                    results.store(kernel, [row, 0, 0], None, known, whole=False)
                for level in loop(member, length, team.size):
                    results.store(kernel, [row, level, 0], None, known, whole=True)

    launch.run(op.label, grid_for(rows, teams), body)
    return []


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
