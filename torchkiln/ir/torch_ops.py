"""Reading ops of the torch dialect as Python calls."""

from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from torchkiln.common.expressions import symbols_in
from torchkiln.ir.sizes import parse_size
from torchkiln.ir.tensor import Tensor, defining_op, is_tensor

SIZE = "kiln.size"
LET = "kiln.let"  # Gives a symbol the value of an `index` on the host.
KEEP = "kiln.keep"  # A torch operator that holds a result until its op has been raised.


class Opaque:
    """An operand that is neither a tensor nor known from constants and sizes."""


@dataclass(frozen=True)
class Computed:
    """A number that is no size: `1/sqrt(s0)`, or one that comes from `tensor.item()`."""

    text: str
    is_float: bool
    items: dict[str, Tensor]


def item_symbols(text: str) -> list[str]:
    """Returns the symbols that stand for `tensor.item()`, in the order of `kiln.size`'s
    operands.
    """
    return sorted(name for name in symbols_in(text) if name.startswith("item"))


def op_name(op: ir.Operation) -> str:
    """Returns `aten.add.Tensor` for a torch op, registered or not; the full name for any other."""
    name = op.attributes["name"].value if op.name == "torch.operator" else op.name
    return name.removeprefix("torch.")


def decode(value: ir.Value) -> Any:
    """Returns a tensor, number, size, string, None, or a list of these."""
    if (op := defining_op(value)) is None:
        return Tensor(value) if is_tensor(value) else Opaque()
    match op.name:
        case "torch.constant.none":
            return None
        case "torch.constant.bool":
            return bool(op.attributes["value"].value)
        case name if name.startswith("torch.constant."):
            return op.attributes["value"].value
        case "torch.prim.ListConstruct":
            return [decode(item) for item in op.operands]
        case "torch.prim.NumToTensor.Scalar" | "torch.aten.Int.bool" | "torch.aten.Float.bool":
            # The importer wraps a Python number that stands where the schema has another type.
            return decode(op.operands[0])
        case name if name == SIZE:
            text = op.attributes["expression"].value
            if str(value.type) == "!torch.int" and not len(op.operands):
                return parse_size(text)
            items = dict(
                zip(item_symbols(text), decode(op.operands[0]) if len(op.operands) else ())
            )
            return Computed(text, str(value.type) == "!torch.float", items)
    return Tensor(value) if is_tensor(value) else Opaque()


def arguments_of(op: ir.Operation) -> list[Any]:
    return [decode(value) for value in op.operands]


def called(tensor: Any, *names: str) -> list[Any] | None:
    """Returns the arguments of the torch op that made `tensor`, if it is one of `names`."""
    if isinstance(tensor, Tensor) and tensor.op is not None and op_name(tensor.op) in names:
        return arguments_of(tensor.op)
    return None
