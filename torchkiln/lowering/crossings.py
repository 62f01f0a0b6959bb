"""Tensors cross into and out of branches and loops as finished buffers.

Left as tensors, IREE loses their offsets, copies a scan's outputs at every turn, and crashes on
some while loops.
"""

from torch_mlir import ir

from torchkiln.dialect.control import STACKS
from torchkiln.ir.builder import create, parse_type, segments, value_of
from torchkiln.ir.index import index_value
from torchkiln.ir.program import Program, blocks_of, ops_in
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.bridge import Sizes


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _export_operands(op: ir.Operation, fresh: int = 0) -> None:
    """The last `fresh` of them get memory of their own instead, with nothing in it."""
    for position, value in enumerate(op.operands):
        if not _is_tensor(value):
            continue
        axes = (axis for axis in range(value.type.rank) if value.type.is_dynamic_dim(axis))
        with ir.InsertionPoint(op), op.location:
            index = parse_type("index")
            sizes = [value_of("tensor.dim", [value, index_value(axis)], index) for axis in axes]
            if position >= len(op.operands) - fresh:
                value = value_of("flow.tensor.alloca", sizes, value.type)
            op.operands[position] = value_of(
                "hal.tensor.export", [value, *sizes], _buffer(), source_encoding=value.type
            )


def _buffer() -> ir.Type:
    return parse_type("!hal.buffer_view")


def _import_each(values: list[ir.Value], owned: int = 0) -> None:
    """The last `owned` of them may be written in place."""
    for position, value in enumerate(values):
        if not _is_tensor(value):
            continue
        type, users = value.type, [use.owner.operation for use in value.uses]
        value.set_type(_buffer())
        consume = {"consume": ir.UnitAttr.get()} if position >= len(values) - owned else {}
        for bridge in (x for x in users if x.name == "torch_c.from_builtin_tensor"):
            with ir.InsertionPoint(bridge), bridge.location:
                sizes = Sizes().dynamic(Tensor(bridge.result).shape)
                bridge.operands[0] = create(
                    "hal.tensor.import",
                    [value, *sizes],
                    [type],
                    target_encoding=type,
                    operandSegmentSizes=segments(1, len(sizes), 0, 0),
                    **consume,
                ).result


def pass_as_buffers(program: Program) -> None:
    for op in filter(blocks_of, program.statements):
        stacks = op.attributes[STACKS].value if STACKS in op.attributes else 0
        _export_operands(op, stacks)
        _import_each(list(op.results))
        for block in blocks_of(op):
            _import_each(list(block.arguments), stacks)
            _export_operands(ops_in(block)[-1])
