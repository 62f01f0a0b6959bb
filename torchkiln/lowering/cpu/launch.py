"""Dispatching a kernel on IREE's CPU workers."""

import contextlib
from collections.abc import Iterator, Sequence

from torch_mlir import ir

from torchkiln.analysis.subnormals import tolerates_flushing
from torchkiln.common.cpus import ENABLE_AMX, KEEP_SUBNORMALS, RESTORE_FLOAT_MODE, Machine
from torchkiln.dialect import Attention, BlockMatmul, Conv, GroupedMatmul, Matmul, Op, Recurrent
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.builder import create, parse_type
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size
from torchkiln.lowering.cpu.partition import MOST_ROUNDS, groups_in, own_partition, workgroups_for
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Launch
from torchkiln.lowering.kernels.vectors import Vectors


def _call(name: str, operands: Sequence[ir.Value], results: Sequence[ir.Type]) -> list[ir.Value]:
    """Calls a function that the target supplies."""
    with ir.InsertionPoint(ir.InsertionPoint.current.block.owner.operation.block):
        type = ir.FunctionType.get([x.type for x in operands], results)
        create("func.func", [], [], 1, sym_name=name, function_type=type, sym_visibility="private")
    return list(
        create("func.call", operands, results, callee=ir.FlatSymbolRefAttr.get(name)).results
    )


class CpuLaunch(Launch[Machine]):
    SETS_BODY_APART = True

    def __init__(self, hardware: Machine, op: Op) -> None:
        is_wide = isinstance(op, Conv | Matmul) and op.accumulator_dtype.bytes == 8
        super().__init__(hardware.for_64_bits() if is_wide else hardware, op)
        self.uses_amx = False
        self._pieces: Size = 1
        self._group = 1
        self.rounds = MOST_ROUNDS  # In which the workers share out the pieces.
        # IREE's workers flush subnormal numbers. Products keep that, as many processors are a
        # hundred times slower on such numbers, and trained weights hold them.
        products = Attention | BlockMatmul | Conv | GroupedMatmul | Matmul | Recurrent
        self._flushes = isinstance(op, products)

    @property
    def machine(self) -> Machine:
        return self.hardware

    @property
    def vectors(self) -> Vectors:
        return Vectors(self.machine.lanes, self.machine.masks, by_lane=self.machine.by_lane)

    @property
    def translation(self) -> str:
        return "pipeline = #iree_cpu.pipeline<Default>"

    def note_formulas(self, formulas: Sequence[Scalar]) -> None:
        self._flushes = self._flushes and tolerates_flushing(formulas)

    @contextlib.contextmanager
    def float_mode(self) -> Iterator[None]:
        if self.uses_amx:
            _call(ENABLE_AMX, [], [])
        if self._flushes:
            yield
            return
        saved = _call(KEEP_SUBNORMALS, [], [parse_type("i64")])
        yield
        _call(RESTORE_FLOAT_MODE, saved, [])

    def divide_places(self, groups: Size, pieces: int = 1) -> None:
        """Divides each place in the grid into `groups` of `pieces`.

        The body does those in `kernel.run`.
        """
        self._pieces, self._group = groups * pieces, pieces
        self.note((groups, pieces))

    def workgroups(self, places: Size) -> Size:
        return places * self._pieces

    def launch_grid(self, workgroups: Index) -> list[Index]:
        return [workgroups_for(workgroups, self._group, self.rounds), 1, 1]

    def own_places(self, kernel: Kernel, places: Size) -> Iterator[Index]:
        self.run_preludes(kernel)
        each = kernel.size(self._pieces)
        if places == each == 1:
            yield 0
            return
        first, stop = own_partition(kernel.size(places) * each, self._group, self.rounds)
        if each == 1:
            yield from loop(first, stop)
            return
        for _ in if_below(first, stop):
            for place, run in groups_in((first, stop), each):
                kernel.run = run
                yield place
