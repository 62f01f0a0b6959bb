"""The PTX instructions that kernels ask for by name, as LLVM's intrinsics.

An address counts bytes. A word is a 32-bit register of packed elements.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith, memref

from torchkiln.common.dtypes import BF16, F16, F32, I8, I32, U8, DType
from torchkiln.dialect.scalar import Scalar, select
from torchkiln.ir.builder import OPAQUE_LLVM, create, intrinsic, parse_type, value_of
from torchkiln.ir.index import Index, RuntimeIndex, to_integer
from torchkiln.lowering.gpu.vectors import (
    SCALARS,
    WIDEST,
    ThreadVectors,
    join,
    load_aligned,
    store_aligned,
)
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import held_as, integer, wrap

_GLOBAL, _SHARED = "!llvm.ptr<1>", "!llvm.ptr<3>"
_REGISTERS = {"f32": "f", "i32": "r", "i64": "l"}
_MMA = {
    F32: "m16n8k8.row.col.tf32",
    F16: "m16n8k16.row.col.f32.f32",
    BF16: "m16n8k16.row.col.bf16",
    I8: "m16n8k32.row.col.s8",
    U8: "m16n8k32.row.col.u8.s8",
}


def _call(name: str, operands: Sequence[ir.Value] = (), result: str = "") -> ir.Operation:
    return intrinsic(f"llvm.nvvm.{name}", operands, *([parse_type(result)] if result else []))


def _struct_of(types: Sequence[str]) -> str:
    return f"!llvm.struct<({', '.join(types)})>"


def _members(struct: ir.Value, types: Sequence[str]) -> list[ir.Value]:
    return [
        value_of("llvm.extractvalue", [struct], parse_type(type), position=(i,))
        for i, type in enumerate(types)
    ]


def _call_for_four(name: str, operands: Sequence[ir.Value], element: str) -> list[ir.Value]:
    types = [element] * 4
    return _members(_call(name, operands, _struct_of(types)).result, types)


def assembly(
    text: str,
    results: Sequence[str] = (),
    starts: Sequence[ir.Value] = (),
    inputs: Sequence[ir.Value] = (),
) -> list[ir.Value]:
    """Inserts PTX that LLVM has no intrinsic for. `$0` and on are the results, and then the inputs.

    `results` are types. `starts`, if there are any, are what their registers hold before.
    """
    constraints = [f"={_REGISTERS[type]}" for type in results]
    constraints += [_REGISTERS[str(x.type)] for x in inputs]
    constraints += [*map(str, range(len(starts))), "~{memory}"]
    op = create(
        f"{OPAQUE_LLVM}.inline_asm",
        [*inputs, *starts],
        [parse_type(_struct_of(results))] if results else [],
        asm_string=text,
        constraints=",".join(constraints),
        has_side_effects=ir.UnitAttr.get(),
    )
    return _members(op.result, results) if results else []


def _bitcast(value: ir.Value, type: str) -> ir.Value:
    return value_of("llvm.bitcast", [value], parse_type(type))


def _start_of(buffer: ir.Value) -> RuntimeIndex:
    return RuntimeIndex(memref.extract_aligned_pointer_as_index(buffer))


def _pointer(address: Index, type: str) -> ir.Value:
    # Addresses stay integers until here: IREE cannot read torch-mlir's `llvm.getelementptr`.
    return value_of("llvm.inttoptr", [to_integer(address)], parse_type(type))


@dataclass(frozen=True)
class Shared:
    """An address in shared memory."""

    memory: Memory  # Of bytes.
    offset: Index = 0

    def __add__(self, bytes: Index) -> "Shared":
        return Shared(self.memory, self.offset + bytes)

    @property
    def address(self) -> Index:
        return _start_of(self.memory.memref) + self.offset

    @property
    def pointer(self) -> ir.Value:
        return _pointer(self.address, _SHARED)

    def load(self, dtype: DType, lanes: int) -> Scalar:
        type = f"vector<{lanes}x{held_as(dtype)}>" if lanes > 1 else held_as(dtype)
        bytes = load_aligned(self.memory, self.offset, lanes * dtype.bytes)
        return wrap(_bitcast(bytes.detail.value, type), dtype)

    def store(self, value: Scalar, lanes: int) -> None:
        count = lanes * value.dtype.bytes
        bytes = _bitcast(ThreadVectors(lanes).value(value), f"vector<{count}xi8>")
        store_aligned(self.memory, self.offset, wrap(bytes, I8), count)


def global_address(memory: Memory) -> Index:
    base, offset, *_ = memref.extract_strided_metadata(memory.memref)
    return _start_of(base) + RuntimeIndex(offset) * memory.dtype.bytes


def barrier() -> None:
    _call("barrier.cta.sync.aligned.all", [to_integer(0, "i32")])


def warp_barrier() -> None:
    _call("bar.warp.sync", [to_integer(-1, "i32")])


def start_copy(target: Shared, global_source: Index, present: Scalar) -> None:
    """Starts copying 16 bytes in the background.

    Unless `present`, it reads nothing and writes zeros.
    """
    bytes = SCALARS.number(select(present, integer(WIDEST, I32), 0))
    _call(
        "cp.async.cg.shared.global.16.s",
        [target.pointer, _pointer(global_source, _GLOBAL), bytes],
    )


def end_copy_group() -> None:
    _call("cp.async.commit.group")


def wait_for_copies(groups_left: int = 0) -> None:
    _call("cp.async.wait.group", [to_integer(groups_left, "i32")])


def load_matrices(row: Shared, *, transposed: bool = False) -> list[ir.Value]:
    """Loads a word of each of four 8-row matrices. Thread t names row t % 8 of matrix t // 8."""
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.b16"
    return _call_for_four(name, [row.pointer], "i32")


def multiply_add(
    dtype: DType, left: Sequence[ir.Value], right: Sequence[ir.Value], accs: Sequence[Scalar]
) -> list[Scalar]:
    """Adds the product of 16 rows by 8 columns, 32 bytes along K, to a 16 × 8 tile of
    accumulators.
    """
    words = [_bitcast(x, "vector<2xf16>") if dtype is F16 else x for x in (*left, *right)]
    wide = accs[0].dtype
    sums = _call_for_four(f"mma.{_MMA[dtype]}", [*words, *SCALARS.values(accs)], wide.mlir)
    return [wrap(value, wide) for value in sums]


def packed(first: Scalar, second: Scalar, dtype: DType) -> ir.Value:
    """Rounds two f32 numbers to 16 bits, and packs them into a word."""
    pair = ThreadVectors(2).value(join([first, second]))
    return _bitcast(arith.truncf(parse_type(f"vector<2x{dtype}>"), pair), "i32")


def as_tf32(word: ir.Value) -> ir.Value:
    """Rounds an f32 to the nearest TF32. A tensor core would only drop the low bits."""
    return _call("f2tf32.rna", [_bitcast(word, "f32")], "i32").result
