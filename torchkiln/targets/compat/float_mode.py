"""Turning off the flushing of subnormal numbers, which IREE turns on for every CPU kernel."""

import re
from typing import NamedTuple

from torchkiln.common.cpus import ENABLE_AMX, KEEP_SUBNORMALS, RESTORE_FLOAT_MODE
from torchkiln.targets.compat.edits import edit


class _ControlRegister(NamedTuple):
    """The floating-point control register, as assembly that reads and writes operand 0."""

    read: str
    write: str
    flushing_bits: int


_BELOW_THE_RED_ZONE = "leaq -136(%rsp), %rsp; {}; leaq 136(%rsp), %rsp"
CONTROL_REGISTERS = {
    "x86_64": _ControlRegister(
        _BELOW_THE_RED_ZONE.format("stmxcsr (%rsp); movl (%rsp), ${0:k}"),
        _BELOW_THE_RED_ZONE.format("movl ${0:k}, (%rsp); ldmxcsr (%rsp)"),
        0x8040,
    ),
    "aarch64": _ControlRegister("mrs $0, fpcr", "msr fpcr, $0", 1 << 24 | 1 << 19),
}
# Linux lets a process use AMX only after arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA), which
# IREE's runtime never calls.
_ENABLING_AMX = f"""
    func.func private @{ENABLE_AMX}() {{
      llvm.inline_asm has_side_effects
        "movl $$158, %eax; movl $$0x1023, %edi; movl $$18, %esi; syscall",
        "~{{rax}},~{{rdi}},~{{rsi}},~{{rcx}},~{{r11}},~{{flags}},~{{memory}}" : () -> ()
      return
    }}
"""
# One of IREE's own kernels, in the `llvm` dialect.
_KERNEL = re.compile(r"^( *)(llvm\.func @\S*_dispatch_\d+.*\{\n)((?s:.*?))^\1\}", re.MULTILINE)


def _writing(architecture: str, value: str) -> str:
    write = CONTROL_REGISTERS[architecture].write
    return f'llvm.inline_asm has_side_effects "{write}", "r,~{{memory}}" {value} : (i64) -> ()\n'


def _keeping(architecture: str) -> str:
    """Returns MLIR that turns flushing off, and leaves the old mode in `%mode`."""
    register = CONTROL_REGISTERS[architecture]
    return (
        f'%mode = llvm.inline_asm has_side_effects "{register.read}", "=r" : () -> i64\n'
        f"%others = llvm.mlir.constant({~register.flushing_bits} : i64) : i64\n"
        f"%exact = llvm.and %mode, %others : i64\n{_writing(architecture, '%exact')}"
    )


def library(architecture: str) -> str:
    """Returns the functions that our kernels call, as MLIR."""
    return (
        _ENABLING_AMX * (architecture == "x86_64")
        + f"""
        func.func private @{KEEP_SUBNORMALS}() -> i64 {{
          {_keeping(architecture)}
          return %mode : i64
        }}
        func.func private @{RESTORE_FLOAT_MODE}(%mode: i64) {{
          {_writing(architecture, "%mode")}
          return
        }}
    """
    )


def in_irees_kernels(architecture: str, module: str) -> str:
    """Turns flushing off in IREE's own kernels, in the text of its `executable-targets` stage."""

    def amended(kernel: re.Match[str]) -> str:
        body = kernel[3].replace("llvm.return", f"{_writing(architecture, '%mode')}llvm.return")
        return f"{kernel[2]}{_keeping(architecture)}{body}}}"

    exports = r"hal\.executable\.export \w+ @\S*_dispatch_\d"
    return edit(module, _KERNEL, amended, one_for_each=exports, what="its CPU kernels")
