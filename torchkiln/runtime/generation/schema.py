"""Holding a reply to a JSON schema, with llguidance."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.runtime.extra import library
from torchkiln.runtime.generation.kv_cache import common_prefix

# With free whitespace, a small model can write it for ever.
_SPELLING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def vocabulary_of(tokenizer: str, size: int, ends: list[int]) -> Any:
    try:
        return library("llguidance", "a schema").LLTokenizer(tokenizer, size, ends or None)
    except ValueError as error:
        raise KilnError(
            f"a schema cannot be applied with this model's tokenizer: {error}"
        ) from None


class SchemaMatcher:
    """Each method takes all of the new tokens, so that beams can share one."""

    def __init__(self, schema: Any, vocabulary: Any) -> None:
        matcher = library("llguidance", "a schema").LLMatcher
        if not isinstance(schema, Mapping | str):
            raise KilnError(f"a schema is a dict or JSON text, not a {type(schema).__name__}.")
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema)
            grammar = matcher.grammar_from_json_schema(text, _SPELLING)
        except (TypeError, ValueError, RecursionError) as error:
            raise KilnError(f"the schema is not valid JSON: {error}.") from None
        self._matcher, self._tokens = matcher(vocabulary, grammar, log_level=0), list[int]()
        self._after([])

    def _after(self, tokens: list[int]) -> Any:
        shared = common_prefix(self._tokens, tokens)
        if shared < len(self._tokens):
            self._matcher.rollback(len(self._tokens) - shared)
        if shared < len(tokens):
            self._matcher.consume_tokens(tokens[shared:])
        self._tokens = list(tokens)
        return self._checked()

    def _checked(self) -> Any:
        if self._matcher.is_error():
            raise KilnError(
                f"the schema cannot be applied: {self._matcher.get_error().splitlines()[0]}"
            )
        return self._matcher

    def constrain(self, logits: np.ndarray, tokens: list[int]) -> None:
        mask = np.frombuffer(self._after(tokens).compute_bitmask(), np.uint8)
        self._checked()
        logits[np.unpackbits(mask, count=logits.size, bitorder="little") == 0] = -np.inf

    def is_complete(self, tokens: list[int]) -> bool:
        return self._after(tokens).is_stopped()
