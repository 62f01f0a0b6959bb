"""Embedding bags, segment reductions, and embeddings with a `max_norm`."""

import math

from torchkiln.common.dtypes import I64
from torchkiln.dialect import build, scalar
from torchkiln.dialect.powers import power
from torchkiln.dialect.scalar import Scalar, indices, lookup, read, select
from torchkiln.ir.locations import current_line
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import store
from torchkiln.passes.torch_to_kiln.compaction import flat
from torchkiln.passes.torch_to_kiln.gathers import embedding
from torchkiln.passes.torch_to_kiln.scans import running
from torchkiln.passes.torch_to_kiln.scatters import scatter_at
from torchkiln.passes.torch_to_kiln.sorts import bisected

PASS = Pass("convert-bags", "Turn embedding_bag and its like into lookups and a scatter")


def _owners(starts: Tensor, length: Size, what: str) -> Scalar:
    """Returns, for each of `length` rows, the last run that starts at or before it."""
    (at,), start = indices(starts.shape), read(starts).to(I64)
    falls = select(at > 0, start < lookup(starts, [at - 1]).to(I64), start.compare("ne", 0))
    message = f"the offsets of {what}{current_line()} must start at 0, rise, and stay in the input"
    build.check(starts.shape, falls | (start > length), message)
    (row,) = indices((length,))
    return bisected(starts.shape[0], lambda at: lookup(starts, [at]).to(I64) > row) - 1


def _reduced(
    rows: Tensor, owners: Tensor, count: Size, kind: str, start: float, *, has_gaps: bool = False
) -> tuple[Scalar, Scalar]:
    """Returns each run's total, and the number of its rows."""

    def gathered(values: Tensor, kind: str, start: float) -> Scalar:
        blank = build.compute((count, *values.shape[1:]), scalar.number(start, values.dtype))
        at = [read(build.along(owners, 0, values.rank)), *indices(values.shape)[1:]]
        return read(scatter_at(blank, at, values, kind, grouped=not has_gaps))

    ones = build.compute(rows.shape[:1] + (1,) * (rows.rank - 1), scalar.size(1))
    return gathered(build.convert(rows, rows.dtype.widened), kind, start), gathered(ones, "sum", 0)


@PASS.rewrite("aten._embedding_bag", "aten._embedding_bag_forward_only")
def embedding_bag(
    result: Tensor,
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    _scales_gradients: bool,
    mode: int,
    _is_sparse: bool,
    factors: Tensor | None,
    _has_end: bool,
    padding: int,
) -> list[Tensor | None]:
    """Converts `embedding_bag`. Its other results serve only the backward pass."""
    owner = _owners(offsets, index.shape[0], "embedding_bag")
    owner = select(read(index).equals(padding), -1, owner) if padding >= 0 else owner
    owners = build.compute(index.shape, owner)
    rows = embedding(result, table, index)
    if factors:
        rows = build.compute(
            rows.shape, read(rows).widened() * read(build.along(factors, 0, 2)).widened()
        )
    kind, start = ("max", -math.inf) if mode == 2 else ("sum", 0)
    total, size = _reduced(rows, owners, result.shape[0], kind, start, has_gaps=padding >= 0)
    total = total / size.to(total.dtype) if mode == 1 else total
    return [store(result, select(size > 0, total, 0) if mode else total), None, None, None]


@PASS.rewrite("aten.segment_reduce")
def segment_reduce(
    result: Tensor,
    x: Tensor,
    name: str,
    lengths: Tensor | None,
    _indices: None,
    offsets: Tensor | None,
    axis: int,
    _is_unchecked: bool,
    initial: float | None,
) -> Tensor:
    given = lengths or offsets
    if given is None or given.rank != 1:
        raise NoMatch("its lengths or offsets have more than one axis")
    if lengths:
        (at,) = indices(shape := (given.shape[0] + 1,))
        given = build.compute(shape, lookup(running("sum", lengths, 0), [at - 1]))
    kind = {"mean": "sum", "prod": "product"}.get(name, name)
    owners = build.compute(x.shape[:1], _owners(given, x.shape[0], "segment_reduce"))
    start = scalar.identity_of(kind, x.dtype) if initial is None else initial
    total, size = _reduced(x, owners, result.shape[0], kind, start)
    if name == "mean":
        total = total / (size if initial is None else size.max(1)).to(total.dtype)
    return store(result, total)


@PASS.rewrite("aten.embedding_renorm")
def renormed(result: Tensor, table: Tensor, index: Tensor, most: float, p: float) -> Tensor:
    rows = embedding(result, table, index := flat(index))
    value = read(rows).widened()
    if p == math.inf:
        norm = abs(value).reduce("max")
    else:
        norm = power(power(abs(value), value.like(p)).reduce("sum"), value.like(1 / p))
    scaled = select(norm > most, value * (most / (norm + 1e-7)), value).to(table.dtype)
    (rows,) = build.compute_all(rows.shape, [scaled], [], [1], "renorm")
    at = [read(build.along(index, 0, 2)).to(I64), indices(rows.shape)[1]]
    return scatter_at(table, at, rows, "replace")
