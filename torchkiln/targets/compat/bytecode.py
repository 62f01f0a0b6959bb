"""Making torch-mlir's bytecode readable to IREE, which is built on another LLVM revision."""

import mmap
from pathlib import Path

from torchkiln.ir.builder import OPAQUE_LLVM

# Bytecode holds these as text. One that is missed is an error in IREE's parser.
RESPELLED = {
    b"#gpu<dim x>": b"#gpu.dim<x>",
    b"#gpu<shuffle_mode xor>": b"#gpu.shuffle_mode<xor>",
    b"#gpu<shuffle_mode idx>": b"#gpu.shuffle_mode<idx>",
    OPAQUE_LLVM.encode(): b"llvm",
}


def respell(file: Path) -> None:
    with file.open("r+b") as written, mmap.mmap(written.fileno(), 0) as content:
        for ours, theirs in RESPELLED.items():
            if (start := content.find(ours + b"\0")) >= 0:
                content[start : start + len(ours)] = theirs
