"""Between text and tokens, with the tokenizer that the file carries."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.generation import Generation
from torchkiln.runtime.archive import Archive
from torchkiln.runtime.generation import chat
from torchkiln.runtime.generation.extra import library

_PRIVATE_USE = range(0xF0000, 0xFFFFE)


class Text:
    """It loads the tokenizer at its first use, so token ids work without the library."""

    def __init__(self, archive: Archive, generation: Generation) -> None:
        self._archive, self._generation = archive, generation

    def _load(self) -> Any:
        stored = self._archive.metadata.tokenizer
        if stored is None:
            raise KilnError(
                "the module holds no tokenizer, since its model came without one. "
                "Give token ids, and read the reply's tokens."
            )
        tokenizers = library("tokenizers", "text")
        try:
            return tokenizers.Tokenizer.from_buffer(self._archive.fetch(stored).tobytes())
        except Exception as error:
            raise KilnError(
                f"cannot read the module's tokenizer: {summarize(error)} Upgrade tokenizers."
            ) from None

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._load()

    @functools.cached_property
    def _literal_tokenizer(self) -> Any:
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = [
            x.content for x in self.tokenizer.get_added_tokens_decoder().values() if x.special
        ]
        choices = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        return re.compile(f"({choices or '(?!)'})")

    def encode(self, text: str) -> list[int]:
        return _ids(self.tokenizer, text, framed=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """A special token that a message spells stays text: it cannot end the user's turn."""
        plain = chat.rendered(self._generation, messages)
        unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in plain)
        marks: dict[str, str] = {}

        def hidden(match: re.Match[str]) -> str:
            return marks.get(match[0]) or marks.setdefault(match[0], next(unused))

        marked = _with_strings(messages, functools.partial(self._special.sub, hidden))
        if not marks:
            return _ids(self.tokenizer, plain)
        spelling = str.maketrans({mark: token for token, mark in marks.items()})
        pieces = self._special.split(chat.rendered(self._generation, marked))
        tokenizers = itertools.cycle([self._literal_tokenizer, self.tokenizer])
        return [x for piece in pieces for x in _ids(next(tokenizers), piece.translate(spelling))]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if self._is_spoken(token)])

    def decoder(self) -> Callable[[int], str]:
        """Takes a token at a time, and gives the text that is complete."""
        tokenizer = self.tokenizer
        stream = library("tokenizers.decoders", "text").DecodeStream(skip_special_tokens=True)
        return lambda token: (self._is_spoken(token) and stream.step(tokenizer, token)) or ""

    def _is_spoken(self, token: int) -> bool:
        speech = self._generation.speech
        return speech is None or token < speech.no_timestamps


def _ids(tokenizer: Any, text: str, *, framed: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise KilnError("the prompt is not valid Unicode. Give it in UTF-8.") from None
    return tokenizer.encode(text, add_special_tokens=framed).ids


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
