"""Element types, and their spellings in NumPy, PyTorch and MLIR."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    _numpy_name: str

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BF16:
            import ml_dtypes  # noqa: F401  It names the type. Importing it takes half a second.
        return np.dtype(self._numpy_name)

    @property
    def is_float(self) -> bool:
        return "f" in self.name

    @property
    def is_unsigned(self) -> bool:
        return self.name.startswith("u") or self is BOOL

    @property
    def bytes(self) -> int:
        return 2 if self is BF16 else self.numpy.itemsize

    @property
    def mlir(self) -> str:
        """The builtin type, which has no sign."""
        return "i1" if self is BOOL else self.name.replace("u", "i")

    @property
    def torch_mlir(self) -> str:
        if self.is_float or self is BOOL:
            return self.mlir
        return ("u" if self.is_unsigned else "s") + self.mlir

    @property
    def widened(self) -> "DType":
        """The type that arithmetic on this type is done in."""
        return F32 if self in (F16, BF16) else self

    @property
    def limits(self) -> tuple[float, float]:
        if self.is_float:
            return -np.inf, np.inf
        if self is BOOL:
            return 0, 1
        return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)

    def __repr__(self) -> str:
        return self.name


BOOL = DType("bool", "bool")
U8 = DType("u8", "uint8")
U16 = DType("u16", "uint16")
U32 = DType("u32", "uint32")
U64 = DType("u64", "uint64")
I8 = DType("i8", "int8")
I16 = DType("i16", "int16")
I32 = DType("i32", "int32")
I64 = DType("i64", "int64")
F16 = DType("f16", "float16")
BF16 = DType("bf16", "bfloat16")
F32 = DType("f32", "float32")
F64 = DType("f64", "float64")

_ALL = (BOOL, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
_BY_NUMPY = {dtype.numpy: dtype for dtype in _ALL if dtype is not BF16}
BY_MLIR = {dtype.mlir: dtype for dtype in _ALL} | {dtype.torch_mlir: dtype for dtype in _ALL}
# The numbers of c10::ScalarType, which torch-mlir passes as integers.
BY_TORCH_CODE = {0: U8, 1: I8, 2: I16, 3: I32, 4: I64, 5: F16, 6: F32, 7: F64, 11: BOOL, 15: BF16}


def find_dtype(dtype: np.dtype[Any]) -> DType | None:
    return _BY_NUMPY.get(dtype) or (BF16 if dtype.name == "bfloat16" else None)


def dtype_of(array: np.ndarray) -> DType:
    found = find_dtype(array.dtype)
    assert found, array.dtype
    return found


def promote(first: DType, second: DType) -> DType:
    """Returns the common type of two, as `torch.promote_types` does."""
    if first.is_float != second.is_float:
        return first if first.is_float else second
    if {first, second} == {F16, BF16}:
        return F32
    if first.is_float:
        return max(first, second, key=lambda dtype: dtype.bytes)
    return _BY_NUMPY[np.promote_types(first.numpy, second.numpy)]
