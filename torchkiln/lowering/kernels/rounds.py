"""Ordering the reductions of a formula."""

from collections.abc import Sequence

from torchkiln.dialect.scalar import REDUCE, Scalar, walk


def reduction_rounds(formula: Sequence[Scalar]) -> list[list[Scalar]]:
    """Groups the reductions into rounds, each of which needs only the results of earlier ones."""
    depth: dict[Scalar, int] = {}
    rounds: list[list[Scalar]] = []
    for node in walk(formula):
        depth[node] = max((depth[operand] for operand in node.operands), default=0)
        if node.op == REDUCE:
            rounds += [[]] if depth[node] == len(rounds) else []
            rounds[depth[node]].append(node)
            depth[node] += 1
    return rounds
