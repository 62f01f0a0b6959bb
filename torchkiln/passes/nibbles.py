"""Float rows times 4-bit weights, in terms of maps and a plain matmul."""

from torchkiln.common.dtypes import BF16, F32, I32, U16
from torchkiln.dialect import BlockMatmul, build
from torchkiln.dialect.scalar import Scalar, indices, read
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor

_HALF = BlockMatmul.BLOCK // 2
_FEW_ROWS = 4  # Up to here, each row unpacks the weights in its registers.


def _by_block(values: Tensor, ones: int) -> Scalar:
    """In f32. SPIR-V has no bf16, so those are read as bits."""
    shape = (*values.shape, *[1] * ones)
    if values.dtype is not BF16 or array_of(values) is None:
        return read(build.reshape(values, shape)).to(F32)
    bits = derive("bits", [values], lambda x: x.view(U16.numpy))
    return (read(build.reshape(bits, shape)).to(I32) << 16).bitcast(F32)


def nibble_product(
    x: Tensor, nibbles: Tensor, scales: Tensor, lows: Tensor | None = None
) -> Tensor:
    """`x[..., K]` by weights as `BlockMatmul` has them, in f32.

    With `lows`, a weight is its nibble times its block's scale, plus that block's low.
    """
    (columns, blocks), rows = scales.shape, product(x.shape[:-1])
    pairs = read(build.reshape(nibbles, (columns, blocks, 1, _HALF))).to(I32)

    def weight(half: Scalar | int) -> Scalar:
        nibble = (pairs >> half * 4) & 15
        if lows is None:
            return (nibble - 8).to(F32) * _by_block(scales, 2)
        return nibble.to(F32) * _by_block(scales, 2) + _by_block(lows, 2)

    if rows in range(_FEW_ROWS + 1):
        halves = build.reshape(x, (rows, 1, blocks, 2, _HALF))
        first, second = (read(build.narrow(halves, 3, i, 1)).to(F32) * weight(i) for i in (0, 1))
        shape, total = (rows, columns, blocks, 1, _HALF), (first + second).reduce("sum")
        (sums,) = build.compute_all(shape, [], [total], [2, 3, 4], "matmul_int4")
        return build.reshape(sums, (*x.shape[:-1], columns))
    split = (columns, blocks, 2, _HALF)
    whole = build.compute(split, weight(indices(split)[2].to(I32)), "dequantize")
    matrix = build.transpose(build.reshape(whole, (columns, x.shape[-1])), (1, 0))
    sums = build.matmul(build.reshape(build.convert(x, F32), (rows, x.shape[-1])), matrix)
    return build.reshape(sums, (*x.shape[:-1], columns))
