"""Non-maximum suppression: each box in turn, against vectors of the boxes that have been kept."""

from torchkiln.common.dtypes import BOOL, I32, I64
from torchkiln.dialect.scalar import Scalar, number, select
from torchkiln.dialect.sequential import Nms
from torchkiln.ir.index import Index, to_index
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import fold
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import Scalars, integer, wrap


def plan(op: Nms, launch: CpuLaunch) -> Plan:
    (count,), lanes = op.type.shape, launch.machine.lanes
    boxes, starts = launch.input(op.boxes), launch.input(op.starts)
    result = launch.temporary(op.type, op.result)
    kept = launch.temporary(TensorType((4, count + lanes), boxes.dtype))
    launch.aligned = False

    def body(kernel: Kernel) -> None:
        vectors = kernel.vectors

        def judge(at: Index, state: list[Scalar]) -> list[Scalar]:
            is_first = kernel[starts].element([at]).equals(integer(at))
            filled = to_index(vectors.number(select(is_first, 0, state[0])))
            own = [kernel[boxes].element([at, corner]) for corner in range(4)]

            def compare(first: Index, clear: list[Scalar]) -> list[Scalar]:
                others = [kernel[kept].load([corner, first]) for corner in range(4)]
                is_filled = vectors.counting(integer(first, I32)) < integer(filled, I32)
                return [clear[0] & ~(op.overlap(others, own) & is_filled)]

            (clear,) = fold(vectors, (0, filled, lanes), [number(1, BOOL)], compare)
            is_kept = wrap(vectors.is_full(clear), BOOL)
            kernel[result].memory.store_element(at, is_kept)
            for corner, value in enumerate(own):  # The next box overwrites one that is dropped.
                kernel[kept].memory.store_element(kernel[kept].at.offset([corner, filled]), value)
            return [integer(filled) + is_kept.to(I64)]

        fold(Scalars(), (0, kernel.size(count), 1), [number(0, I64)], judge)

    return Plan("nms", launch, [1], body)
