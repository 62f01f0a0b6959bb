"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchkiln.common.errors import KilnError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Refuses a bad output path early, so that a long compile does not end at one."""
    target = Path(path)
    try:
        target.stat()
    except FileNotFoundError:
        if not target.parent.is_dir():
            raise KilnError(
                f"cannot write {target}: the folder {target.parent} does not exist."
            ) from None
    except (OSError, ValueError) as error:
        raise KilnError(f"cannot write {target}: {getattr(error, 'strerror', error)}.") from None
    if target.is_dir():
        raise KilnError(f"cannot write {target}: it is a folder. Name a file.")
    folder = Path(os.path.realpath(target)).parent
    if (target.is_file() or not target.exists()) and not os.access(folder, os.W_OK | os.X_OK):
        raise KilnError(f"cannot write {target}: the folder {folder} is not writable.")


def has_content(path: PathLike) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def start_of(path: PathLike, count: int) -> bytes:
    """Returns a file's first bytes, or none if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError:
        return b""


def read_bytes(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise KilnError(f"cannot read {path}: {error.strerror}.") from None


def refusal_to_replace(path: PathLike, kind: str) -> KilnError:
    return KilnError(
        f"cannot write {path}: it exists, and is not {kind}. Name another file, or delete this "
        "one first."
    )


def check_not_an_input(path: PathLike, inputs: Iterable[PathLike]) -> None:
    for given in filter(os.path.isfile, inputs) if os.path.isfile(path) else ():
        if os.path.samefile(path, given):
            raise KilnError(f"writing {path} would overwrite the input {given}. Name another file.")


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    try:
        with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
            yield folder
    except OSError as error:
        if error.errno not in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EFBIG,
            errno.EROFS,
            errno.EACCES,
            errno.ENOENT,
        ):
            raise
        raise KilnError(
            f"cannot write temporary files: {error.strerror}. Free some space, or set TMPDIR to "
            "another folder."
        ) from None


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path that takes the place of `path` if the block completes."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".kiln-{os.urandom(6).hex()}.tmp")
    try:
        if target.exists() and not target.is_file():
            yield target  # A device or a pipe, such as /dev/null, must not be renamed over.
            return
        if target.exists():  # From the start, so that a private file is never readable.
            temporary.touch(0o600)
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise KilnError(f"cannot write {path}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
