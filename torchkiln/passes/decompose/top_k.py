"""The first few ranks of each row, by one sweep for each rank.

An element's key and position are packed into one integer, so that all of a row's are distinct. Each
sweep then finds the least that is above the one before.
"""

from torchkiln.analysis.views import behind_views
from torchkiln.common.dtypes import I32, I64
from torchkiln.dialect import Order, build
from torchkiln.dialect.scalar import indices, select
from torchkiln.ir.constants import uniform_value
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor

PASS = Pass("select-top-k", "Find a few of the first ranks by repeated reductions")
_MOST_RANKS = 16
_LEAST_ELEMENTS_PER_RANK = 4  # In a shorter row, comparing all pairs takes no longer.


@PASS.rewrite(Order)
def by_sweeps(op: Order) -> Tensor | None:
    (rows, length), count, key = op.input.shape, op.type.shape[1], op.key
    is_few = isinstance(count, int) and 0 < count <= _MOST_RANKS
    if not is_few or key.dtype is not I32 or uniform_value(behind_views(op.first)) != 0:
        return None
    assert isinstance(count, int)
    if rows == 0 or not _LEAST_ELEMENTS_PER_RANK * count <= range_of(length).high < 1 << 31:
        return None
    # Flipping the top bit makes the keys' order a signed one.
    packed = (key ^ int(I32.limits[0])).to(I64) << 32 | indices(op.input.shape)[1]
    nothing, found = int(I64.limits[1]), [packed.reduce("min")]
    while len(found) < count:
        found.append(select(packed > found[-1], packed, nothing).reduce("min"))
    positions = [select(x.equals(nothing), 0, x & 0xFFFFFFFF) for x in found]
    return build.concat(build.compute_all(op.input.shape, [], positions, [1], "top_k"), 1)
