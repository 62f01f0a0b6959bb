"""Fourier transforms, which the front end has reduced to one axis at a time."""

from typing import Any

from torchkiln.dialect import Fft, build
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import Number

PASS = Pass("convert-fourier", "Turn a Fourier transform into kiln.fft")


@PASS.rewrite("kiln.fourier")
def fourier(
    result: Tensor, real: Tensor, imaginary: Tensor | None, length: Number, sign: int, *_: Any
) -> Tensor:
    if not (isinstance(length, int) and isinstance(real.shape[1], int)):
        raise NoMatch("the length of a Fourier transform must be static")
    wide = real.dtype.widened
    signal = tuple(build.convert(part, wide) for part in (real, imaginary) if part)
    types = (result.type.with_dtype(wide),)
    transformed = Fft(signal=signal, length=length, sign=sign, types=types)
    return build.convert(transformed.emit(), result.dtype)
