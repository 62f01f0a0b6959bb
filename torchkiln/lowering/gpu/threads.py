"""The threads of a workgroup."""

from torch_mlir import ir

from torchkiln.ir.builder import create, parse_type, value_of
from torchkiln.ir.index import RuntimeIndex

THREADS = 256  # In a workgroup.
SHARED = "#gpu.address_space<workgroup>"


def thread_number() -> RuntimeIndex:
    along_x = ir.Attribute.parse("#gpu<dim x>")
    return RuntimeIndex(value_of("gpu.thread_id", [], parse_type("index"), dimension=along_x))


def barrier() -> None:
    create("gpu.barrier")
