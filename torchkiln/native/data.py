"""The library's constant data: the weights, the other constants and the first state."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import BY_MLIR
from torchkiln.native.llvm_text import Address
from torchkiln.runtime.memory.buffers import bytes_of
from torchkiln.targets.compat.edits import StaleWorkaround

_COMPOSITE = re.compile(r"#util\.composite<(\d+)xi8, \[\n(.*),\n\]>", re.S)
_WEIGHT = re.compile(r"dense_resource<(\w+)> : .*")
_ELEMENTS = re.compile(r"dense<(.*)> : \w+<((?:\d+x)*)(\w+)>")


class Section:
    """Bytes that the linker places at a symbol."""

    def __init__(self, symbol: str, alignment: int = CACHE_LINE) -> None:
        self.symbol, self.alignment = symbol, alignment
        self._pieces: list[np.ndarray] = []
        self._size = 0

    def add(self, content: np.ndarray, *, is_aligned: bool = True) -> Address:
        padding = -self._size % self.alignment if is_aligned else 0
        self._pieces += [np.zeros(padding, np.uint8), bytes_of(content)]
        self._size += padding + content.nbytes
        return Address(self.symbol, self._size - content.nbytes)

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(piece.data for piece in self._pieces)
            file.write(b"\0")  # So that even an empty tensor's address is inside.


def add_constant(
    section: Section, attribute: str, weights: Mapping[str, np.ndarray]
) -> tuple[Address, dict[str, Address]]:
    """Adds a constant that IREE has packed. Returns its address, and that of each weight in it."""
    composite = _COMPOSITE.fullmatch(attribute)
    members = [x.strip() for x in composite[2].split(",\n")] if composite else [attribute]
    start, places = section.add(np.zeros(0, np.uint8)), {}
    for member in members:
        if weight := _WEIGHT.fullmatch(member):
            places[weight[1]] = section.add(weights[weight[1]], is_aligned=False)
        else:
            section.add(_elements(member), is_aligned=False)
    end = section.add(np.zeros(0, np.uint8), is_aligned=False)
    if composite and end.offset - start.offset != int(composite[1]):
        raise StaleWorkaround("its constants")
    return start, places


def _elements(attribute: str) -> np.ndarray:
    if not (found := _ELEMENTS.fullmatch(attribute)):
        raise StaleWorkaround("its constants")
    literal, shape, dtype = found[1], found[2], BY_MLIR[found[3]]
    if literal.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(literal[3:-1]), np.uint8)

    def element(text: str) -> np.ndarray:
        if dtype.is_float and not text.startswith("0x"):
            return np.array(float(text), dtype.numpy)
        bits = text == "true" if text.isalpha() else int(text, 0)
        return np.array(bits % 256**dtype.bytes, f"u{dtype.bytes}").view(dtype.numpy)

    values = np.array([element(x) for x in re.findall(r"[^][, ]+", literal)], dtype.numpy)
    return np.resize(values, math.prod(map(int, shape.split("x")[:-1])))
