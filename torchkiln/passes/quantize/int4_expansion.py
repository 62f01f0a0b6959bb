"""Float rows times weights of 4 bits, or with a scale for each group, by maps and a matmul."""

import numpy as np

from torchkiln.common.dtypes import BF16, F32, I32, U16
from torchkiln.dialect import BlockMatmul, build
from torchkiln.dialect.scalar import Scalar, indices, read
from torchkiln.ir.constants import array_of, derive, uniform_value
from torchkiln.ir.sizes import Shape, product
from torchkiln.ir.tensor import Tensor

_HALF = BlockMatmul.BLOCK // 2
_FEW_ROWS = 4  # Up to here, each row unpacks the weights in its registers.


def as_int4(rows: np.ndarray) -> np.ndarray:
    """Packs numbers below 16. A block's first half goes in the low bits, and the rest above."""
    halves = rows.reshape(len(rows), -1, 2, BlockMatmul.BLOCK // 2)
    return (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(rows), -1)


def _by_block(values: Tensor) -> Scalar:
    """Reads a value for each block, in f32. SPIR-V has no bf16, so those are read as bits."""
    shape = (*values.shape, 1, 1)
    if values.dtype is not BF16 or array_of(values) is None:
        return read(build.reshape(values, shape)).to(F32)
    bits = derive("bits", [values], lambda x: x.view(U16.numpy))
    return (read(build.reshape(bits, shape)).to(I32) << 16).bitcast(F32)


def int4_product(x: Tensor, int4: Tensor, scales: Tensor, shifts: Tensor | None = None) -> Tensor:
    """Multiplies `x[..., K]` in f32 by weights as `BlockMatmul` has them, each plus its block's
    shift.
    """
    shape = (*scales.shape, 2, _HALF)
    pairs = read(build.reshape(int4, (*scales.shape, 1, _HALF))).to(I32)
    weight = (((pairs >> indices(shape)[2].to(I32) * 4) & 15) - 8).to(F32) * _by_block(scales)
    shift = -0.0 if shifts is None or uniform_value(shifts) == 0 else _by_block(shifts)
    return grouped_product(x, weight + shift, shape)


def grouped_product(x: Tensor, weight: Scalar, shape: Shape) -> Tensor:
    """Multiplies `x[..., K]` by a formula over `shape`: the columns, and then the axes that
    make up K.
    """
    (columns, *k_size), rows = shape, product(x.shape[:-1])
    if rows in range(_FEW_ROWS + 1):
        total = (read(build.reshape(x, (rows, 1, *k_size))).to(F32) * weight).reduce("sum")
        (sums,) = build.compute_all((rows, *shape), [], [total], range(2, len(shape) + 1), "matmul")
    else:
        whole = build.reshape(build.compute(shape, weight, "dequantize"), (columns, x.shape[-1]))
        left = build.reshape(build.convert(x, F32), (rows, x.shape[-1]))
        sums = build.matmul(left, build.transpose(whole, (1, 0)))
    return build.reshape(sums, (*x.shape[:-1], columns))
