"""`--input NAME=1x3x224x224:f32` and `--dynamic NAME:AXIS=MIN..MAX`."""

import math
import re
from dataclasses import dataclass

from torchkiln.common.dtypes import BY_NAME, DType
from torchkiln.common.errors import KilnError, did_you_mean

MOST_AXES = 16
MOST_ELEMENTS = 1 << 31

_NUMBER = r"[0-9]{1,18}"


@dataclass(frozen=True)
class InputShape:
    name: str
    shape: tuple[int, ...]
    dtype: DType | None

    @staticmethod
    def parse(text: str) -> "InputShape":
        found = re.fullmatch(rf"([^=]+)=({_NUMBER}(?:x{_NUMBER})*|scalar)(?::(\w+))?", text)
        if not found:
            raise KilnError(f"cannot read --input {text[:80]}. Write it as NAME=1x3x224x224:f32.")
        name, sizes, dtype = found.groups()
        shape = () if sizes == "scalar" else tuple(map(int, sizes.split("x")))
        if len(shape) > MOST_AXES or math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
            raise KilnError(
                f"--input {name} is past the limit of {MOST_AXES} axes and {MOST_ELEMENTS:,} "
                "elements."
            )
        if dtype is not None and dtype not in BY_NAME:
            raise KilnError(f"unknown dtype '{dtype}'. {did_you_mean(dtype, BY_NAME)}")
        return InputShape(name, shape, BY_NAME[dtype] if dtype else None)


@dataclass(frozen=True)
class DynamicAxis:
    name: str
    axis: int
    minimum: int
    maximum: int | None

    @staticmethod
    def parse(text: str) -> "DynamicAxis":
        found = re.fullmatch(rf"([^=]+):([0-9]{{1,2}})(?:=({_NUMBER})?\.\.({_NUMBER})?)?", text)
        if not found:
            raise KilnError(f"cannot read --dynamic {text[:80]}. Write it as NAME:AXIS=MIN..MAX.")
        minimum, maximum = int(found[3] or 0), int(found[4]) if found[4] else None
        if max(minimum, maximum or 0) > MOST_ELEMENTS:
            raise KilnError(f"--dynamic {text} is past the limit of {MOST_ELEMENTS:,}.")
        if maximum is not None and maximum <= max(minimum, 1):
            raise KilnError(f"--dynamic {text} needs a maximum above its minimum, and above 1.")
        return DynamicAxis(found[1], int(found[2]), minimum, maximum)
