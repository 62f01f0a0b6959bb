"""`F.fold`, as a gather: each output pixel sums the few patches that cover it."""

from typing import Any

from torchkiln.dialect import build
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import indices, lookup, select
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import ceil_div
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import per_axis

PASS = Pass("convert-col2im", "Turn fold into a kiln.map that gathers")


@PASS.rewrite("aten.col2im")
def col2im(result: Tensor, x: Tensor, _size: Any, *geometry: Any) -> Tensor:
    """Converts the op. Columns go by their phase under the stride, so that loads are contiguous."""
    window, dilation, padding, stride = (per_axis(values, 2) for values in geometry)
    *leading, height, width = result.shape
    sides = zip((height, width), window, dilation, padding, stride)
    counts = [
        (size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, gap, pad, step in sides
    ]
    patches = build.reshape(x, (*leading, *window, *counts))
    # Without dilation only every stride-th tap can land on a given output.
    skips = [step if gap == 1 else 1 for step, gap in zip(stride, dilation)]
    phases, columns = stride[1], ceil_div(width, stride[1])
    shape = (*leading, height, phases, *map(ceil_div, window, skips), columns)
    *outer, row, phase, down, across, column = indices(shape)
    taps, starts = [], []
    for axis, (at, turn) in enumerate(((row, down), (phase, across))):
        tap = turn * skips[axis] + (at + padding[axis]) % skips[axis]
        reach = at + padding[axis] - tap * dilation[axis]
        starts.append(reach // stride[axis])
        taps.append(select((starts[-1] * stride[axis]).equals(reach), tap, -1))
    term = lookup(patches, [*outer, *taps, starts[0], column + starts[1]])
    total = term.to(accumulator_dtype(x.dtype)).reduce("sum").to(result.dtype)
    (sums,) = build.compute_all(shape, [], [total], [len(shape) - 3, len(shape) - 2], "fold")
    mixed = build.move_axis(build.reshape(sums, (*leading, height, phases, columns)), -1, -2)
    return build.narrow(build.reshape(mixed, (*leading, height, columns * phases)), -1, 0, width)
