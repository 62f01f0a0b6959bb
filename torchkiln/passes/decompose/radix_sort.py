"""A radix sort made of maps, scans and scatters, for long rows on targets with no sort kernel.

Each turn moves the elements, stably, by one digit of their keys. A place is the number of smaller
digits, plus that of equal digits in earlier blocks and earlier in the element's own block.
"""

from torchkiln.common.dtypes import I32, I64
from torchkiln.dialect import Order, build, control, scalar
from torchkiln.dialect.control import Tensors
from torchkiln.dialect.scalar import indices, lookup, read, select
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size, ceil_div
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.decompose.pairwise_sort import by_pairs
from torchkiln.passes.torch_to_kiln.scans import running
from torchkiln.passes.torch_to_kiln.scatters import scatter_at

PASS = Pass("rank-by-digits", "Express kiln.order of long rows as a radix sort")

_DIGIT_BITS, _BLOCK = 4, 64
_DIGITS = 1 << _DIGIT_BITS
_LONGEST_BY_PAIRS = 2048


def _moved(keys: Tensor, order: Tensor, turn: Size) -> Tensor:
    rows, length = keys.shape
    blocks = ceil_div(length, _BLOCK)
    row, block, lane, _ = indices(shape := (rows, blocks, _BLOCK, 1))
    key = lookup(keys, [row, lookup(order, [row, at := block * _BLOCK + lane])])
    digit = ((key >> key.like(turn * _DIGIT_BITS)) & (_DIGITS - 1)).to(I32)
    digits = build.compute(shape, select(at < length, digit, _DIGITS), "sort")

    shape = (rows, blocks, _BLOCK, _DIGITS)
    is_counted = read(digits).equals(indices(shape)[3].to(I32)).to(I32)
    (counts,) = build.compute_all(shape, [], [is_counted.reduce("sum")], [2], "sort")
    by_digit = build.move_axis(build.reshape(counts, (rows, blocks, _DIGITS)), 2, 1)
    totals = running("sum", build.reshape(by_digit, (rows, _DIGITS * blocks)), 1)

    row, block, lane, other = indices(shape := (rows, blocks, _BLOCK, _BLOCK))
    is_equal = read(digits).equals(read(build.reshape(digits, (rows, blocks, 1, _BLOCK))))
    earlier = (is_equal & (other < lane)).to(I32).reduce("sum")
    place = lookup(totals, [row, read(digits).to(I64) * blocks + block - 1]) + earlier
    (places,) = build.compute_all(shape, [], [place], [3], "sort")
    row, at = indices(order.shape)
    place = lookup(places, [row, at / _BLOCK, at % _BLOCK, 0]).to(I64)
    blank = build.compute(order.shape, scalar.size(0))
    return scatter_at(blank, [row, place], order, "replace", distinct=True)


def sorting_order(keys: Tensor, bits: int) -> Tensor:
    """Returns the positions that sort each row stably, by so many low bits."""

    def turn(number: Size, carried: Tensors) -> Tensors:
        return [_moved(keys, carried[0], number)]

    unsorted = build.compute(keys.shape, indices(keys.shape)[1])
    return control.repeat(ceil_div(bits, _DIGIT_BITS), turn, [unsorted])[0]


def _by_digits(op: Order) -> Tensor:
    keys = build.compute(op.input.shape, op.key, "sort keys")
    order = sorting_order(keys, 8 * keys.dtype.bytes)
    row, rank = indices(op.type.shape)
    return build.compute(op.type.shape, lookup(order, [row, read(op.first) + rank]), "sort")


@PASS.rewrite(Order)
def if_long(op: Order) -> Tensor | None:
    length = op.input.shape[1]
    if range_of(length).high <= _LONGEST_BY_PAIRS or 0 in (*op.input.shape, *op.type.shape):
        return None
    if range_of(length).low > _LONGEST_BY_PAIRS:
        return _by_digits(op)
    sides = [lambda: [by_pairs(op)], lambda: [_by_digits(op)]]
    return control.branch(scalar.size(length) <= _LONGEST_BY_PAIRS, sides, op.types)[0]
