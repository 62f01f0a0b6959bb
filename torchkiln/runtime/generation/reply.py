"""What `Module.generate` returns."""

from collections.abc import Iterator, Sequence

from torchkiln.common.errors import KilnError
from torchkiln.runtime.generation.text import Text


class Reply:
    """Iterate over it for the text as it comes. The model runs only as far as you read."""

    def __init__(self, tokens: Iterator[int], text: Text, stop_strings: Sequence[str]) -> None:
        self._coming: Iterator[int] | None = tokens
        self._text, self._stops = text, stop_strings
        self._tokens: list[int] = []
        self._failure: KilnError | None = None
        # To find a stop string, the text must be followed even if nobody reads it.
        self._spell = text.decoder() if stop_strings else None
        self._spelt = ""

    @property
    def tokens(self) -> list[int]:
        """All the new tokens."""
        while self._advance():
            pass
        return list(self._tokens)

    @property
    def text(self) -> str:
        """All the new text."""
        return "".join(self)

    def __iter__(self) -> Iterator[str]:
        spell, text, read, given = self._text.decoder(), "", 0, 0
        while read < len(self._tokens) or self._advance():
            text, read = text + spell(self._tokens[read]), read + 1
            if (end := self._end_of(text, is_whole=False)) > given:
                yield text[given:end]
                given = end
        text = self._text.decode(self._tokens)
        if rest := text[given : self._end_of(text, is_whole=True)]:
            yield rest

    def __repr__(self) -> str:
        return f"<a reply of {len(self._tokens)} tokens{' so far' if self._coming else ''}>"

    def _end_of(self, text: str, *, is_whole: bool) -> int:
        """Before a stop string, or before what may yet become one."""
        ends = [text.index(stop) for stop in self._stops if stop in text]
        for stop in () if is_whole else self._stops:
            ends += [len(text) - n for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return min(ends, default=len(text))

    def _advance(self) -> bool:
        if self._failure:
            raise self._failure
        try:
            token = next(self._coming or iter(()), None)
            if token is not None:
                self._tokens.append(token)
                self._spelt += self._spell(token) if self._spell else ""
        except BaseException as error:
            cut_short = KilnError("this reply was interrupted. Call generate again.")
            self._failure = error if isinstance(error, KilnError) else cut_short
            raise
        if token is None or any(stop in self._spelt for stop in self._stops):
            self._coming = None
        return token is not None
