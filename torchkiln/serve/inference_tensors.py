"""The Open Inference Protocol's tensors: in JSON, or as bytes after it."""

import math
import struct
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from torchkiln.common.dtypes import BY_NAME, dtype_of
from torchkiln.serve.protocol import Fields, Refusal

Name = Annotated[str, Meta(max_length=256)]
BYTES = "BYTES"
_LENGTH = struct.Struct("<I")
_KINDS = {"u": "UINT", "i": "INT", "f": "FP"}
DATATYPES = {x: x.upper() if x[0] == "b" else _KINDS[x[0]] + x[1:] for x in BY_NAME}
_DTYPES = {datatype: BY_NAME[name] for name, datatype in DATATYPES.items()}


class _Parameters(Fields):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None


class Input(Fields):
    name: Name
    shape: Annotated[list[Annotated[int, Meta(ge=0, lt=1 << 31)]], Meta(max_length=16)]
    datatype: str
    data: list[Any] | None = None
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)

    def array(self, raw: bytes | None) -> np.ndarray:
        """`raw` has its bytes, if it is not in the JSON. BYTES give an array of objects."""
        if self.datatype not in (BYTES, *_DTYPES) or (raw is None) == (self.data is None):
            raise Refusal(f"input '{self.name}' needs a known datatype, and its data given once.")
        try:
            flat = self._from_json() if raw is None else self._from_bytes(raw)
            return flat.reshape(self.shape)
        except (ValueError, ArithmeticError, struct.error):
            raise Refusal(
                f"input '{self.name}' is not {math.prod(self.shape)} values of {self.datatype}."
            ) from None

    def _from_json(self) -> np.ndarray:
        values = np.array(self.data, object).ravel()
        dtype = _DTYPES.get(self.datatype)
        kinds = (
            {str}
            if dtype is None
            else {bool}
            if dtype.name == "bool"
            else {int, float}
            if dtype.is_float
            else {int}
        )
        if not set(map(type, values)) <= kinds:
            raise ValueError
        if dtype is None:
            return np.array([x.encode() for x in values], object)
        with np.errstate(over="raise"):
            return np.array(values.tolist(), dtype.numpy)

    def _from_bytes(self, raw: bytes) -> np.ndarray:
        if self.datatype == BYTES:
            return np.array(list(_strings_in(raw)), object)
        if self.datatype == "BOOL":
            return np.frombuffer(raw, np.uint8) != 0
        return np.frombuffer(raw, _DTYPES[self.datatype].numpy).copy()


def _strings_in(raw: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(raw):
        start = end + _LENGTH.size
        if (end := start + _LENGTH.unpack_from(raw, end)[0]) > len(raw):
            raise ValueError
        yield raw[start:end]


def output_of(name: str, array: np.ndarray, *, is_binary: bool) -> tuple[dict[str, Any], bytes]:
    """Returns its JSON, and any bytes that follow. An array of objects holds strings."""
    is_text = array.dtype == object
    datatype = BYTES if is_text else DATATYPES[dtype_of(array).name]
    head = {"name": name, "shape": list(array.shape), "datatype": datatype}
    if not is_binary:
        return head | {"data": array.ravel().tolist()}, b""
    strings = (x.encode() for x in array.flat)
    raw = b"".join(_LENGTH.pack(len(x)) + x for x in strings) if is_text else array.tobytes()
    return head | {"parameters": {"binary_data_size": len(raw)}}, raw
