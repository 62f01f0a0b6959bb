"""Which values a function still needs before each of its ops."""

from collections.abc import Callable
from typing import Any


def live_before(blocks: list[Any], is_tracked: Callable[[Any], bool]) -> dict[Any, set[Any]]:
    """Maps each op of the blocks to the tracked values that it or a later op reads."""
    at_entry: dict[Any, set[Any]] = {block: set() for block in blocks}
    found: dict[Any, set[Any]] = {}
    has_changed = True
    while has_changed:
        has_changed = False
        for block in reversed(blocks):
            ops = [op.operation for op in block.operations]
            live = set[Any]().union(*(at_entry[x] for x in ops[-1].successors))
            for op in reversed(ops):
                live = found[op] = live - set(op.results) | set(filter(is_tracked, op.operands))
            live = live - set(block.arguments)
            has_changed |= live != at_entry[block]
            at_entry[block] = live
    return found
