"""The instructions that multiply narrow neighbours. Each operand is a vector of words."""

from torch_mlir import ir
from torch_mlir.dialects import vector

from torchkiln.common.dtypes import F32, I16, I32
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.ir.builder import intrinsic, parse_type, value_of
from torchkiln.lowering.kernels.vectors import Vectors, wrap

_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def bits(value: ir.Value, count: int, element: str) -> ir.Value:
    # MLIR rewrites a sign extension of a `vector.bitcast` as a zero extension.
    return value_of("llvm.bitcast", [value], parse_type(f"vector<{count}x{element}>"))


def _as_bytes(vectors: Vectors, words: Scalar) -> ir.Value:
    return bits(vectors.value(words), 4 * vectors.lanes, "i8")


def fenced(vectors: Vectors, total: Scalar) -> Scalar:
    """Keeps LLVM from regrouping the sums of unrolled steps, which would spill their products."""
    value = vectors.value(total.bitcast(F32))
    return wrap(intrinsic("llvm.arithmetic.fence", [value], value.type).result, F32).bitcast(I32)


def _accumulating(name: str, vectors: Vectors, total: Scalar, *factors: Scalar) -> Scalar:
    operands = [vectors.value(total), *(_as_bytes(vectors, x) for x in factors)]
    return wrap(intrinsic(name, operands, vectors.type(I32)).result, I32)


def vnni(vectors: Vectors, total: Scalar, unsigned: Scalar, signed: Scalar) -> Scalar:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * vectors.lanes}"
    return _accumulating(name, vectors, total, unsigned, signed)


def sdot(vectors: Vectors, total: Scalar, left: Scalar, right: Scalar) -> Scalar:
    return _accumulating("llvm.aarch64.neon.sdot", vectors, total, left, right)


def smmla(vectors: Vectors, total: Scalar, rows: Scalar, columns: Scalar) -> Scalar:
    """Multiplies two rows of eight by two columns of eight. The four sums go row by row."""
    return _accumulating("llvm.aarch64.neon.smmla", vectors, total, rows, columns)


def _of_bf16(name: str, vectors: Vectors, total: Scalar, *factors: Scalar) -> Scalar:
    halves = (bits(vectors.value(x), 2 * vectors.lanes, "bf16") for x in factors)
    return wrap(intrinsic(name, [vectors.value(total), *halves], vectors.type(F32)).result, F32)


def vdpbf16ps(vectors: Vectors, total: Scalar, left: Scalar, right: Scalar) -> Scalar:
    return _of_bf16("llvm.x86.avx512bf16.dpbf16ps.512", vectors, total, left, right)


def bfmmla(vectors: Vectors, total: Scalar, rows: Scalar, columns: Scalar) -> Scalar:
    """Multiplies two rows of four by two columns of four. The four sums go row by row."""
    return _of_bf16("llvm.aarch64.neon.bfmmla", vectors, total, rows, columns)


def pmaddwd(vectors: Vectors, left: ir.Value, right: Scalar) -> Scalar:
    """Sums pairs of 16-bit products.

    It is plain arithmetic that LLVM recognizes, so any CPU runs it.
    """
    count = 2 * vectors.lanes
    products = Vectors(count).value(wrap(left, I16).to(I32) * right.to(I32))
    even, odd = (vector.shuffle(products, products, list(range(i, count, 2))) for i in (0, 1))
    return wrap(even, I32) + wrap(odd, I32)


def pmaddubsw(vectors: Vectors, unsigned: Scalar, signed: Scalar) -> ir.Value:
    """Sums pairs of 8-bit products, which saturate at 16 bits."""
    operands = [_as_bytes(vectors, x) for x in (unsigned, signed)]
    name = f"llvm.x86.{_PMADDUBSW[vectors.lanes]}"
    return intrinsic(name, operands, Vectors(2 * vectors.lanes).type(I16)).result


def widened_pairs(vectors: Vectors, halves: ir.Value) -> Scalar:
    """Returns the sum of each word's two 16-bit numbers."""
    ones = Vectors(2 * vectors.lanes).value(number(1, I16))
    name = f"llvm.x86.{_PMADDWD[vectors.lanes]}"
    return wrap(intrinsic(name, [halves, ones], vectors.type(I32)).result, I32)
