"""Between text and tokens, with the tokenizer that the file carries."""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.generation import Generation
from torchkiln.runtime.extra import library
from torchkiln.runtime.generation import chat
from torchkiln.runtime.generation.schema import vocabulary_of

_PRIVATE_USE = range(0xF0000, 0xFFFFE)
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")  # How an added token is found.


def load_tokenizer(read: Callable[[], bytes] | None) -> Any:
    if read is None:
        raise KilnError(
            "the module holds no tokenizer, since its model came without one. "
            "Give token ids, and read the reply's tokens."
        )
    tokenizers = library("tokenizers", "text")
    try:
        return tokenizers.Tokenizer.from_buffer(read())
    except Exception as error:
        raise KilnError(
            f"cannot read the module's tokenizer: {summarize(error).rstrip('.')}. "
            "Run `pip install --upgrade 'tokenizers<1'`."
        ) from None


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise KilnError("the text is not valid Unicode. Give it in UTF-8.") from None
    return text


class Text:
    """Converts between text and tokens.

    It loads the tokenizer at first use, so ids work without it.
    """

    def __init__(self, read_tokenizer: Callable[[], bytes] | None, generation: Generation) -> None:
        self._read_tokenizer, self._generation = read_tokenizer, generation
        self.cleans_spaces = generation.cleans_spaces

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._read_tokenizer)

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.get_added_tokens_decoder().items()
        return {number: token.content for number, token in added if token.special}

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A tokenizer that knows each special token only by an alias that no message can guess.

        With it come the aliases, and the true id for each alias's.
        """
        secret, tokenizers = secrets.token_hex(16), library("tokenizers", "text")
        parts, make = json.loads(self.tokenizer.to_str()), tokenizers.AddedToken
        if parts["model"]["type"] == "Unigram":  # It would find them among its own pieces.
            pieces = parts["model"]["vocab"]
            for token in (
                x for x in parts["added_tokens"] if x["special"] and x["id"] < len(pieces)
            ):
                token["content"] = pieces[token["id"]][0] = f"{secret}{token['id']}"
        tokenizer, added = (
            tokenizers.Tokenizer.from_str(json.dumps(parts)),
            self.tokenizer.get_added_tokens_decoder(),
        )
        tokenizer.encode_special_tokens = True
        aliases = {text: f"<{secret}-{number}>" for number, text in self.special_tokens.items()}
        tokenizer.add_tokens(
            [
                make(aliases[text], **{name: getattr(added[number], name) for name in _MATCHING})
                for number, text in self.special_tokens.items()
            ]
        )
        ids = {tokenizer.token_to_id(aliases[text]): x for x, text in self.special_tokens.items()}
        return tokenizer, aliases, ids

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = self.special_tokens.values()
        choices = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        return re.compile(f"({choices or '(?!)'})")

    @functools.cached_property
    def vocabulary(self) -> Any:
        """The tokenizer as llguidance has it."""
        size, ends = self._generation.vocabulary, self._generation.settings.eos_token_id
        return vocabulary_of(self.tokenizer.to_str(), size, ends)

    def encode(self, text: str) -> list[int]:
        return _ids(self.tokenizer, text, framed=True)

    def encode_chat(self, given: chat.Chat) -> list[int]:
        """Encodes a chat.

        A special token that a message or a tool spells stays text, and cannot end the user's turn.
        """
        plain = chat.rendered(self._generation, given)
        unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in plain)
        marks: dict[str, str] = {}

        def hidden(match: re.Match[str]) -> str:
            return marks.get(match[0]) or marks.setdefault(match[0], next(unused))

        parts = given.messages, given.tools, given.variables
        marked = chat.Chat(*_with_strings(parts, functools.partial(self._special.sub, hidden)))
        if not marks:
            return _ids(self.tokenizer, plain)
        spelling = str.maketrans({mark: token for token, mark in marks.items()})
        tokenizer, aliases, ids = self._aliased
        text = self._special.sub(lambda x: aliases[x[0]], chat.rendered(self._generation, marked))
        return [ids.get(token, token) for token in _ids(tokenizer, text.translate(spelling))]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens)

    def bytes_of(self, token: int) -> bytes:
        """A token may hold part of a character."""
        special = self.special_tokens.get(token)
        return special.encode() if special else bytes(self.vocabulary.decode_bytes([token]))

    def is_spoken(self, token: int) -> bool:
        speech = self._generation.speech
        return speech is None or token < speech.no_timestamps

    def is_byte(self, token: int) -> bool:
        """Returns whether a token is a raw byte.

        A run of those is decoded as one, so a later one can spoil it.
        """
        return bool(_BYTE.fullmatch(self.tokenizer.id_to_token(token) or ""))

    def loses_its_space(self, token: int) -> bool:
        """Returns whether decoding drops the space before it, at the start of a text."""
        alone = self.decode([token])
        return self.decode([token, token]) == f"{alone} {alone}"


def _ids(tokenizer: Any, text: str, *, framed: bool = False) -> list[int]:
    return tokenizer.encode(require_unicode(text), add_special_tokens=framed).ids


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_with_strings(k, change): _with_strings(item, change) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
