"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from torchkiln.common.errors import KilnError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Refuse early, so that a long compile does not end at a bad output path."""
    target = Path(path)
    if target.is_dir():
        raise KilnError(f"cannot write {target}: it is a folder. Name a file.")
    if not target.parent.is_dir():
        raise KilnError(f"cannot write {target}: the folder {target.parent} does not exist.")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block completes."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".kiln-{secrets.token_hex(6)}.tmp")
    try:
        if target.exists() and not target.is_file():
            yield target  # A device or a pipe, such as /dev/null, must not be renamed over.
            return
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise KilnError(f"cannot write {path}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
