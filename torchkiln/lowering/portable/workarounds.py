"""Rewrites of maps that steer IREE around its own faults."""

from dataclasses import replace

from torchkiln.analysis.views import behind_views, is_sliced
from torchkiln.common.dtypes import BF16, F32
from torchkiln.dialect import (
    Map,
    build,
    producer,
    scalar,
)
from torchkiln.dialect.scalar import (
    INDEX,
    LOOKUP,
    READ,
    REDUCE,
    Scalar,
    indices,
    lookup,
    read,
    substitute,
)
from torchkiln.ir.constants import array_of, constant
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering import maths

# IREE moves a slice into its reader's kernel, and there fails to gather or scatter.
TABLES = Pass("store-tables", "Store what IREE cannot compute inside a gather or a reduction")
_SMALL = 128


@TABLES.rewrite(Map)
def really_copy(op: Map) -> Tensor | None:
    """Turns a copy into a lookup. IREE makes a plain copy a second name for the same memory."""
    source = op.body[0].detail
    if not op.stored or op.body[0].op != READ or is_sliced(source):
        return None
    return op.but(body=(lookup(source, indices(op.shape)),)).emit()


def _reads_a_slice(table: Tensor) -> bool:
    """Returns whether a table is a slice, or is made from one by an op that IREE would move."""
    maker = producer(behind_views(table), Map)
    sources = scalar.tensors_in(maker.body, READ) if maker and not maker.stored else ()
    return is_sliced(table) or any(map(is_sliced, sources))


@TABLES.rewrite(Map, after=really_copy)
def store_tables(op: Map) -> list[Tensor] | None:
    copies = {x: build.copy(x) for x in scalar.tensors_in(op.body, LOOKUP) if _reads_a_slice(x)}

    def change(node: Scalar) -> Scalar | None:
        is_copied = node.op == LOOKUP and node.detail in copies
        return replace(node, detail=copies[node.detail]) if is_copied else None

    return op.but(body=substitute(op.body, change)).emit_all() if copies else None


@TABLES.rewrite(Map, after=store_tables)
def store_terms(op: Map) -> list[Tensor] | None:
    """Stores terms that depend on positions alone: IREE cannot vectorize a reduction of them."""

    def change(node: Scalar) -> Scalar | None:
        terms = node.operands
        if node.op != REDUCE or scalar.contains(terms, READ, LOOKUP, REDUCE):
            return None
        if not scalar.contains(terms, INDEX):
            return None
        type = TensorType(op.shape, terms[0].dtype)
        stored = Map(shape=op.shape, stored=True, body=terms, types=(type,)).emit()
        return replace(node, operands=(read(stored),))

    body = substitute(op.body, change)
    return None if body == op.body else op.but(body=body).emit_all()


def _widened_now(node: Scalar) -> Scalar | None:
    """Widens a small bf16 constant now.

    IREE inlines it into its kernel, where SPIR-V cannot widen it.
    """
    if node.op != "arith.extf":
        return None
    (source,) = node.operands
    array = array_of(source.detail) if (source.op, source.dtype) == (READ, BF16) else None
    return None if array is None or array.size > _SMALL else read(constant(array.astype(F32.numpy)))


def _really_rounded(node: Scalar) -> Scalar | None:
    """Rounds to bf16 by integer arithmetic, since IREE drops a cast to bf16 and back."""
    if (node.op, node.dtype) != ("arith.extf", F32):
        return None
    (narrow,) = node.operands
    if (narrow.op, narrow.dtype) != ("arith.truncf", BF16) or narrow.operands[0].dtype is not F32:
        return None
    return (maths.bf16_bits(*narrow.operands) << 16).bitcast(F32)


def elementary_functions(functions: maths.Functions) -> Pass:
    step = Pass("expand-maths", "Express elementary functions as plain arithmetic")

    @step.rewrite(Map)
    def expand(op: Map) -> list[Tensor] | None:
        body = substitute(maths.expand_all(functions, op.body), _widened_now)
        body = substitute(body, _really_rounded)
        return None if body == op.body else op.but(body=body).emit_all()

    return step
