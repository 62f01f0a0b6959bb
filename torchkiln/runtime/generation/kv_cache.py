"""The KV cache, and the tokens that it holds.

Each step names all of a text's tokens, so replies that take turns cannot spoil each other.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torchkiln.common.generation import DECODE, ENCODE, LISTEN, PREFILL, Generation
from torchkiln.runtime.call.entry import EntryPoint
from torchkiln.runtime.call.state import State


class Context(NamedTuple):
    """A text whose next token is wanted."""

    tokens: list[int]
    source: np.ndarray | None = None  # The encoder's input, if there is one.
    # How many of the tokens were given. Prefill and decode sum in different orders, so this lets
    # a cache read a prompt as it would have if it were empty.
    prompt: int | None = None


def common_prefix(held: list[int], tokens: list[int]) -> int:
    count = min(len(held), len(tokens))
    if held[:count] == tokens[:count]:
        return count
    return next(i for i, (a, b) in enumerate(zip(held, tokens)) if a != b)


def next_chunk(count: int, most: int) -> int:
    """Returns how many of `count` tokens to read next. It leaves no single one to be decoded."""
    return most - 1 if count == most + 1 > 2 else min(count, most)


def is_same_source(held: np.ndarray | None, source: np.ndarray | None) -> bool:
    return held is source or (
        held is not None and source is not None and np.array_equal(held, source)
    )


class KvCache(ABC):
    def __init__(
        self, generation: Generation, entries: Mapping[str, EntryPoint], state: State
    ) -> None:
        self.generation, self._entries, self._state = generation, entries, state
        self._version: int | None = None  # Of the state, when this last wrote to it.

    def listen(self, samples: np.ndarray) -> np.ndarray:
        return self._run(LISTEN, samples)

    def logits(self, tokens: list[int], source: np.ndarray | None = None) -> np.ndarray:
        return self.step([Context(tokens, source)])[0]

    def step(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """Returns the logits after each text. There may be as many as the module's batch."""
        state = self._state
        with state.lock:
            if state.spoiled:
                state.reset()
            if self._version != state.version:
                self._forget()
            self._version = None
            found = self._step(contexts)
            self._version = state.version
        return found

    @abstractmethod
    def _forget(self) -> None:
        """Takes the cache to be empty."""

    @abstractmethod
    def _step(self, contexts: Sequence[Context]) -> list[np.ndarray]: ...

    def _run(self, entry: str, *inputs: np.ndarray) -> np.ndarray:
        return self._entries[entry].run(inputs)[0][0]


class ContiguousCache(KvCache):
    """It holds one text, in order."""

    def _forget(self) -> None:
        self._held = Context([])
        self._sizes = np.zeros(self.generation.context, np.bool_)  # Only a slice's length is read.

    def _step(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        ((tokens, source, prompt),), first = contexts, 0
        if is_same_source(self._held.source, source):
            fewest = 2 if prompt == len(tokens) > 1 else 1  # A prompt ends in a prefill.
            first = min(common_prefix(self._held.tokens, tokens), len(tokens) - fewest)
        elif source is not None:
            self._run(ENCODE, source)
        self._held = Context(list(tokens), source)
        is_text = self.generation.speech is None
        sizes = [self._sizes[: source.shape[1]]] if source is not None and is_text else []
        while first < len(tokens):
            count = next_chunk(len(tokens) - first, self.generation.chunk)
            ids = np.array([tokens[first : first + count]], np.int64)
            first += count
            seen = self._sizes[:first]
            if ids.size == 1 and self._entries[DECODE].signature.inputs[1].name == "position":
                seen = np.array(first - 1, np.int64)
            logits = self._run(DECODE if ids.size == 1 else PREFILL, ids, seen, *sizes)
        return [logits]
