"""What the loops of matmul and convolution ask of a micro-kernel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from torchkiln.analysis.layout import Layout
from torchkiln.dialect import Conv, Fused, Matmul
from torchkiln.ir.index import Index
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.conv.patches import Patch
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile, TileShape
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
        """The number of registers that a step needs besides the tile's."""

    def tiles(self, columns: int, parts: int = 1) -> list[RegisterTile]:
        """Returns the register tiles that it can fill, best first for so many columns."""

    def tile(self, shape: TileShape) -> RegisterTile:
        """Returns the tile of this shape, with its step and the encoding of its weights."""

    def corrected(self, op: FusedOp, weight: Tensor) -> FusedOp:
        """Returns the op with an epilogue that undoes whatever the micro-kernel does to its
        inputs.
        """

    def left_operand(self, op: Matmul) -> Tensor:
        """Returns the left operand in a form that it reads."""

    def reads(self, layout: Layout) -> bool: ...

    def reads_in_place(self, rows: Tensor) -> int | None:
        """Returns how many of their elements a step takes, if they need no `prepare`."""

    def most_rows(self, steps: int) -> float:
        """Returns the most rows that a workgroup's block may have."""

    def prepare(self, kernel: Kernel, rows: Rows, count: Index, most: int, k_size: int) -> Rows:
        """Returns `count` of the rows, each `k_size` long, in the form that its step reads."""

    def patch(self, op: Conv, window: Sequence[int], block: Sequence[int]) -> Patch: ...
