"""What differs by architecture. In a library for Arm, `aarch64.py` takes this module's place."""

from torchkiln.native.host_runtime.language import assembly, stack_bytes
from torchkiln.native.host_runtime.tables import Feature
from torchkiln.targets.compat.float_mode import CONTROL_REGISTERS

FLOAT_MODE = CONTROL_REGISTERS["x86_64"]
PAUSE = "pause"
SYS_FUTEX, SYS_SCHED_GETAFFINITY = 202, 204

_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID = (
    "movl ${0:k}, %eax; movl ${1:k}, %ecx; cpuid; "
    "movq %rax, ($2); movq %rbx, 8($2); movq %rcx, 16($2); movq %rdx, 24($2)"
)
_CLOBBERS = "r,r,r,~{rax},~{rbx},~{rcx},~{rdx},~{memory}"
_XGETBV = "xorl %ecx, %ecx; xgetbv"
_XCR0 = 0  # In a leaf's place: the register that says which vector state the system saves.
_OSXSAVE = 1 << 27


def _bits(leaf: int, register: int, *bits: int, subleaf: int = 0) -> Feature:
    return Feature(leaf, subleaf, register, sum(1 << bit for bit in bits))


FEATURES = {
    "SSE3": [_bits(1, _ECX, 0)],
    "SSSE3": [_bits(1, _ECX, 9)],
    "SSE41": [_bits(1, _ECX, 19)],
    "SSE42": [_bits(1, _ECX, 20)],
    "POPCNT": [_bits(1, _ECX, 23)],
    "AVX": [_bits(1, _ECX, 28), _bits(_XCR0, _EAX, 1, 2)],
    "AVX2": [_bits(7, _EBX, 3, 5, 8)],  # With BMI1 and BMI2.
    "FMA3": [_bits(1, _ECX, 12)],
    "F16C": [_bits(1, _ECX, 29)],
    "AVXVNNI": [_bits(7, _EAX, 4, subleaf=1)],
    "AVX512F": [_bits(7, _EBX, 16), _bits(_XCR0, _EAX, 5, 6, 7)],
    "AVX512CD": [_bits(7, _EBX, 28)],
    "AVX512BW": [_bits(7, _EBX, 30)],
    "AVX512DQ": [_bits(7, _EBX, 17)],
    "AVX512VL": [_bits(7, _EBX, 31)],
    "AVX512VNNI": [_bits(7, _ECX, 11)],
    "AVX512BF16": [_bits(7, _EAX, 5, subleaf=1)],
    "AMXBF16": [_bits(7, _EDX, 22, 24), _bits(_XCR0, _EAX, 17, 18)],
    "AMXINT8": [_bits(7, _EDX, 25)],
}


def _cpuid(leaf: int, subleaf: int, register: int) -> int:
    registers: list[int] = stack_bytes(32)
    assembly(_CPUID, _CLOBBERS, leaf, subleaf, registers)
    return registers[register]


def feature_bits(feature: Feature) -> int:
    if feature.leaf != _XCR0:
        is_known = feature.leaf <= _cpuid(0, 0, _EAX)
        return _cpuid(feature.leaf, feature.subleaf, feature.register) if is_known else 0
    return assembly(_XGETBV, "={rax},~{rcx},~{rdx}") if _cpuid(1, 0, _ECX) & _OSXSAVE else 0
