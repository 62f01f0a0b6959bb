from hypothesis import given, settings
from hypothesis import strategies as st

from torchkiln.common.expressions import evaluate
from torchkiln.ir.sizes import divide_exactly, larger, parse_size, smaller, symbol

STEPS = {
    "add": lambda x, other, n: x + other * n,
    "subtract": lambda x, other, n: x - n,
    "multiply": lambda x, other, n: x * (other + n),
    "divide": lambda x, other, n: x // n,
    "remainder": lambda x, other, n: x % n,
    "smaller": lambda x, other, n: smaller(x, other + n),
    "larger": lambda x, other, n: larger(x, n),
}


@settings(max_examples=500)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 6)), max_size=6),
    st.integers(0, 99),
    st.integers(0, 99),
)
def test_symbolic_arithmetic_is_integer_arithmetic(steps, first, second):
    size, number = symbol("s0"), first
    for name, n in steps:
        size, number = STEPS[name](size, symbol("s1"), n), STEPS[name](number, second, n)
    values = {"s0": first, "s1": second}.__getitem__
    assert evaluate(str(size), values) == evaluate(str(parse_size(str(size))), values) == number


def test_one_size_has_one_spelling():
    n = symbol("s0")
    assert ((n - 1) // 2 + 1 - 1) // 2 + 1 == (n + 3) // 4
    assert divide_exactly(n * n * 6 + n * 6, n * 2) == n * 3 + 3
    assert divide_exactly(n + 1, 2) is None


def test_only_a_constant_that_no_size_can_reach_decides_a_minimum():
    axis, found, huge = symbol("s0"), symbol("u0"), 1 << 62
    for size in (axis, 2 * axis + 3, axis + (axis + 1) // 2):
        assert smaller(size, huge) == size
    for size in (axis * axis, axis * (1 << 40), found, axis + found // 2):
        assert smaller(size, huge) not in (size, huge)
