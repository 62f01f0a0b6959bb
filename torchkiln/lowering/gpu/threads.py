"""How a GPU kernel's work is spread over threads."""

from collections.abc import Iterator

from torch_mlir import ir

from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.index import Index, RuntimeIndex
from torchkiln.ir.sizes import Size, ceil_div, smaller
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.kernel import Kernel

THREADS = 256  # In a workgroup.
SHARED = "#gpu.address_space<workgroup>"
_MOST_WORKGROUPS = 65535  # Vulkan's guaranteed limit.


def thread_number() -> RuntimeIndex:
    along_x = ir.Attribute.parse("#gpu<dim x>")
    return RuntimeIndex(value_of("gpu.thread_id", [], parse_type("index"), dimension=along_x))


def grid_for(count: Size, each: int) -> list[Size]:
    return [smaller(ceil_div(count, each), _MOST_WORKGROUPS)]


def blocks(kernel: Kernel, count: Size, each: int) -> Iterator[Index]:
    """Loop over the starts of this workgroup's blocks."""
    return loop(kernel.place[0] * each, kernel.size(count), _MOST_WORKGROUPS * each)
