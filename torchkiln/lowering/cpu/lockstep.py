"""Steps that all workers take together, within one dispatch.

A step has a share for each workgroup. But nothing promises that they run at the same time, so each
claims a share before it starts on it, and while it waits, it claims those that others have left.
"""

from collections.abc import Iterator

from torch_mlir import ir
from torch_mlir.dialects import arith, memref, scf

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import I64
from torchkiln.dialect import build, scalar
from torchkiln.ir.builder import parse_type
from torchkiln.ir.index import Index, RuntimeIndex, index_value, is_less, to_index, to_integer
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel, workgroup_count, workgroup_number

_APART = 2 * CACHE_LINE // I64.bytes  # A core fetches lines in pairs.


class Lockstep:
    def __init__(self, launch: CpuLaunch, most_shares: int) -> None:
        launch.rounds = 1
        launch.divide_places(most_shares)
        # How many shares are done in all, then how many steps of each share have been claimed.
        zeros = build.compute((_APART * (1 + most_shares),), scalar.size(0))
        self._counters = launch.updating(zeros, None)

    def shares(self, kernel: Kernel, steps: Index) -> Iterator[tuple[Index, Index, Index]]:
        """Loop over this workgroup's part: a step, a share of it, and the number of shares."""
        counters, count = kernel[self._counters].memory.memref, workgroup_count()

        def atomically(kind: arith.AtomicRMWKind, at: Index, value: Index) -> Index:
            place = [index_value(at * _APART)]
            return to_index(memref.atomic_rmw(kind, to_integer(value), counters, place))

        index = parse_type("index")
        for step in loop(0, steps):
            waiting = scf.WhileOp([index], [index_value(0)])
            with ir.InsertionPoint(trying := waiting.before.blocks.append(index)):
                tries = RuntimeIndex(trying.arguments[0])
                share = (workgroup_number() + tries) % count
                for _ in if_below(tries, count):
                    claimed = atomically(arith.AtomicRMWKind.maxs, share + 1, step + 1)
                    for _ in if_below(claimed, step + 1):
                        yield step, share, count
                        atomically(arith.AtomicRMWKind.addi, 0, 1)
                done = atomically(arith.AtomicRMWKind.ori, 0, 0)
                scf.condition(is_less(done, (step + 1) * count), [index_value(tries + 1)])
            with ir.InsertionPoint(again := waiting.after.blocks.append(index)):
                scf.yield_(list(again.arguments))
