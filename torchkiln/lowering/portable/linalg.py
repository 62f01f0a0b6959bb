"""Building `linalg.generic` ops."""

from collections.abc import Callable, Collection, Sequence

from torch_mlir import ir

from torchkiln.dialect.regions import build_scalar
from torchkiln.dialect.scalar import SSA, Scalar, walk
from torchkiln.ir.builder import create, scalar_constant, scalar_type, segments
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.host.shape_materialization import Sizes

# A tensor, and for each of its axes the loop or the affine expression that indexes it.
Access = tuple[ir.Value, Sequence[int | ir.AffineExpr]]


def loop(position: int) -> ir.AffineExpr:
    return ir.AffineDimExpr.get(position)


def generic(
    loops: int,
    reduced: Collection[int],
    inputs: Sequence[Access],
    outputs: Sequence[Access],
    body: Callable[[list[ir.Value]], Sequence[ir.Value]],
) -> list[ir.Value]:
    accesses = [*inputs, *outputs]
    maps = [
        ir.AffineMap.get(loops, 0, [loop(at) if isinstance(at, int) else at for at in axes])
        for _, axes in accesses
    ]
    kinds = ("reduction" if position in reduced else "parallel" for position in range(loops))
    op = create(
        "linalg.generic",
        [value for value, _ in accesses],
        [value.type for value, _ in outputs],
        1,
        indexing_maps=[ir.AffineMapAttr.get(each) for each in maps],
        iterator_types=[ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds],
        operandSegmentSizes=segments(len(inputs), len(outputs)),
    )
    block = op.regions[0].blocks.append(*(value.type.element_type for value, _ in accesses))
    with ir.InsertionPoint(block):
        create("linalg.yield", body(list(block.arguments)))
    return list(op.results)


def filled(sizes: Sizes, type: TensorType, number: float) -> ir.Value:
    element = scalar_type(type.dtype)
    operands = [scalar_constant(number, element), sizes.empty(type)]
    op = create("linalg.fill", operands, [type.builtin], 1, operandSegmentSizes=segments(1, 1))
    block = op.regions[0].blocks.append(element, element)
    with ir.InsertionPoint(block):
        create("linalg.yield", [block.arguments[0]])
    return op.result


def evaluate(
    roots: Sequence[Scalar],
    known: dict[Scalar, ir.Value],
    resolve: Callable[[Scalar, list[ir.Value]], ir.Value | None] = lambda node, operands: None,
) -> list[ir.Value]:
    """Inserts the scalar ops of a formula. `resolve` supplies the leaves that `known` lacks."""
    values = dict(known)
    for node in walk(roots, stop=known.__contains__):
        if node.op == SSA:
            values[node] = node.detail
        elif node not in values:
            operands = [values[operand] for operand in node.operands]
            value = resolve(node, operands)
            values[node] = (
                value
                if value is not None
                else build_scalar(node, operands, scalar_type(node.dtype))
            )
    return [values[root] for root in roots]
