"""What `Module.generate` returns."""

import functools
from collections.abc import Iterator, Sequence

from torchkiln.common.errors import KilnError
from torchkiln.runtime.generation.text import Text
from torchkiln.runtime.generation.transcript import Transcript


class Reply:
    """Iterate over it for the text as it comes. The model runs only as far as you read."""

    def __init__(
        self,
        tokens: Iterator[int],
        text: Text,
        stop_strings: Sequence[str],
        prompt: Sequence[int] = (),
    ) -> None:
        """`prompt` is what the text continues, if it is to be joined to that."""
        self._coming: Iterator[int] | None = tokens
        self._new_transcript = functools.partial(Transcript, text, prompt, stop_strings)
        self._tokens: list[int] = []
        self._failure: KilnError | None = None
        # To find a stop string, the text must be followed even if nobody reads it.
        self._followed = self._new_transcript() if stop_strings else None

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
        transcript, read, given = self._new_transcript(), 0, 0
        while read < len(self._tokens) or self._advance():
            transcript.add(self._tokens[read])
            read += 1
            if piece := transcript.so_far()[given:]:
                given += len(piece)
                yield piece
        if rest := transcript.whole()[given:]:
            yield rest

    def __repr__(self) -> str:
        return f"<a reply of {len(self._tokens)} tokens{' so far' if self._coming else ''}>"

    def _advance(self) -> bool:
        if self._failure:
            raise self._failure
        try:
            token = next(self._coming or iter(()), None)
            if token is not None:
                self._tokens.append(token)
                if self._followed:
                    self._followed.add(token)
        except BaseException as error:
            cut_short = KilnError("this reply was interrupted. Call generate again.")
            self._failure = error if isinstance(error, KilnError) else cut_short
            raise
        if token is None or (self._followed and self._followed.has_stopped):
            self._coming = None
        return token is not None
