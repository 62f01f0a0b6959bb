"""Steps that all workers take together, within one dispatch.

A step has a share for each workgroup. But nothing promises that they run at the same time, so each
claims a share before it starts on it, and while it waits, it claims those that others have left.
One that has waited long leaves the rest to the others, since it may be keeping one from its core.
"""

from collections.abc import Iterator

from torch_mlir import ir
from torch_mlir.dialects import arith, memref, scf

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import I64
from torchkiln.dialect import build, scalar
from torchkiln.ir.builder import parse_type
from torchkiln.ir.index import (
    Index,
    RuntimeIndex,
    if_else,
    index_value,
    is_less,
    to_index,
    to_integer,
)
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import if_below
from torchkiln.lowering.kernels.kernel import Kernel, workgroup_count, workgroup_number

_APART = 2 * CACHE_LINE // I64.bytes  # A core fetches lines in pairs.
# A workgroup gives up after so many tries, and one more for each so many products in a step.
_LEAST_TRIES, _PRODUCTS_PER_TRY = 1 << 14, 64


class Lockstep:
    def __init__(self, launch: CpuLaunch, most_shares: int) -> None:
        launch.rounds = 1
        launch.divide_places(most_shares)
        # How many shares are done in all, then how many steps of each share have been claimed.
        zeros = build.compute((_APART * (1 + most_shares),), scalar.size(0))
        self._counters = launch.updating(zeros, None)

    def shares(
        self, kernel: Kernel, steps: Index, products: Index
    ) -> Iterator[tuple[Index, Index, Index]]:
        """Loops over this workgroup's part.

        Yields a step, a share of it, and the number of shares.
        """
        counters, count = kernel[self._counters].memory.memref, workgroup_count()

        def atomically(kind: arith.AtomicRMWKind, at: Index, value: Index) -> Index:
            place = [index_value(at * _APART)]
            return to_index(memref.atomic_rmw(kind, to_integer(value), counters, place))

        index, patience = parse_type("index"), count + _LEAST_TRIES + products // _PRODUCTS_PER_TRY
        stepping = scf.WhileOp([index], [index_value(0)])
        with ir.InsertionPoint(next_step := stepping.before.blocks.append(index)):
            scf.condition(is_less(RuntimeIndex(next_step.arguments[0]), steps), next_step.arguments)
        with ir.InsertionPoint(body := stepping.after.blocks.append(index)):
            step, waiting = RuntimeIndex(body.arguments[0]), scf.WhileOp([index], [index_value(0)])
            with ir.InsertionPoint(trying := waiting.before.blocks.append(index)):
                tries = RuntimeIndex(trying.arguments[0])
                share = (workgroup_number() + tries) % count
                for _ in if_below(tries, count):
                    claimed = atomically(arith.AtomicRMWKind.maxs, share + 1, step + 1)
                    for _ in if_below(claimed, step + 1):
                        yield step, share, count
                        atomically(arith.AtomicRMWKind.addi, 0, 1)
                done = atomically(arith.AtomicRMWKind.ori, 0, 0)
                waits = arith.andi(is_less(done, (step + 1) * count), is_less(tries, patience))
                scf.condition(waits, [index_value(tries + 1)])
            with ir.InsertionPoint(again := waiting.after.blocks.append(index)):
                scf.yield_(list(again.arguments))
            # Whoever finishes a step's last share has hardly waited, so one always goes on.
            gave_up = is_less(patience, RuntimeIndex(waiting.results[0]))
            scf.yield_([index_value(if_else(gave_up, steps, step + 1))])
