"""Shape materialization: symbolic sizes as the `index` values that IREE takes."""

from collections.abc import Sequence

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.ir.builder import parse_type, segments, value_of
from torchkiln.ir.index import Index, RuntimeIndex, index_value, materialize
from torchkiln.ir.program import body_of, current_program, function_of
from torchkiln.ir.sizes import Size, divide_exactly, symbol
from torchkiln.ir.tensor import Tensor, TensorType, to_builtin

DISPATCH = "flow.dispatch"
WORKLOAD = 2  # The first operands of a dispatch: its number of workgroups, and a tag.
AT_START = "kiln.at_start"  # Marks a dispatch that is to run once, when the module starts.


class Sizes:
    """Computes sizes from the arguments that have them, at the op being lowered."""

    def __init__(self) -> None:
        self._place = ir.InsertionPoint.current
        self._known: dict[Size, Index] = {}

    def __call__(self, size: Size) -> Index:
        if size not in self._known:
            with self._place:
                self._known[size] = materialize(size, self._symbol)
        return self._known[size]

    def dynamic(self, shape: Sequence[Size]) -> list[ir.Value]:
        return [index_value(self(size)) for size in shape if not isinstance(size, int)]

    def _symbol(self, name: str) -> Index:
        wanted = symbol(name)
        if wanted in self._known:
            return self._known[wanted]
        if defined := current_program().sizes.unbacked.get(name):
            if defined.index is None:
                raise KilnError(f"cannot compute {defined.origin}.")
            return RuntimeIndex(defined.index)
        function = function_of(self._place.block.owner.operation)
        for argument in map(Tensor, body_of(function).arguments):
            for axis, size in enumerate(argument.shape):
                offset = 0 if isinstance(size, int) else dict(size.terms).get((), 0)
                scale = divide_exactly(size - offset, wanted)
                if isinstance(scale, int) and scale:
                    operands = [to_builtin(argument), index_value(axis)]
                    extent = RuntimeIndex(value_of("tensor.dim", operands, parse_type("index")))
                    found = (extent - offset) // scale if scale > 0 else (offset - extent) // -scale
                    return self._known.setdefault(wanted, found)
        raise KilnError(f"the dynamic size {name} is not the size of any input.")

    def reshape(self, value: ir.Value, old: TensorType, new: TensorType) -> ir.Value:
        """Returns the same memory under another shape."""
        if old.shape == new.shape:
            return value
        before, after = self.dynamic(old.shape), self.dynamic(new.shape)
        counts = segments(1, len(before), len(after))
        operands = [value, *before, *after]
        return value_of("flow.tensor.reshape", operands, new.builtin, operandSegmentSizes=counts)

    def empty(self, type: TensorType) -> ir.Value:
        return value_of("tensor.empty", self.dynamic(type.shape), type.builtin)
