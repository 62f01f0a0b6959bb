"""Control-flow bufferization: tensors enter and leave branches and loops as finished buffers.

Left as tensors, IREE loses their offsets, copies a scan's outputs at every turn, and crashes on
some while loops. It also lets a body start before the tensors that it captures are written.
"""

from torch_mlir import ir

from torchkiln.dialect.control import STACKS
from torchkiln.ir.builder import create, parse_type, segments, value_of
from torchkiln.ir.constants import LITERAL
from torchkiln.ir.index import index_value
from torchkiln.ir.program import Program, blocks_of, ops_in, statements_in
from torchkiln.ir.tensor import Tensor, block_of, defining_op, from_builtin, to_builtin
from torchkiln.lowering.host.shape_materialization import Sizes

_VIEWS = ("torch_c.", "flow.tensor.reshape", "tensor.cast", "tensor.collapse_", "tensor.expand_")
_FINISHED = ("arith.constant", "scf.", "tensor.empty", "util.global.load", LITERAL)


def _is_builtin_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _sizes_of(value: ir.Value) -> list[ir.Value]:
    axes = (axis for axis in range(value.type.rank) if value.type.is_dynamic_dim(axis))
    index = parse_type("index")
    return [value_of("tensor.dim", [value, index_value(axis)], index) for axis in axes]


def _exported(value: ir.Value, *, is_fresh: bool = False) -> ir.Value:
    """Exports a tensor as a buffer, which the host waits for.

    A fresh one is only memory of its size.
    """
    sizes = _sizes_of(value)
    if is_fresh:
        value = value_of("flow.tensor.alloca", sizes, value.type)
    buffer = value_of("hal.tensor.export", [value, *sizes], _buffer(), source_encoding=value.type)
    # Without the barrier, IREE folds an import of it away. Or, if a loop starts from a constant, it
    # takes what every turn imports for a constant, and leaves that uninitialized.
    return value_of("util.optimization_barrier", [buffer], _buffer())


def _imported(
    buffer: ir.Value, type: ir.Type, sizes: list[ir.Value], *, is_owned: bool = False
) -> ir.Value:
    return create(
        "hal.tensor.import",
        [buffer, *sizes],
        [type],
        target_encoding=type,
        operandSegmentSizes=segments(1, len(sizes), 0, 0),
        **({"consume": ir.UnitAttr.get()} if is_owned else {}),
    ).result


def _export_operands(op: ir.Operation, fresh: int = 0) -> None:
    """Exports an op's operands. The last `fresh` of them get memory of their own."""
    for position, value in enumerate(op.operands):
        if _is_builtin_tensor(value):
            with ir.InsertionPoint(op), op.location:
                is_fresh = position >= len(op.operands) - fresh
                op.operands[position] = _exported(value, is_fresh=is_fresh)


def _may_be_unfinished(value: ir.Value) -> bool:
    op = defining_op(value)
    if op is None or not (
        _is_builtin_tensor(value) or str(value.type).startswith("!torch.vtensor")
    ):
        return False
    if op.name.startswith(_VIEWS):
        return _may_be_unfinished(op.operands[0])
    return not op.name.startswith(_FINISHED)


def through_buffer(value: ir.Value) -> ir.Value:
    """Returns the same tensor, finished, and with nothing that IREE can trace to its producer."""
    if not _is_builtin_tensor(value):
        return from_builtin(through_buffer(to_builtin(Tensor(value))), Tensor(value).type).value
    return _imported(_exported(value), value.type, _sizes_of(value))


def _wait_for_captures(op: ir.Operation) -> None:
    finished: dict[ir.Value, ir.Value] = {}
    for reader in [x for block in blocks_of(op) for x in statements_in(block)]:
        for position, value in enumerate(reader.operands):
            if block_of(value) == op.block and _may_be_unfinished(value):
                if value not in finished:
                    with ir.InsertionPoint(op), op.location:
                        finished[value] = through_buffer(value)
                reader.operands[position] = finished[value]


def _buffer() -> ir.Type:
    return parse_type("!hal.buffer_view")


def _import_each(values: list[ir.Value], owned: int = 0) -> None:
    """Imports buffers as tensors. The last `owned` of them may be written in place."""
    for position, value in enumerate(values):
        if not _is_builtin_tensor(value):
            continue
        type, users = value.type, [use.owner.operation for use in value.uses]
        value.set_type(_buffer())
        is_owned = position >= len(values) - owned
        for bridge in (x for x in users if x.name == "torch_c.from_builtin_tensor"):
            with ir.InsertionPoint(bridge), bridge.location:
                sizes = Sizes().dynamic(Tensor(bridge.result).shape)
                bridge.operands[0] = _imported(value, type, sizes, is_owned=is_owned)


def pass_as_buffers(program: Program) -> None:
    holders = list(filter(blocks_of, program.statements))
    for op in holders:
        _wait_for_captures(op)
    for op in holders:
        stacks = op.attributes[STACKS].value if STACKS in op.attributes else 0
        _export_operands(op, stacks)
        _import_each(list(op.results))
        for block in blocks_of(op):
            _import_each(list(block.arguments), stacks)
            _export_operands(ops_in(block)[-1])
