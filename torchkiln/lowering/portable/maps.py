"""`kiln.map` as one `linalg.generic` for each reduction, and one for the results."""

import contextlib
from collections.abc import Iterator, Sequence

from torch_mlir import ir

from torchkiln.common.dtypes import I64
from torchkiln.dialect import Map, build, scalar
from torchkiln.dialect.scalar import INDEX, LOOKUP, READ, REDUCE, SSA, Scalar, select, walk
from torchkiln.ir.builder import create, parse_type, scalar_type, segments, value_of
from torchkiln.ir.index import RuntimeIndex, to_index, to_integer
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Shape, Size, static
from torchkiln.ir.tensor import Tensor, TensorType, from_builtin, to_builtin
from torchkiln.ir.torch_ops import SIZE
from torchkiln.lowering.host.shape_materialization import Sizes
from torchkiln.lowering.portable.linalg import Access, evaluate, filled, generic

PASS = Pass("lower-maps", "Lower kiln.map to linalg, in one dispatch region if it normalizes")


def _shape_as_read(table: Tensor) -> Shape:
    return table.shape if static(table.shape) is not None else (table.type.count,)


class _Lowering:
    def __init__(self, op: Map) -> None:
        self.op, self.sizes = op, Sizes()
        self.loops = [axis for axis, size in enumerate(op.shape) if size != 1]
        self.kept = [axis for axis in self.loops if axis not in op.axes]
        self.accs: dict[Scalar, ir.Value] = {}
        self._tables = {x: self._table(x) for x in scalar.tensors_in(op.body, LOOKUP)}
        self._reads = {x: self._squeezed(x) for x in scalar.tensors_in(op.body, READ)}

    def _table(self, tensor: Tensor) -> ir.Value:
        """Flattens a table that may be empty, since IREE's gather divides by its inner sizes."""
        shape = _shape_as_read(tensor)
        return self.sizes.reshape(to_builtin(tensor), tensor.type, tensor.type.with_shape(shape))

    def _squeezed(self, tensor: Tensor) -> tuple[ir.Value, list[int]]:
        """Drops a tensor's unit axes, since IREE fuses only maps that are plain projections."""
        first = len(self.op.shape) - tensor.rank
        axes = [first + axis for axis, size in enumerate(tensor.shape) if size != 1]
        return to_builtin(build.reshape(tensor, (size for size in tensor.shape if size != 1))), axes

    def type_over(self, axes: Sequence[int], value: Scalar) -> TensorType:
        return TensorType(tuple(self.op.shape[axis] for axis in axes), value.dtype)

    def reduce(self, node: Scalar) -> None:
        """Lowers one reduction.

        IREE spreads a reduction over a subgroup only if it has one result.
        """
        start = filled(
            self.sizes, self.type_over(self.kept, node), scalar.identity_of(node.detail, node.dtype)
        )
        (self.accs[node],) = self._generic(
            self.loops, node.operands, [start], self.kept, [node.detail]
        )

    def compute(self, axes: list[int], values: Sequence[Scalar]) -> list[ir.Value]:
        empties = [self.sizes.empty(self.type_over(axes, value)) for value in values]
        return self._generic(axes, values, empties, axes, []) if values else []

    def _generic(
        self,
        loops: list[int],
        values: Sequence[Scalar],
        outputs: list[ir.Value],
        kept: list[int],
        kinds: list[str],
    ) -> list[ir.Value]:
        def access(tensor: ir.Value, axes: Sequence[int]) -> Access:
            return tensor, [loops.index(axis) for axis in axes]

        used = walk(values, stop=self.accs.__contains__)
        leaves = [node for node in used if node.op == READ or node in self.accs]
        inputs = [
            access(*self._reads[node.detail])
            if node.op == READ
            else access(self.accs[node], self.kept)
            for node in leaves
        ]
        spanned = {loop for _, axes in inputs for loop in axes}
        if kinds and any(loops[i] not in kept and i not in spanned for i in range(len(loops))):
            # linalg takes each loop's extent from an operand.
            inputs.append(access(self.sizes.empty(self.type_over(loops, values[0])), loops))

        def body(arguments: list[ir.Value]) -> list[ir.Value]:
            sums = (Scalar(SSA, (), v.dtype, a) for v, a in zip(values, arguments[len(inputs) :]))
            roots = [scalar.combine(*step) for step in zip(kinds, sums, values)] or values
            return evaluate(
                roots, dict(zip(leaves, arguments)), lambda n, at: self._leaf(n, at, loops)
            )

        reduced = [position for position, axis in enumerate(loops) if axis not in kept]
        return generic(len(loops), reduced, inputs, [access(out, kept) for out in outputs], body)

    def _leaf(self, node: Scalar, operands: list[ir.Value], loops: list[int]) -> ir.Value | None:
        if node.op == SIZE:
            return to_integer(self.sizes(node.detail))
        if node.op == INDEX:
            axis = node.detail + len(self.op.shape)
            if axis not in loops:
                return to_integer(0)
            at = value_of("linalg.index", [], parse_type("index"), dim=loops.index(axis))
            return to_integer(RuntimeIndex(at))
        if node.op != LOOKUP:
            return None
        # Reading is unconditional, so the position is clamped first.
        shape, at = node.detail.shape, [Scalar(SSA, (), I64, operand) for operand in operands]
        extents = _shape_as_read(node.detail)
        place = at if extents == shape else [build.ravel(at, shape)]
        clamped = [index.min(size - 1).max(0) for index, size in zip(place, extents)]
        resolve = lambda n, operands: self._leaf(n, operands, loops)  # noqa: E731
        positions = [to_index(value).value for value in evaluate(clamped, {}, resolve)]
        found = value_of(
            "tensor.extract", [self._tables[node.detail], *positions], scalar_type(node.dtype)
        )
        guarded = select(build.inside(at, shape), Scalar(SSA, (), node.dtype, found), 0)
        return evaluate([guarded], {}, resolve)[0]


