"""Non-maximum suppression in parallel rounds, for targets that have no sequential kernel.

All boxes start as kept. Each round drops those that a box kept in the round before overlaps. The
first k boxes are right after k rounds, and in practice all are after a few.
"""

from torchkiln.common.dtypes import BOOL, I32
from torchkiln.dialect import build, control, scalar
from torchkiln.dialect.control import Tensors
from torchkiln.dialect.scalar import Scalar, indices, lookup, read
from torchkiln.dialect.sequential import Nms
from torchkiln.dialect.unbacked import unbacked_size
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Shape
from torchkiln.ir.tensor import Tensor

PASS = Pass("nms-in-rounds", "Express kiln.nms as a loop that runs until nothing changes")


def _largest(shape: Shape, value: Scalar) -> Tensor:
    most = value.to(I32).reduce("max").max(0)
    return build.reshape(build.compute_all(shape, [], [most], [0], "nms")[0], ())


@PASS.rewrite(Nms)
def in_rounds(op: Nms) -> Tensor:
    shape = op.type.shape
    earlier = read(_largest(shape, indices(shape)[0] - read(op.starts)))
    pairs = (*shape, unbacked_size("the most boxes of a class", earlier, most=shape[0]))

    def next_round(carried: Tensors) -> Tensors:
        own, offset = indices(pairs)
        other = read(build.along(op.starts, 0, 2)) + offset
        theirs = [lookup(op.boxes, [other, corner]) for corner in range(4)]
        ours = [read(build.narrow(op.boxes, 1, corner, 1)) for corner in range(4)]
        drops = (other < own) & (lookup(carried[0], [other]) > 0) & op.overlap(theirs, ours)
        is_kept = (drops.to(I32).reduce("max") < 1).to(I32)
        kept = build.reshape(build.compute_all(pairs, [], [is_kept], [1], "nms")[0], shape)
        return [kept, _largest(shape, read(kept) ^ read(carried[0]))]

    first = [build.compute(x, scalar.number(1, I32)) for x in (shape, ())]
    kept, _ = control.repeat_while(lambda carried: read(carried[1]) > 0, next_round, first)
    return build.convert(kept, BOOL)
