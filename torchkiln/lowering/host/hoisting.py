"""Moving the work that depends on no input to the module's start, such as a table of positions.

IREE does so too, but not for a result that is much larger than its sources, and not at all in a
module that prepares constants of its own.
"""

import math
from collections.abc import Iterator

from torch_mlir import ir

from torchkiln.ir.program import Program, body_of, ops_in
from torchkiln.lowering.host.builtin_views import VIEWS, readers_of
from torchkiln.lowering.host.globals import Globals
from torchkiln.lowering.host.shape_materialization import DISPATCH

_SMALL_BYTES = 1 << 20
_MOST_BYTES = 512 << 20  # Of all the results together.


def hoist_constants(program: Program, constants: Globals) -> None:
    found = [x for function in program.functions for x in _final_constants(function)]
    # Weights that widen are left alone: they are narrow in order to save memory.
    tables = [x for x, read in found if read <= _SMALL_BYTES < _bytes_of(x)]
    if not (tables or constants.detached.prepared_bytes):
        return
    room = _MOST_BYTES
    for value, read in found:
        size = _bytes_of(value)
        if (value in tables or size <= read + _SMALL_BYTES) and size <= room:
            room -= size
            with ir.InsertionPoint(value.owner), value.owner.location:
                value.replace_all_uses_with(constants.hoist(value, size))


def _bytes_of(value: ir.Value) -> int:
    return math.prod(value.type.shape) * max(value.type.element_type.width // 8, 1)


def _final_constants(function: ir.Operation) -> Iterator[tuple[ir.Value, int]]:
    """Yields each computed constant that a call's kernels read, and the bytes of its sources."""
    sources: dict[ir.Value, frozenset[ir.Value]] = {}
    for op in ops_in(body_of(function)):
        if op.name == "arith.constant" or "is_immutable" in op.attributes:
            is_tensor = isinstance(op.result.type, ir.RankedTensorType)
            sources[op.result] = frozenset([op.result] if is_tensor else [])
        elif _is_pure(op) and all(x in sources for x in op.operands):
            sources |= dict.fromkeys(
                op.results, frozenset().union(*map(sources.__getitem__, op.operands))
            )
    for value, read in sources.items():
        if value.owner.operation.name == DISPATCH and value.type.has_static_shape:
            readers = list(readers_of(value))
            is_final = any(x.results[0] not in sources for x in readers if x.name == DISPATCH)
            if is_final and all(map(_is_pure, readers)):
                yield value, sum(map(_bytes_of, read))


def _is_pure(op: ir.Operation) -> bool:
    """Returns whether it is a view, or a dispatch that overwrites nothing."""
    if op.name != DISPATCH:
        return op.name.startswith(VIEWS)
    return all(x.value < 0 for x in op.attributes["tied_operands"])