@contextlib.contextmanager
def _dispatch_region(sizes: Sizes, types: Sequence[TensorType]) -> Iterator[list[ir.Value]]:
    """Makes one dispatch of whatever the block builds.

    The list that it fills then holds the results.
    """
    extents = [extent for type in types for extent in sizes.dynamic(type.shape)]
    counts = segments(len(extents), 0)
    op = create(
        "flow.dispatch.region", extents, [t.builtin for t in types], 2, operandSegmentSizes=counts
    )
    results: list[ir.Value] = []
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield results
        create("flow.return", results)
    results[:] = op.results


@contextlib.contextmanager
def _in_place(_sizes: Sizes, _types: Sequence[TensorType]) -> Iterator[list[ir.Value]]:
    yield []


def _reductions_in(values: Sequence[Scalar]) -> list[Scalar]:
    return [node for node in walk(values) if node.op == REDUCE]


def _fits_one_dispatch(
    lowering: _Lowering, wholes: Sequence[Scalar], types: Sequence[TensorType]
) -> bool:
    """Returns whether the map is a normalization that IREE can compile as one kernel."""
    loops, kept, used = lowering.loops, lowering.kept, _reductions_in(wholes)
    alike = [x for x in types[1:] if types[1:].count(x) > 1]
    return (
        bool(used)
        and kept != loops
        # IREE spreads only one chain of ops over threads.
        and len(used) == len(_reductions_in(lowering.op.body))
        # Results of both shapes need the reduced axes to come last.
        and (len(wholes) == len(types) or kept == loops[: len(kept)])
        # If two later results turn out equal, IREE replaces one with the first result. It finds
        # equal integers by their ranges, and with the first's type the swap would go unnoticed.
        and all(x.dtype.is_float and x != types[0] for x in alike)
    )


@PASS.rewrite(Map)
def lower(op: Map) -> list[Tensor]:
    lowering = _Lowering(op)
    is_whole = [type.shape == op.shape for type in op.types]
    order = sorted(range(len(op.types)), key=lambda position: not is_whole[position])
    values = [op.body[position] for position in order]
    axes = [lowering.loops if is_whole[position] else lowering.kept for position in order]
    types = [lowering.type_over(*pair) for pair in zip(axes, values)]
    for size in (*op.shape, *_sizes_in(op)):
        lowering.sizes(size)

    wholes = values[: sum(is_whole)]
    outlined = (op.stored or _fits_one_dispatch(lowering, wholes, types)) and 0 not in op.shape
    with (_dispatch_region if outlined else _in_place)(lowering.sizes, types) as results:
        for node in _reductions_in(op.body):
            lowering.reduce(node)
        results += lowering.compute(lowering.loops, wholes)
        results += lowering.compute(lowering.kept, values[len(wholes) :])
    tensors = {
        position: build.reshape(
            from_builtin(result, type.with_dtype(op.types[position].dtype)),
            op.types[position].shape,
        )
        for position, result, type in zip(order, results, types)
    }
    return [tensors[position] for position in range(len(op.types))]


def _sizes_in(op: Map) -> list[Size]:
    tables = scalar.tensors_in(op.body, LOOKUP)
    named = [node.detail for node in walk(op.body) if node.op == SIZE]
    last = [size - 1 for table in tables for size in _shape_as_read(table)]
    return [*named, *last, *(size for table in tables for size in table.shape)]
