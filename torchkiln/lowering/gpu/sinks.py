"""Where a kernel's accumulators go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchkiln.analysis.layout import Groups
from torchkiln.dialect import Fused
from torchkiln.dialect.scalar import LOOKUP, Scalar, contains
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.vectors import Width
from torchkiln.lowering.kernels.formulas import Epilogue
from torchkiln.lowering.kernels.kernel import Kernel


@dataclass(frozen=True)
class Sink:
    """Takes a vector of each part's accumulators at a position, whose last axis is the vector's."""

    store: Callable[[Kernel, Sequence[Index], Sequence[Scalar]], None]
    width: Width

    @staticmethod
    def of(op: Fused, launch: GpuLaunch, groups: Groups, sizes: Sequence[Size]) -> Sink:
        """Returns the op's epilogue as a sink.

        Each of `sizes` must be a whole number of vectors.
        """
        epilogue = Epilogue(launch, op, groups)
        most = 1 if contains([op.epilogue], LOOKUP) else launch.lanes_for([op.type.dtype])
        return Sink(
            lambda kernel, position, accs: epilogue.store(kernel, position, accs, None),
            Width.dividing(sizes, most),
        )
