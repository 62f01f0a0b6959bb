"""The text of a reply as its tokens come, up to the first stop string."""

import re
from collections.abc import Sequence

from torchkiln.runtime.generation.text import Text

# What transformers' `clean_up_tokenization_spaces` joins to the word before, in its order.
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_MAY_BE_JOINED = re.compile(r"(?: (?:n'?|'[vr]?)?)*\Z")
_MOST_JOINED = 32


class Transcript:
    def __init__(
        self, text: Text, prompt: Sequence[int], stops: Sequence[str], *, is_verbatim: bool = False
    ) -> None:
        """`prompt` is what the reply continues, if the two are to be joined."""
        self._text, self._stops, self._tokens = text, stops, list(prompt)
        self._cleans_spaces = text.cleans_spaces and not is_verbatim
        # Each token is decoded after a few before it, on which its spelling can depend.
        self._start, self._read = 0, len(prompt)
        self._settled = self._pending = ""  # A later token may yet change the second.
        # What a stop string can match but the text leaves out, each with its place in the text.
        self._hidden: list[tuple[int, str]] = []
        self._stop: int | None = None
        self._taken = 0

    @property
    def has_stopped(self) -> bool:
        return self._stop is not None

    def add(self, token: int) -> None:
        text, before = self._text, self._settled + self._pending
        if special := text.special_tokens.get(token):
            self._hidden.append((len(before), special))
        elif text.is_spoken(token):
            if not self._tokens and text.loses_its_space(token):
                self._hidden.append((0, " "))
            self._tokens.append(token)
            old, new = (text.decode(self._tokens[self._start : x]) for x in (self._read, None))
            self._pending = new[
                next((i for i, x in enumerate(old) if new[i : i + 1] != x), len(old)) :
            ]
            if self._pending and not (new.endswith("\ufffd") or text.is_byte(token)):
                self._settled, self._pending = self._settled + self._pending, ""
                self._start, self._read = self._read, len(self._tokens)
        if self._stops:
            self._stop = self._first_stop(self._settled + self._pending, is_whole=True)

    def _first_stop(self, text: str, *, is_whole: bool) -> int | None:
        """Finds the first stop string.

        Unless the text `is_whole`, one that may be starting counts too.
        """
        raw, spans = text, list[range]()
        for place, hidden in self._hidden if self._stops else ():
            place += len(raw) - len(text)
            raw = raw[:place] + hidden + raw[place:]
            spans.append(range(place, place + len(hidden)))
        places = self._matches(text, is_whole)
        for place in self._matches(raw, is_whole) if spans else ():
            places.append(place - sum(len(x[: max(place - x.start, 0)]) for x in spans))
        return min(places, default=None)

    def _matches(self, text: str, is_whole: bool) -> list[int]:
        places = [text.index(stop) for stop in self._stops if stop in text]
        for stop in () if is_whole else self._stops:
            places += [len(text) - n for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return places

    def take(self, *, is_last: bool = False) -> str:
        """Returns the text that has become final since this was last called."""
        piece = (self.whole() if is_last else self.so_far())[self._taken :]
        self._taken += len(piece)
        return piece

    def so_far(self) -> str:
        """Returns the part of the text that no later token can change."""
        text = self._settled[: self._stop]
        text = text[: self._first_stop(text, is_whole=False)]
        if self._cleans_spaces:
            ending = _MAY_BE_JOINED.search(text, max(len(text) - _MOST_JOINED, 0))
            text = text[: ending.start() if ending else None]
        return self._cleaned(text)

    def whole(self) -> str:
        return self._cleaned((self._settled + self._pending)[: self._stop])

    def _cleaned(self, text: str) -> str:
        for spaced in _JOINED if self._cleans_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text
