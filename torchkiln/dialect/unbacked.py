"""Builders for data-dependent (unbacked) sizes, and for the conditions that they must meet."""

from torch_mlir import ir

from torchkiln.common.dtypes import F32, I64
from torchkiln.dialect import build, scalar
from torchkiln.dialect.host import Define, Require
from torchkiln.dialect.numbers import formula_of
from torchkiln.dialect.scalar import LOOKUP, READ, Scalar, contains, read, walk
from torchkiln.ir.locations import at_line, current_line, source_line
from torchkiln.ir.program import current_program
from torchkiln.ir.ranges import range_of
from torchkiln.ir.sizes import Size
from torchkiln.ir.torch_ops import Computed
from torchkiln.ir.unbacked import (
    LEAST,
    depends_on_values,
    is_awaited,
    new_size,
    note_definition,
    origins_of,
)


def _for_host(value: Scalar) -> Scalar:
    """Makes a value that the host can compute.

    All but integer arithmetic on sizes goes to a kernel.
    """
    if contains([value], READ, LOOKUP) or any(x.dtype.is_float for x in walk([value])):
        return read(build.compute((), value.to(I64), "size")).to(value.dtype)
    return value


def require(holds: Scalar, message: str) -> None:
    if holds.op != scalar.CONSTANT or not holds.detail:
        Require(holds=_for_host(holds), message=message, types=()).emit_all()


def require_guard(condition: str, source: str | None) -> None:
    """Ends the call unless `condition`, an expression in size symbols, holds."""
    needs = f"the model needs {condition}{at_line(source)}"
    holds = formula_of(Computed(condition, False, {}), F32)
    require(holds, f"{needs}, where {' and '.join(origins_of(condition))}")


def rely_on(size: Size, *, at_least: int) -> None:
    """Adds a guard that refuses the calls in which `size` is less than `at_least`."""
    if not isinstance(size, int) and range_of(size).low < at_least:
        guard = f"{size} >= {at_least}", source_line(ir.Location.current)
        if depends_on_values(size):
            require_guard(*guard)
        else:
            current_program().sizes.assumed.append(guard)


def settle(size: Size, value: Scalar, *, most: Size | None = None) -> None:
    """Defines `size` as `value` if it is a new symbol.

    Otherwise the call fails unless they are equal.
    """
    if not is_awaited(size):
        message = f"the op{current_line()} finds another size than the model needs"
        require(value.to(I64).equals(size), message + f", {size}" * isinstance(size, int))
        return
    program, own = current_program(), scalar.size(size)
    (low, high), origin = program.sizes.ranges[str(size)], program.sizes.unbacked[str(size)].origin
    Define(size=size, value=_for_host(value.to(I64)), types=()).emit_all()
    if low > LEAST:
        require(own >= low, f"{origin} must be at least {low}")
    if high is not None:
        require(own <= high, f"{origin} must be at most {high}")
    note_definition(size, most)


def unbacked_size(what: str, value: Scalar, *, most: Size | None = None) -> Size:
    """Returns a new unbacked size that has this value."""
    settle(size := new_size(f"{what}{current_line()}"), value, most=most)
    return size
