"""Reading the formula that turns attention's products into scores."""

from torchkiln.dialect.scalar import ACCUMULATOR, CONSTANT, Scalar, contains, substitute, walk


def without_scale(scores: Scalar) -> tuple[Scalar, float]:
    """Splits a constant scale off the products. Returns the remaining formula and that scale."""
    products = [x for x in walk([scores]) if any(y.op == ACCUMULATOR for y in x.operands)]
    if len(products) != 1 or products[0].op not in ("arith.mulf", "arith.divf"):
        return scores, 1
    total, factor = products[0].operands
    if factor.op != CONSTANT or not 1e-3 < abs(factor.detail) <= 1e3:
        return scores, 1
    (bare,) = substitute([scores], lambda x: total if x is products[0] else None)
    return bare, factor.detail if products[0].op == "arith.mulf" else 1 / factor.detail


def _is_bounded(node: Scalar) -> bool:
    """Returns whether it is the product, perhaps scaled or capped."""
    if node.op in ("arith.mulf", "arith.divf"):
        return node.operands[1].op == CONSTANT and _is_bounded(node.operands[0])
    return node.op == ACCUMULATOR or (node.op == "math.tanh" and _is_bounded(node.operands[0]))


def _only_offsets(node: Scalar) -> bool:
    if _is_bounded(node) or not contains([node], ACCUMULATOR):
        return True
    if node.op == "arith.select" and contains(node.operands[:1], ACCUMULATOR):
        return False
    return node.op in ("arith.addf", "arith.select") and all(map(_only_offsets, node.operands))


def may_hide_keys(scores: Scalar) -> bool:
    """Returns whether the formula has a mask that hides a key whatever the key's product is."""
    return _only_offsets(scores) and not _is_bounded(scores)
