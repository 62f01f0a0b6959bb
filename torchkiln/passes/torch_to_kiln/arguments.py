"""PyTorch's argument conventions: wrapped axes, repeated integers and type promotion."""

import functools
from collections.abc import Sequence
from typing import Any

from torchkiln.common.dtypes import BOOL, F32, F64, I64, DType, promote
from torchkiln.common.errors import KilnError
from torchkiln.dialect import build, scalar
from torchkiln.dialect.numbers import formula_of
from torchkiln.dialect.scalar import Scalar
from torchkiln.dialect.unbacked import rely_on
from torchkiln.ir.locations import current_line
from torchkiln.ir.program import current_program
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Dynamic, Size, estimate, larger, smaller
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import Computed
from torchkiln.ir.unbacked import depends_on_values

Number = float | Dynamic | Computed
Argument = Tensor | Number


def axis_of(axis: int, rank: int) -> int:
    count = max(rank, 1)
    if not -count <= axis < count:
        raise KilnError(
            f"dimension {axis}{current_line()} is out of range: it must be from {-count} to "
            f"{count - 1}."
        )
    return axis % count


def axes_of(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Normalizes a list of axes.

    No axes means all of them, and a scalar has none, whatever is named.
    """
    named = [axes] if isinstance(axes, int) else axes or range(rank)
    return tuple(sorted({axis_of(axis, rank) for axis in named}))[:rank]


def per_axis(values: Any, count: int) -> tuple[int, ...]:
    values = list(values) if isinstance(values, list) else [values]
    if not all(isinstance(value, int) for value in values):
        raise NoMatch("its window depends on a dynamic size")
    return tuple(values * count if len(values) == 1 else values)


def _dtype_of(argument: Argument) -> DType:
    if isinstance(argument, Tensor):
        return argument.dtype
    if isinstance(argument, float) or (isinstance(argument, Computed) and argument.is_float):
        return F32
    return BOOL if isinstance(argument, bool) else I64


def result_type(*arguments: Argument) -> DType:
    """Does what `torch.result_type` does: scalars count only where they are of a higher kind."""

    def tier(argument: Argument) -> int:
        return min(argument.rank, 1) if isinstance(argument, Tensor) else -1

    def kind(dtype: DType) -> int:
        return 2 if dtype.is_float else int(dtype is not BOOL)

    highest = max(kind(_dtype_of(argument)) for argument in arguments)
    contenders = [argument for argument in arguments if kind(_dtype_of(argument)) == highest]
    top = max(map(tier, contenders))
    return functools.reduce(promote, (_dtype_of(a) for a in contenders if tier(a) == top))


def element(argument: Argument, dtype: DType) -> Scalar:
    """Returns the argument at this position, converted to `dtype`."""
    if isinstance(argument, Tensor):
        return scalar.read(argument).to(dtype)
    if isinstance(argument, Computed):
        return formula_of(argument, F64 if dtype is F64 else F32).to(dtype)
    return scalar.size(argument).to(dtype)


def widened(argument: Argument | None, dtype: DType, default: float = 0) -> Scalar:
    """Returns what `element` does, in the type that arithmetic on `dtype` is done in."""
    if isinstance(argument, Tensor) and argument.rank:
        return element(argument, dtype).widened()
    return element(default if argument is None else argument, dtype.widened)


def store(result: Tensor, value: Scalar, label: str = "elementwise") -> Tensor:
    """Returns a tensor of `result`'s type that holds `value`."""
    return build.compute(result.shape, value.to(result.dtype), label)


def wrap_index(index: Size, length: Size) -> Size:
    """Counts a negative index from the end. An input's size keeps the sign it was traced with."""
    if depends_on_values(index) and range_of(index).low < 0:
        return index - smaller(larger(index, -1), 0) * length
    if estimate(index, current_program().sizes.examples) < 0:
        rely_on(-index, at_least=1)
        return index + length
    rely_on(index, at_least=0)
    return index
