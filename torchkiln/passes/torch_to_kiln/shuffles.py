"""Pixel shuffle as reshape, transpose, reshape: views that other ops read or store through."""

from torchkiln.dialect import build
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor

PASS = Pass("decompose-shuffles", "Turn pixel_shuffle and pixel_unshuffle into views")


def _permute_last_five(x: Tensor, order: tuple[int, ...], result: Tensor) -> Tensor:
    leading = x.rank - 5
    moved = build.transpose(x, (*range(leading), *(leading + axis for axis in order)))
    return build.reshape(moved, result.shape)


@PASS.rewrite("aten.pixel_shuffle")
def shuffle(result: Tensor, x: Tensor, factor: int) -> Tensor:
    *leading, _, height, width = x.shape
    split = build.reshape(x, (*leading, result.shape[-3], factor, factor, height, width))
    return _permute_last_five(split, (0, 3, 1, 4, 2), result)


@PASS.rewrite("aten.pixel_unshuffle")
def unshuffle(result: Tensor, x: Tensor, factor: int) -> Tensor:
    height, width = result.shape[-2:]
    split = build.reshape(x, (*x.shape[:-2], height, factor, width, factor))
    return _permute_last_five(split, (0, 2, 4, 1, 3), result)
