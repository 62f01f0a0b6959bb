"""The errors that users see."""

import difflib
from collections.abc import Iterable


class KilnError(Exception):
    """Something that the caller can put right. The message names the cause and the remedy."""


class UnsupportedError(KilnError):
    """The model needs something that the target cannot do."""


class MismatchError(KilnError):
    """A module's results differ from eager PyTorch's."""


class UnavailableError(KilnError):
    """This machine cannot run the module."""


def summarize(error: BaseException, limit: int = 400) -> str:
    """Returns the first paragraph of another library's error, short enough to quote."""
    text = " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 1] + "…"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    names = list(choices)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(names)}."
