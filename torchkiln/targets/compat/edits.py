"""Editing IREE's text in a way that cannot silently do nothing."""

import functools
import re
from collections.abc import Callable
from importlib import metadata

from torchkiln.common.errors import KilnError

CHECKED_VERSION = "3.14.0"


class StaleWorkaround(KilnError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"IREE {_installed_version()} does not write {what} as torchkiln expects. "
            f"Run `pip install iree-base-compiler=={CHECKED_VERSION}`."
        )


def require_checked_version() -> None:
    """Refuses another IREE, in which even the looser tests might find nothing."""
    if _installed_version() != CHECKED_VERSION:
        raise StaleWorkaround("its output")


@functools.cache
def _installed_version() -> str:
    return metadata.version("iree-base-compiler")


def edit(
    text: str,
    pattern: re.Pattern[str],
    replacement: str | Callable[[re.Match[str]], str],
    *,
    one_for_each: str,
    what: str,
) -> str:
    """Replaces each match. There must be as many as of the regular expression `one_for_each`."""
    edited, count = pattern.subn(replacement, text)
    if count != len(re.findall(one_for_each, text)):
        raise StaleWorkaround(what)
    return edited
