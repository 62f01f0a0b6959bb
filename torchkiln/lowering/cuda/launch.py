"""Dispatching a kernel on an NVIDIA card from sm_80 on."""

from torchkiln.common.dtypes import BF16, F16, F32, I8, U8, DType
from torchkiln.common.gpus import TensorCoreGpu
from torchkiln.ir.rewrite import NoMatch
from torchkiln.lowering.cuda.main_loop import WarpMma
from torchkiln.lowering.cuda.mma import PlainArithmetic, TensorCores, Tf32Cores
from torchkiln.lowering.cuda.vectors import CUDA_SCALARS, CudaVectors
from torchkiln.lowering.cuda.wgmma import WarpGroups
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.mma import Step
from torchkiln.passes.quantize.precision import suits_tf32


class CudaLaunch(GpuLaunch[TensorCoreGpu]):
    @property
    def vectors(self) -> CudaVectors:
        return CUDA_SCALARS

    def arithmetic(self, step: Step) -> WarpMma:
        return PlainArithmetic(step)

    def _mma(self, left: DType, right: DType) -> WarpMma:
        cores = WarpGroups if self.gpu.has_warpgroups else TensorCores
        if left in (F16, BF16) and right in (left, I8):
            return cores(left, left)
        if left in (I8, U8) and right is I8:
            return cores(left, I8)
        if left.widened is F32 and (right.widened is F32 or right is I8):
            return Tf32Cores() if self.gpu.uses_tf32 and suits_tf32(self.op) else PlainArithmetic()
        raise NoMatch(f"there is no kernel for {left} by {right}")
