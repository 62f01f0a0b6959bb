"""The last step before IREE: lowering weights, sizes and function signatures."""

import math
from collections.abc import Mapping

import numpy as np
from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.signature import Signature
from torchkiln.ir.builder import create, parse_type, value_of
from torchkiln.ir.constants import LITERAL, WEIGHT
from torchkiln.ir.index import index_value, to_integer
from torchkiln.ir.locations import at_line, source_line
from torchkiln.ir.program import Program, blocks_of, body_of, ops_in, update_function_type
from torchkiln.ir.rewrite import erase, remove_dead_code
from torchkiln.ir.sizes import Size, parse_size
from torchkiln.ir.tensor import SHAPES, Tensor, defining_op, from_builtin, results_of, to_builtin
from torchkiln.ir.torch_ops import LET, SIZE, decode
from torchkiln.lowering.host.builtin_views import VIEWS, readers_of
from torchkiln.lowering.host.control_flow_bufferization import pass_as_buffers, through_buffer
from torchkiln.lowering.host.entry_checks import check_inputs
from torchkiln.lowering.host.globals import Detached, Globals
from torchkiln.lowering.host.hoisting import hoist_constants
from torchkiln.lowering.host.shape_materialization import AT_START, DISPATCH, WORKLOAD, Sizes
from torchkiln.lowering.host.signal_poll import poll_in_loops

# The ops that IREE makes no kernel for.
_HOST_OPS = (
    "arith.",
    "cf.assert",
    "func.",
    "tensor.dim",
    "tensor.empty",
    "util.",
    *VIEWS,
)


def _lower_size(op: ir.Operation) -> ir.Value:
    if op.result.type == parse_type("index"):
        return index_value(Sizes()(parse_size(op.attributes["expression"].value)))
    size = decode(op.result)
    if not isinstance(size, Size):
        raise KilnError(
            f"cannot pass the number {size.text} to the op{at_line(source_line(op.location))}."
        )
    return value_of("torch_c.from_i64", [to_integer(Sizes()(size))], op.result.type)


def finalize(
    program: Program,
    *,
    external: bool,
    hoists: bool = False,
    lent: Mapping[str, np.ndarray] | None = None,
) -> Detached:
    """Lowers all that is still ours in the module, and returns the weights, which leave it."""
    constants = Globals(program, external=external, lent=lent)
    for function, signature in program.entry_points:
        check_inputs(function, signature)
    for op in program.statements:
        # torch-mlir folds a torch op's literal operands, and needs some to be literals.
        is_constant = op.name == WEIGHT or (op.name == LITERAL and _only_bridged(op))
        if is_constant or op.name == SIZE or AT_START in op.attributes:
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(_lowered(op, constants))
            erase(op)
    if hoists:
        hoist_constants(program, constants)
    _keep_destinations_apart(program)
    pass_as_buffers(program)
    for op in [op for op in program.statements if op.name == LET]:
        erase(op)
    remove_dead_code(program)
    for function, signature in program.entry_points:
        _use_builtin_signature(function, signature)
    for op in [*program.functions, *program.statements]:
        if SHAPES in op.attributes:
            del op.attributes[SHAPES]
    _keep_work_behind_checks(program)
    poll_in_loops(program)
    return constants.detached


def _keep_destinations_apart(program: Program) -> None:
    """Gives each dispatch whose result is overwritten its own tag, so that IREE merges no twin.

    It merges equal dispatches after it has placed its own copies, and the twin may be the very copy
    that protects an operand from the write.
    """
    for number, op in enumerate((x for x in program.statements if x.name == DISPATCH), 1):
        places = (x.value for x in op.attributes["tied_operands"])
        for operand in (op.operands[WORKLOAD + place] for place in places if place >= 0):
            source = defining_op(operand)
            while source is not None and source.name.startswith(VIEWS):
                source = defining_op(source.operands[0])
            if source is not None and source.name == DISPATCH:
                with ir.InsertionPoint(source):
                    source.operands[WORKLOAD - 1] = index_value(number)


def _keep_work_behind_checks(program: Program) -> None:
    """Stops IREE from fusing a linalg op with a reader that comes after an assertion.

    It would move that reader up, with all that it needs, and so run it on unchecked sizes.
    """
    checks = [op for op in program.statements if op.name == "cf.assert"]
    for op in [
        op for op in program.statements if op.name in ("linalg.generic", "iree_linalg_ext.scatter")
    ]:
        later = (x for x in checks if x.block == op.block and op.is_before_in_block(x))
        if (check := next(later, None)) is None:
            continue
        for result in op.results:
            if any(x.block == op.block and check.is_before_in_block(x) for x in readers_of(result)):
                uses = [(use.owner, use.operand_number) for use in result.uses]
                with ir.InsertionPoint.after(op), op.location:
                    hidden = through_buffer(result)
                for reader, position in uses:
                    reader.operands[position] = hidden


def _lowered(op: ir.Operation, constants: Globals) -> ir.Value:
    if op.name == SIZE:
        return _lower_size(op)
    if op.name == DISPATCH:
        type = op.result.type
        return constants.prepare(op, math.prod(type.shape) * type.element_type.width // 8)
    (old,) = results_of(op)
    return from_builtin(constants.load(old), old.type).value


def is_all_ours(program: Program) -> bool:
    return all(op.name == DISPATCH or op.name.startswith(_HOST_OPS) for op in program.statements)


def has_irees_kernels(program: Program) -> bool:
    """Returns whether IREE may generate kernels of its own."""
    ours = (DISPATCH, "scf.", "hal.", "tensor.cast", *_HOST_OPS)
    return not all(
        x.name.startswith(ours) or x.name == "tensor.extract" for x in program.statements
    )


def may_hoist(program: Program, weights: Detached) -> bool:
    """Returns whether IREE may move work on constants to the module's start.

    It confuses the results of an op that has several, if it moves that op.
    """
    constants: set[ir.Value] = set()
    for op in program.statements:
        if all(operand in constants for operand in op.operands) and not blocks_of(op):
            if len(op.results) > 1:
                return False
            constants.update(op.results)
    return not weights.prepared_bytes  # Contexts share that memory, so IREE may add nothing.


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
