"""What the loops of matmul and convolution ask of a micro-kernel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from torchkiln.analysis.layout import Layout
from torchkiln.dialect import Conv, Fused, Matmul
from torchkiln.ir.index import Index
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.conv.patches import Patch
from torchkiln.lowering.cpu.gemm.register_tile import Tile
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Memory

FusedOp = TypeVar("FusedOp", bound=Fused)


class Rows(NamedTuple):
    """A block of a matrix's rows."""

    memory: Memory
    start_of: Callable[[Index], Index]
    stride: Index  # From one step to the next.
    are_whole_words: bool = False  # Whether each row starts at a multiple of four elements.


class MicroKernel(Protocol):
    suffix: str  # Of its kernels' names.

    @property
    def spare(self) -> int:
        """Registers that a step needs besides the tile's."""

    def tile(self, columns: int, parts: int = 1) -> Tile:
        """With its step and the encoding of its weights."""

    def fitted(self, tile: Tile) -> Tile:
        """Likewise, for a shape that the caller has chosen."""

    def corrected(self, op: FusedOp, weight: Tensor) -> FusedOp:
        """With an epilogue that undoes whatever the micro-kernel does to its inputs."""

    def left_operand(self, op: Matmul) -> Tensor:
        """Raises NoMatch if it cannot do this matmul."""

    def reads(self, layout: Layout) -> bool: ...

    def reads_in_place(self, rows: Tensor) -> int | None:
        """How many of their elements a step takes, if they need no `prepare`."""

    def most_rows(self, steps: int) -> float:
        """In a workgroup's block."""

    def prepare(self, kernel: Kernel, rows: Rows, count: Index, most: int, depth: int) -> Rows:
        """`count` of the rows, each `depth` long, as its step reads them."""

    def patch(self, op: Conv, window: Sequence[int], block: Sequence[int]) -> Patch: ...
