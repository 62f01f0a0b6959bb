"""What is left once the ops are lowered: weights, sizes and function signatures."""

from collections.abc import Sequence

import numpy as np
from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.signature import Signature
from torchkiln.ir.builder import create, value_of
from torchkiln.ir.constants import LITERAL, WEIGHT, array_of, weight_name
from torchkiln.ir.index import to_integer
from torchkiln.ir.locations import at_line, source_line
from torchkiln.ir.program import Program, body_of, ops_in, update_function_type
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import SHAPES, Tensor, results_of
from torchkiln.ir.torch_ops import SIZE, decode
from torchkiln.lowering.bridge import Sizes, from_builtin, to_builtin

PARAMETER_SCOPE = "kiln"
_MOST_INLINE_BYTES = 256


def _lower_size(op: ir.Operation) -> None:
    size = decode(op.result)
    if not isinstance(size, Size):
        raise KilnError(
            f"cannot pass the number {size.text} to the op{at_line(source_line(op.location))}."
        )
    op.result.replace_all_uses_with(
        value_of("torch_c.from_i64", [to_integer(Sizes()(size))], op.result.type)
    )


def _raw(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class _Globals:
    """One `util.global` for each weight, so that all entry points share it."""

    def __init__(self, program: Program, external: bool) -> None:
        self._module, self._external = program.module, external
        self._defined: set[str] = set()
        self.parameters: dict[str, np.ndarray] = {}

    def load(self, tensor: Tensor) -> ir.Value:
        array, name, type = array_of(tensor), weight_name(tensor), tensor.type.builtin
        assert array is not None
        if array.size == 0:
            return Sizes().empty(tensor.type)
        # IREE inlines a small constant into its dispatch, and there it mishandles a bf16 resource.
        if name is None or array.dtype == bool or array.nbytes <= _MOST_INLINE_BYTES:
            bits = np.ascontiguousarray(
                array if array.dtype == bool else array.view(f"i{array.itemsize}")
            )
            return value_of(
                "arith.constant", [], type, value=ir.DenseElementsAttr.get(bits, type=type)
            )
        if name not in self._defined:
            self._defined.add(name)
            if self._external:
                self.parameters[name] = _raw(array)
                initial = ir.Attribute.parse(
                    f'#flow.parameter.named<"{PARAMETER_SCOPE}"::"{name}"> : {type}'
                )
            else:
                initial = ir.DenseResourceElementsAttr.get_from_buffer(
                    _raw(array), name, type, array.itemsize
                )
            with ir.InsertionPoint.at_block_begin(self._module.body):
                create(
                    "util.global",
                    sym_name=name,
                    sym_visibility="private",
                    type=type,
                    initial_value=initial,
                )
        reference = {"global": ir.FlatSymbolRefAttr.get(name), "is_immutable": ir.UnitAttr.get()}
        return value_of("util.global.load", [], type, **reference)


def finalize(
    program: Program, signatures: Sequence[Signature], external: bool
) -> dict[str, np.ndarray]:
    """Leave nothing of ours in the module. Returns the weights that it expects from outside."""
    weights = _Globals(program, external)
    for function, signature in zip(program.functions, signatures):
        block = body_of(function)
        for op in ops_in(block):
            # torch-mlir folds a torch op's literal operands, and needs some to be literals.
            ours = op.name == WEIGHT or (op.name == LITERAL and _only_bridged(op))
            if ours or op.name == SIZE:
                with ir.InsertionPoint(op), op.location:
                    if op.name == SIZE:
                        _lower_size(op)
                    else:
                        (old,) = results_of(op)
                        old.value.replace_all_uses_with(
                            from_builtin(weights.load(old), old.type).value
                        )
                op.erase()
        _use_builtin_signature(function, signature)
        for op in [function, *ops_in(block)]:
            if SHAPES in op.attributes:
                del op.attributes[SHAPES]
    return weights.parameters


def _only_bridged(op: ir.Operation) -> bool:
    return all(
        reader.name.startswith(("torch_c.", "func.")) for reader in results_of(op)[0].readers
    )


def _use_builtin_signature(function: ir.Operation, signature: Signature) -> None:
    block = body_of(function)
    terminator = ops_in(block)[-1]
    with ir.InsertionPoint(terminator):
        for position, value in enumerate(terminator.operands):
            terminator.operands[position] = to_builtin(Tensor(value))
    with ir.InsertionPoint.at_block_begin(block):
        for argument, type in [(x, Tensor(x).type) for x in block.arguments]:
            bridged = create("torch_c.from_builtin_tensor", [argument], [type.torch])
            argument.replace_all_uses_except(bridged.result, bridged)
            argument.set_type(type.builtin)
    # Without `consume`, IREE would copy the argument before writing to it.
    consumed = [False] * len(signature.inputs) + [
        i in signature.overwritten_state for i in signature.state
    ]
    marks = [{"iree.abi.consume": ir.UnitAttr.get()} if flag else {} for flag in consumed]
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(mark) for mark in marks])
    # Export has proved that a dynamic size never broadcasts.
    function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
    update_function_type(function)
