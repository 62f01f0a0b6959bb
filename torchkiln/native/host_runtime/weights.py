"""What all handles share: the chosen level, the weights file and the prepared weights."""

from dataclasses import dataclass
from typing import Annotated

from torchkiln.native.host_runtime import libc
from torchkiln.native.host_runtime.language import (
    Error,
    Inline,
    global_struct,
    stack_bytes,
    word,
)
from torchkiln.native.host_runtime.memory import Pool, aligned
from torchkiln.native.host_runtime.tables import Level, WeightsFile, program

NO_MEMORY_TO_OPEN = "there is not enough memory to open the model."


@dataclass
class Shared:
    """It changes only under its lock, as the first handle opens and as the last one closes."""

    lock: Annotated[list[int], Inline(8)]  # Zeros are an unlocked `pthread_mutex_t`.
    handles: int
    level: Level
    weights: int  # The content of the weights file.
    own_weights: int  # The same, unless the caller supplied it.
    prepared: Annotated[list[Pool], Inline(1)]


shared: Shared = global_struct("shared", Shared)


def _open_beside(library: str, name: str) -> int:
    path = stack_bytes(libc.PATH_MAX)
    slash = libc.strrchr(library, ord("/"))
    length = slash + 1 - word(library) if slash else 0
    fits = libc.snprintf(path, libc.PATH_MAX, "%.*s%s", length, library, name) < libc.PATH_MAX
    return libc.fopen(path, "rbe") if fits else 0


def _open(file: WeightsFile) -> int:
    """Looks beside the library, and if that is a symbolic link, beside its target too."""
    found: list[str] = stack_bytes(32)
    real = stack_bytes(libc.PATH_MAX)
    if not libc.dladdr(program, found):
        return 0
    if stream := _open_beside(found[0], file.path):
        return stream
    return _open_beside(real, file.path) if libc.realpath(found[0], real) else 0


def _checksum(words: list[int], count: int) -> int:
    total = 0
    for i in range(count):
        total += (words[i] ^ words[i] >> 32) * (2 * i + 1)
    return total


def read_weights(file: WeightsFile) -> Error:
    """Takes a copy, so that changing the file later does no harm."""
    stream = _open(file)
    if not stream:
        return file.unreadable
    shared.weights = shared.own_weights = aligned(file.bytes + 1)
    count = libc.fread(shared.weights, 1, file.bytes + 1, stream) if shared.weights else 0
    libc.fclose(stream)
    if not shared.weights:
        return NO_MEMORY_TO_OPEN
    is_whole = count == file.bytes and _checksum(word(shared.weights), count // 8) == file.checksum
    return None if is_whole else file.damaged
