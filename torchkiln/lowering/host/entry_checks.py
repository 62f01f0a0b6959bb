"""Assertions on the shapes of an entry point's inputs. IREE itself checks only the static sizes."""

from torch_mlir import ir
from torch_mlir.dialects import arith

from torchkiln.common.shapes import describe_range, in_users_terms
from torchkiln.common.signature import Signature
from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.index import RuntimeIndex, index_value, is_equal, is_less
from torchkiln.ir.program import body_of
from torchkiln.ir.tensor import Tensor, to_builtin
from torchkiln.lowering.host.ops import assert_that
from torchkiln.lowering.host.shape_materialization import Sizes


def _extent(x: Tensor, axis: int) -> RuntimeIndex:
    operands = [to_builtin(x), index_value(axis)]
    return RuntimeIndex(value_of("tensor.dim", operands, parse_type("index")))


def check_inputs(function: ir.Operation, signature: Signature) -> None:
    block = body_of(function)
    symbols = {(x.input, x.axis): x for x in signature.symbols}
    inputs = list(map(Tensor, block.arguments))[: len(signature.inputs)]
    axes = [
        (position, axis)
        for position, x in enumerate(inputs)
        for axis, size in enumerate(x.shape)
        if not isinstance(size, int)
    ]
    with ir.InsertionPoint(block.operations[0]):
        # Last first: IREE takes an extent to be what a dispatch says, if that is known by then.
        extents = {(i, axis): _extent(inputs[i], axis) for i, axis in reversed(axes)}
        sizes = Sizes()
        for position, axis in axes:
            given, size = extents[position, axis], inputs[position].shape[axis]
            must = f"axis {axis} of input '{signature.inputs[position].name}' must"
            if symbol := symbols.get((position, axis)):
                low, high = symbol.extents
                holds = is_less(low - 1, given)
                holds = holds if high is None else arith.andi(holds, is_less(given, high + 1))
                assert_that(holds, f"{must} be {describe_range(symbol)} long")
            if not (symbol and abs(symbol.scale) == 1):
                wanted = f"{must} equal {in_users_terms(signature, str(size))}"
                assert_that(is_equal(given, sizes(size)), wanted)
