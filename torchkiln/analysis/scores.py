"""Reading the formula that turns attention's products into scores."""

from torchkiln.dialect.scalar import ACCUMULATOR, CONSTANT, Scalar, substitute, walk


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
