"""From the `llvm` dialect to a shared library, with the tools in IREE's and torch-mlir's wheels."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from torchkiln.common.errors import KilnError
from torchkiln.common.files import temporary_folder
from torchkiln.common.options import DEFAULT_TIME_LIMIT
from torchkiln.native.data import Section
from torchkiln.native.llvm_text import ModuleText
from torchkiln.targets.iree import tool
from torchkiln.targets.tools import run_tool

_TO_LLVM = "builtin.module(arith-expand,convert-to-llvm,reconcile-unrealized-casts)"
# No wheel has `llc`. But IREE dumps an executable's bitcode before it hides its symbols, and lld
# compiles bitcode.
_EXECUTABLE = """hal.executable @host {{ hal.executable.variant @v target(<"llvm-cpu", "static", {{
  cpu = "generic", cpu_features = "", target_triple = "{architecture}-unknown-linux-gnu",
  link_embedded = false, link_static = true, static_library_output = "unused.o",
  debug_symbols = false}}>) {{ {module} }} }}"""
_DUMP = "hal.executable(iree-hal-serialize-all-executables{dump-intermediates-path=dump})"
_EMULATIONS = {"x86_64": "elf_x86_64", "aarch64": "aarch64linux"}
# The weights come last, so that however large they are, code is near all that it addresses.
_LAYOUT = """
PHDRS {{
  headers PT_PHDR PHDRS; constants PT_LOAD FILEHDR PHDRS FLAGS(4); code PT_LOAD FLAGS(5);
  variables PT_LOAD FLAGS(6); dynamic PT_DYNAMIC FLAGS(6); weights PT_LOAD FLAGS(4);
  stack PT_GNU_STACK FLAGS(6);
}}
SECTIONS {{
  . = SIZEOF_HEADERS;
  .dynsym : {{ *(.dynsym) }} :constants
  .rodata : {{ *(.rodata .rodata.*) }}
  . += CONSTANT(MAXPAGESIZE);
  .text : {{ *(.text .text.*) }} :code
  .plt : {{ *(.plt) }}
  .kernels : ALIGN({code.alignment}) {{ {code.symbol} = .; {code.symbol}.bin(.data) }}
  . += CONSTANT(MAXPAGESIZE);
  .data : {{ *(.data.*) }} :variables
  .dynamic : {{ *(.dynamic) }} :variables :dynamic
  .got : {{ *(.got .got.plt) }} :variables
  .bss : {{ *(.bss .bss.*) }}
  . += CONSTANT(MAXPAGESIZE);
  .weights : ALIGN({data.alignment}) {{ {data.symbol} = .; {data.symbol}.bin(.data) }} :weights
}}
"""


def _run(name: str, folder: Path, *arguments: str) -> None:
    status, errors = run_tool(name, [tool(name), *arguments], folder, DEFAULT_TIME_LIMIT)
    if status:
        cause = errors[0].message[:240] if errors else f"it ended with status {status}"
        raise KilnError(f"{name} could not make the library: {cause}.")


def _write_bitcode(module: ModuleText, architecture: str, folder: Path) -> Path:
    with ir.Context():
        parsed = ir.Module.parse(str(module))
        PassManager.parse(_TO_LLVM).run(parsed.operation)
        # IREE is built on another LLVM revision, and only the generic form is stable.
        generic = parsed.operation.get_asm(print_generic_op_form=True)
    text = _EXECUTABLE.format(architecture=architecture, module=generic)
    (folder / "host.mlir").write_text(text, "utf-8")
    pipeline = f"--pass-pipeline=builtin.module({_DUMP})"
    _run("iree-opt", folder, "host.mlir", "-o", os.devnull, pipeline)
    (bitcode,) = folder.glob("dump/*.codegen.bc")
    return bitcode


def link(
    module: ModuleText, code: Section, data: Section, exports: Sequence[str], architecture: str
) -> np.ndarray:
    """Returns the library's bytes."""
    with temporary_folder() as name:
        folder, flags = Path(name), ("-flavor", "gnu", "-m", _EMULATIONS[architecture], "-shared")
        bitcode = _write_bitcode(module, architecture, folder)
        for section in (code, data):
            section.write(folder / f"{section.symbol}.bin")
        (folder / "layout").write_text(_LAYOUT.format(code=code, data=data))
        (folder / "exports").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};")
        # An empty library of that name is enough for the linker to record that it is needed.
        needed = ["libc.so.6", *["libm.so.6"] * module.needs_libm]
        for library in needed:
            _run("iree-lld", folder, *flags, "-o", library, "--format=binary", "exports")
        _run(
            "iree-lld",
            folder,
            *flags,
            *("-o", "library", "-T", "layout", "--version-script=exports", "--strip-all"),
            *("-z", "now", "-z", "norelro", str(bitcode), *needed),
            *("--format=binary", f"{code.symbol}.bin", f"{data.symbol}.bin"),
        )
        return np.fromfile(folder / "library", np.uint8)
