"""Attention for one query whose keys are split among blocks: their results, and joining them."""

from collections.abc import Sequence

from torchkiln.analysis.layout import Groups
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Attention, build
from torchkiln.dialect.scalar import ACCUMULATOR, Scalar, read, substitute
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.vectors import Width
from torchkiln.lowering.kernels.kernel import Kernel, Operand


def partial_results(
    op: Attention, launch: GpuLaunch, groups: Groups, splits: Size
) -> tuple[Sink, list[Operand]]:
    """Binds buffers for each split's outputs, peak and sum.

    The splits take the place of the query.
    """
    whole = TensorType(build.replaced(op.type.shape, -2, splits), F32)
    single = whole.with_shape(build.replaced(whole.shape, -1, 1))
    outputs, *statistics = (launch.temporary(x).grouped(groups) for x in (whole, single, single))

    def store(kernel: Kernel, position: Sequence[Index], accs: Sequence[Scalar]) -> None:
        batch, _, column = position
        kernel[outputs].store([batch, kernel.place[1], column], accs[0])

    return Sink(store, Width.dividing(op.type.shape[-1:], launch.lanes_for([F32]))), statistics


def combined_splits(op: Attention, outputs: Tensor, peaks: Tensor, sums: Tensor) -> Tensor:
    weight = read(sums) * (read(peaks) - read(peaks).reduce("max")).apply("exp")
    total = weight.reduce("sum") if op.nan_if_hidden else weight.reduce("sum").max(1)
    total = (weight * read(outputs)).reduce("sum") / total
    (value,) = substitute([op.epilogue], lambda x: total if x.op == ACCUMULATOR else None)
    finished, axis = value.reinterpreted(op.type.dtype), outputs.rank - 2
    return build.compute_all(outputs.shape, [], [finished], [axis], "attention_splits")[0]
