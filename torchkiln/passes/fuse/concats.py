"""A concatenation of layers' results as one buffer, which each layer stores its slice of.

Whatever else reads a piece, or a concatenation of some of the pieces, reads that buffer too.
"""

import itertools
from collections.abc import Sequence

from torch_mlir import ir

from torchkiln.analysis.views import behind_views, is_scattered_into
from torchkiln.dialect import Blank, Concat, Fused, Insert, Map, build, producer
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.scalar import READ, tensors_in
from torchkiln.ir.program import current_program, ops_in
from torchkiln.ir.rewrite import NoMatch, Pass, replace_uses
from torchkiln.ir.sizes import Size, estimate
from torchkiln.ir.tensor import Tensor, program_order
from torchkiln.ir.unbacked import depends_on_values

PASS = Pass("place-concats", "Let layers store into the slices of a concatenation", backwards=True)

_MOST_PIECES = 128
_LONGEST_EPILOGUE = 8  # In maps, between a layer and its piece.


def _pieces_of(op: Concat) -> list[Tensor]:
    """Returns a concatenation's pieces, looking through those that it extends unless that gives
    too many.
    """
    pieces, pending = list[Tensor](), list(reversed(op.inputs))
    while pending:
        inner = producer(pending[-1], Concat)
        if inner and inner.axis == op.axis and len(pieces) + len(pending) < _MOST_PIECES:
            pending[-1:] = reversed(inner.inputs)
        else:
            pieces.append(pending.pop())
    return pieces


def _comes_from_a_layer(tensor: Tensor, depth: int = 0) -> bool:
    stored = behind_views(tensor)
    if stored.type.count != tensor.type.count or depth > _LONGEST_EPILOGUE:
        return False
    if (step := producer(stored, Map)) and not step.axes:
        whole = [x for x in tensors_in(step.body, READ) if x.shape == step.shape]
        return any(_comes_from_a_layer(x, depth + 1) for x in whole)
    is_vector_product = step is not None and step.label == "matmul"
    return is_vector_product or producer(stored, Fused) is not None


def joins_layers(op: Concat) -> bool:
    """Returns whether layers make half of it or more.

    Otherwise it is better fused into its readers.
    """
    pieces, examples = _pieces_of(op), current_program().sizes.examples
    if len(pieces) >= _MOST_PIECES:
        return False
    made = sum(piece.shape[op.axis] for piece in pieces if _comes_from_a_layer(piece))
    return made != 0 and 2 * estimate(made, examples) >= estimate(op.type.shape[op.axis], examples)


def _parts(op: Concat, pieces: Sequence[Tensor]) -> dict[Tensor, int]:
    """Returns the concatenations of neighbouring pieces, each with its first piece's number."""
    parts, pending = {op.result: 0}, list(pieces)
    while pending:
        for reader in pending.pop().readers:
            other = as_kind(reader, Concat)
            if other is None or other.axis != op.axis or other.result in parts:
                continue
            own = _pieces_of(other)
            first = pieces.index(own[0]) if own[0] in pieces else 0
            if pieces[first : first + len(own)] == own:
                parts[other.result] = first
                pending.append(other.result)
    return parts


@PASS.rewrite(Concat)
def place(op: Concat) -> Tensor | None:
    if not joins_layers(op) or 0 in op.type.shape:
        return None
    pieces = _pieces_of(op)
    if len(set(pieces)) < len(pieces):
        raise NoMatch("it repeats a piece")
    if depends_on_values(*op.type.shape):
        raise NoMatch("its size is not known when its first piece is made")
    parts = _parts(op, pieces)
    if any(map(is_scattered_into, [*pieces, *parts])):
        raise NoMatch("a scatter overwrites it or one of its pieces")
    starts: list[Size] = [0, *itertools.accumulate(piece.shape[op.axis] for piece in pieces)]
    if any(piece.block != op.origin.block for piece in pieces):
        raise NoMatch("a piece is made outside its branch or loop")
    made = {x for x in pieces if _comes_from_a_layer(x)}
    joins = {part.op for part in parts}

    def slot(piece: Tensor) -> ir.Operation:
        """Returns the op before which to insert a piece: right after its layer, or else where
        it is joined.
        """
        if piece in made:
            return _following(piece.op)
        return min((x for x in piece.readers if x in joins), key=program_order)

    sliced = {x: starts[i] for i, x in enumerate(pieces) if x in made}
    sliced |= {part: starts[first] for part, first in parts.items() if part != op.result}
    readers = {x: [reader for reader in x.readers if reader not in joins] for x in sliced}
    slots = {piece: slot(piece) for piece in pieces}
    versions: list[Insert] = []
    for piece in sorted(pieces, key=lambda piece: program_order(slots[piece])):
        with ir.InsertionPoint(slots[piece]):
            whole = versions[-1].result if versions else Blank(types=op.types).emit()
            start = starts[pieces.index(piece)]
            insert = Insert(
                destination=whole, piece=piece, axis=op.axis, start=start, types=op.types
            )
            versions.append(Insert.of(insert.emit().op))
    for tensor, start in sliced.items():
        for reader in readers[tensor]:
            # An older version would have to be kept, as a copy.
            latest = [x for x in versions if x.origin.is_before_in_block(reader)][-1]
            with ir.InsertionPoint(reader):
                view = build.narrow(latest.result, op.axis, start, tensor.shape[op.axis])
                replace_uses(tensor, view, within=reader)
    return versions[-1].result


def _following(op: ir.Operation) -> ir.Operation:
    ops = ops_in(op.block)
    return ops[ops.index(op) + 1]
