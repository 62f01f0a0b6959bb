"""Running an MLIR tool in a process of its own, so that its crashes become errors."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from torchkiln.common.errors import KilnError

_ERROR = re.compile(r"^(?:(.*?):(\d+):\d+: |.*?: )?error: (.*)", re.M)
# MLIR and LLVM make many small objects. With glibc, these save a tenth of their time.
_MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=10000"}


class Diagnostic(NamedTuple):
    line: str | None  # In the user's source.
    message: str


def run_tool(
    name: str, command: Sequence[str], folder: Path, time_limit: float
) -> tuple[int, list[Diagnostic]]:
    """Runs a tool. Returns its exit status, and the errors that it printed."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            capture_output=True,
            timeout=time_limit,
            stdin=subprocess.DEVNULL,
            env={**_MALLOC, **os.environ},
        )
    except subprocess.TimeoutExpired:
        raise KilnError(
            f"{name} ran past the limit of {time_limit:g} s. Raise it with --time-limit."
        ) from None
    return done.returncode, [
        Diagnostic(f"{PurePath(file).name}:{line}" if file and line != "0" else None, message)
        for file, line, message in _ERROR.findall(done.stderr.decode(errors="replace"))
    ]
