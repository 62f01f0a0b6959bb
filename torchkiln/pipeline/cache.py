"""The compile cache: IREE's output, kept by a hash of all that it is made from, but the weights.

The cache only saves time: whatever goes wrong with it, the compile goes on.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import time
from pathlib import Path

import msgspec
import platformdirs

from torchkiln.common.errors import KilnError
from torchkiln.common.files import replacing
from torchkiln.common.options import Options
from torchkiln.ir.program import Program
from torchkiln.lowering.kernels.dispatch import KernelTable
from torchkiln.pipeline.package import versions
from torchkiln.targets import Target
from torchkiln.targets.iree import Code

_DEFAULT_MEGABYTES = 4096
_ENTRY = re.compile(r"[0-9a-f]{64}\.(code|vmfb|weights)")  # The first release wrote the last two.
_ABANDONED_SECONDS = 24 * 3600


def _folder() -> Path:
    return Path(os.environ.get("KILN_CACHE_DIR") or platformdirs.user_cache_dir("torchkiln"))


def _limit() -> float:
    text = os.environ.get("KILN_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise KilnError(f"KILN_CACHE_MB must be a number of megabytes, not '{text}'.")
    return float(text) * 1e6


@functools.cache
def _own_code() -> bytes:
    """Hashes this package's source, since the version alone would miss a change in a checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def key_for(program: Program, kernels: KernelTable, target: Target, options: Options) -> str:
    """Returns the key of a program whose weights are detached, and whose kernels are not yet
    emitted.
    """
    shaping = dataclasses.replace(options, verify=True, samples=True, time_limit=1, weights=None)
    plans = [(kernel.name, key) for key, kernel in kernels.executables.items()]
    facts = (versions(), target, shaping, program.sizes.examples, program.sizes.ranges, plans)
    digest = hashlib.sha256(_own_code() + repr(facts).encode())
    module = program.module.operation
    digest.update(module.get_asm(binary=True, print_generic_op_form=True, assume_verified=True))
    return digest.hexdigest()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).hexdigest().encode()


def fetch(key: str) -> Code | None:
    path = _folder() / f"{key}.code"
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
        os.utime(path)
    except OSError:
        return None
    return (
        msgspec.msgpack.decode(content, type=Code) if checksum == _checksum(key, content) else None
    )


def store(key: str, code: Code) -> None:
    folder, limit = _folder(), _limit()
    if len(code.image) > limit:
        return
    content = msgspec.msgpack.encode(code)
    with contextlib.suppress(KilnError, OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Its entries are native code.
        with replacing(folder / f"{key}.code") as temporary:
            temporary.write_bytes(_checksum(key, content) + b"\n" + content)
        _trim(folder, limit)


def _trim(folder: Path, limit: float) -> None:
    """Removes the least recently used entries, and nothing that is not ours."""
    entries: dict[Path, os.stat_result] = {}
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Another compile may be trimming too.
            status = path.stat()
            if _ENTRY.fullmatch(path.name):
                entries[path] = status
            elif path.match(".kiln-*.tmp") and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
        if (limit := limit - entries[path].st_size) < 0:
            path.unlink(missing_ok=True)
