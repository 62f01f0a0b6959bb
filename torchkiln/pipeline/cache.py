"""Finished modules, kept by a hash of everything that they were made from.

The key is taken after the import, so it covers exactly what our passes and IREE get to see. The
cache only saves time: whatever goes wrong with it, the compile goes on.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import time
from pathlib import Path

import numpy as np
import platformdirs

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.frontend.importer import Imported
from torchkiln.ir.program import Program
from torchkiln.pipeline.packaging import versions
from torchkiln.runtime import weights as weights_file
from torchkiln.runtime.buffers import aligned_copy, bytes_of
from torchkiln.runtime.engine import Engine
from torchkiln.runtime.module import Module, engine_of, read_archive
from torchkiln.targets import Target

_DEFAULT_MEGABYTES = 4096
_ENTRY = re.compile(r"[0-9a-f]{64}")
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
    """The version alone would miss a change in a checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def key_for(program: Program, imported: Imported, target: Target, options: Options) -> str:
    shaping = dataclasses.replace(options, verify=True, samples=True, time_limit=1)
    arrays = [*program.weights.arrays.items(), *imported.state]
    layouts = [(name, x.shape, x.strides, str(x.dtype)) for name, x in arrays]
    digest = hashlib.sha256(_own_code())
    digest.update(
        repr((versions(), target, shaping, imported.signatures, program.examples, layouts)).encode()
    )
    digest.update(
        program.module.operation.get_asm(
            binary=True, enable_debug_info=True, print_generic_op_form=True, assume_verified=True
        )
    )
    for _, array in arrays:
        digest.update(
            bytes_of(array.transpose(np.argsort(array.strides, kind="stable")[::-1])).data
        )
    return digest.hexdigest()


def fetch(key: str) -> Module | None:
    path = _folder() / f"{key}.vmfb"
    try:
        archive, content = read_archive(path), None
        if expected := archive.metadata.weights:
            content = aligned_copy(
                weights_file.open_file(path.with_suffix(".weights"), expected, True)
            )
        os.utime(path)
    except (KilnError, OSError):
        return None
    return Module(Engine(archive, content))


def store(key: str, module: Module) -> None:
    engine, folder, limit = engine_of(module), _folder(), _limit()
    if sum(array.size for array in engine.memory) > limit:
        return
    with contextlib.suppress(KilnError, OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Its entries are native code.
        engine.write(folder / f"{key}.vmfb", folder / f"{key}.weights")
        _trim(folder, limit)


def _trim(folder: Path, limit: float) -> None:
    """Remove the least recently used entries, and nothing that is not ours."""
    entries: dict[str, list[tuple[Path, os.stat_result]]] = {}
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Another compile may be trimming too.
            status = path.stat()
            if _ENTRY.fullmatch(path.stem) and path.suffix in (".vmfb", ".weights"):
                entries.setdefault(path.stem, []).append((path, status))
            elif path.match(".kiln-*.tmp") and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    for files in sorted(entries.values(), key=lambda files: -max(x.st_mtime_ns for _, x in files)):
        limit -= sum(status.st_size for _, status in files)
        for path, _ in files if limit < 0 else ():
            path.unlink(missing_ok=True)
