"""Keeping the host program of a CPU module, which a library is made from.

IREE has no option to write it, so it is taken from a dump of the IR between two passes.
"""

import re
import zlib
from pathlib import Path

from torchkiln.targets.compat.edits import StaleWorkaround, edit

FLAGS = ("--mlir-print-ir-before=iree-hal-conversion", "--mlir-print-ir-tree-dir=dumps")
_KERNELS = re.compile(r"^      builtin\.module .*\n(?:       .*\n|\n)*+      \}\n", re.MULTILINE)


def read_dump(folder: Path) -> bytes:
    """Returns the program's text without its kernels, compressed."""
    if len(dumps := list(folder.glob("dumps/*/*.mlir"))) != 1:
        raise StaleWorkaround("its dumps")
    variants = r"\n    hal\.executable\.variant "
    text = edit(dumps[0].read_text("utf-8"), _KERNELS, "", one_for_each=variants, what="kernels")
    return zlib.compress(text.encode())
