"""Fourier transforms, which the front end has reduced to one axis at a time."""

from typing import Any

from torchkiln.dialect import Fft, build
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor

PASS = Pass("convert-fourier", "Turn a Fourier transform into kiln.fft")


@PASS.rewrite("kiln.fourier")
def fourier(result: Tensor, real: Tensor, imaginary: Tensor | None, sign: int, *_: Any) -> Tensor:
    if not isinstance(real.shape[-1], int):
        raise NoMatch("the length of a Fourier transform must be static")
    wide = real.dtype.widened
    signal = tuple(build.convert(part, wide) for part in (real, imaginary) if part)
    transformed = Fft(signal=signal, sign=sign, types=(result.type.with_dtype(wide),))
    return build.convert(transformed.emit(), result.dtype)
