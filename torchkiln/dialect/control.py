"""Builders for branches and loops over tensors. The host runs them, and dispatches their bodies."""

from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import scf

from torchkiln.dialect import build, scalar
from torchkiln.dialect.movement import Scatter
from torchkiln.dialect.scalar import Scalar
from torchkiln.dialect.unbacked import unbacked_size
from torchkiln.ir.builder import create, parse_type, to_attribute, value_of
from torchkiln.ir.index import RuntimeIndex, index_value, is_less
from torchkiln.ir.locations import current_line
from torchkiln.ir.sizes import Size, product
from torchkiln.ir.tensor import Tensor, TensorType, from_builtin, to_builtin
from torchkiln.ir.torch_ops import LET, SIZE
from torchkiln.ir.unbacked import is_awaited, new_size, note_definition

Tensors = Sequence[Tensor]
# On a loop: how many of its last values it fills row by row, and never reads.
STACKS = "kiln.stacks"


def _on_host(size: Size) -> ir.Value:
    if isinstance(size, int):
        return index_value(size)
    return value_of(SIZE, [], parse_type("index"), expression=str(size))


def _let(size: Size, index: ir.Value, most: Size | None = None) -> None:
    create(LET, [index], [], symbol=str(size))
    note_definition(size, most)


def _decided(condition: Scalar) -> ir.Value:
    return is_less(0, RuntimeIndex(_on_host(unbacked_size("a condition", condition, most=1))))


def _passed(tensors: Tensors, types: Sequence[TensorType]) -> list[ir.Value]:
    """Casts tensors to the types that a branch returns: one side may know a size to be static."""
    pairs = zip(map(to_builtin, tensors), (type.builtin for type in types), strict=True)
    return [x if x.type == type else value_of("tensor.cast", [x], type) for x, type in pairs]


def _received(values: Sequence[ir.Value], types: Sequence[TensorType]) -> list[Tensor]:
    return [from_builtin(value, type) for value, type in zip(values, types)]


def branch(
    condition: Scalar, sides: Sequence[Callable[[], Tensors]], types: Sequence[TensorType]
) -> list[Tensor]:
    """Builds a branch that runs the first side if `condition` holds, and otherwise the second.

    Where the sides differ in a size, `types` have a new symbol, which this defines.
    """
    places = {
        size: (position, axis)
        for position, type in enumerate(types)
        for axis, size in enumerate(type.shape)
        if is_awaited(size)
    }
    results = [type.builtin for type in types] + [parse_type("index")] * len(places)
    op = scf.IfOp(_decided(condition), results, has_else=True)
    for block, side in zip((op.then_block, op.else_block), sides):
        with ir.InsertionPoint(block):
            tensors = side()
            sizes = [_on_host(tensors[position].shape[axis]) for position, axis in places.values()]
            scf.yield_(_passed(tensors, types) + sizes)
    for size, index in zip(places, list(op.results)[len(types) :]):
        _let(size, index)
    return _received(list(op.results), types)


def repeat_while(
    test: Callable[[Tensors], Scalar], body: Callable[[Tensors], Tensors], carried: Tensors
) -> list[Tensor]:
    types = [tensor.type for tensor in carried]
    builtin = [type.builtin for type in types]
    op = scf.WhileOp(builtin, _passed(carried, types))
    with ir.InsertionPoint(before := op.before.blocks.append(*builtin)):
        values = list(before.arguments)
        scf.condition(_decided(test(_received(values, types))), values)
    with ir.InsertionPoint(after := op.after.blocks.append(*builtin)):
        scf.yield_(_passed(body(_received(list(after.arguments), types)), types))
    return _received(list(op.results), types)


def repeat(
    count: Size, body: Callable[[Size, Tensors], Tensors], carried: Tensors, stacks: int = 0
) -> list[Tensor]:
    """Builds a loop of `count` iterations. `body` gets the number of its iteration as a size."""
    types = [tensor.type for tensor in carried]
    op = scf.ForOp(*map(_on_host, (0, count, 1)), _passed(carried, types))
    op.attributes[STACKS] = to_attribute(stacks)
    with ir.InsertionPoint(op.body):
        number, *values = op.body.arguments
        _let(turn := new_size(f"the turn of the loop{current_line()}"), number, count)
        scf.yield_(_passed(body(turn, _received(values, types)), types))
    return _received(list(op.results), types)


def scan(
    step: Callable[[Tensors, Tensors], Tensors],
    carried: Tensors,
    inputs: Tensors,
    outputs: Sequence[TensorType],
    *,
    backwards: bool = False,
) -> list[Tensor]:
    """Builds a loop over the rows of `inputs`.

    `step` takes the carried tensors and a row of each input. It returns the tensors to carry on,
    then a row of each output. This function returns the last carried tensors, then the whole
    outputs.
    """
    count = inputs[0].shape[0]

    def turn(number: Size, values: Tensors) -> Tensors:
        row = count - 1 - number if backwards else number
        rows = [build.reshape(build.narrow(x, 0, row, 1), x.shape[1:]) for x in inputs]
        made = step(values[: len(carried)], rows)
        stacks = list(zip(values, made))[len(carried) :]
        return [*made[: len(carried)], *(_with_row(stack, row, new) for stack, new in stacks)]

    stacks = [
        build.compute((count, product(type.shape[1:])), scalar.number(0, type.dtype))
        for type in outputs
    ]
    results = repeat(count, turn, [*carried, *stacks], len(stacks))
    stacked = zip(results[len(carried) :], outputs)
    return [*results[: len(carried)], *(build.reshape(x, type.shape) for x, type in stacked)]


def _with_row(stack: Tensor, row: Size, values: Tensor) -> Tensor:
    return Scatter(
        destination=stack,
        rows=build.compute((1,), scalar.size(row)),
        updates=build.reshape(values, (1, stack.shape[1])),
        distinct=True,
        types=(stack.type,),
    ).emit()
