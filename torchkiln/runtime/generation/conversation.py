"""A KV cache, and the tokens that it holds."""

from collections.abc import Mapping, Sequence

import numpy as np

from torchkiln.common.generation import DECODE, ENCODE, LISTEN, PREFILL, Generation
from torchkiln.runtime.call.entry import EntryPoint
from torchkiln.runtime.call.state import State


class Conversation:
    """A KV cache.

    Each step names all of its tokens, so replies that take turns cannot spoil each other.
    """

    def __init__(
        self, generation: Generation, entries: Mapping[str, EntryPoint], state: State
    ) -> None:
        self.generation, self._entries, self._state = generation, entries, state
        self._tokens: list[int] = []
        self._source: np.ndarray | None = None
        self._version: int | None = None  # Of the state, when it held those.
        self._sizes = np.zeros(generation.context, np.bool_)  # Only a slice's length is read.

    def listen(self, samples: np.ndarray) -> np.ndarray:
        return self._run(LISTEN, samples)

    def logits(self, tokens: list[int], source: np.ndarray | None = None) -> np.ndarray:
        """Returns the logits after `tokens`. `source` is the encoder's input, if there is one."""
        state = self._state
        with state.lock:
            if state.spoiled:
                state.reset()
            if self._version != state.version:
                self._tokens, self._source = [], None
            self._version = None
            if source is not self._source and source is not None:
                if self._source is None or not np.array_equal(source, self._source):
                    self._tokens = []
                    self._run(ENCODE, source)
                self._source = source
            logits = self._read(tokens, min(self._shared(tokens), len(tokens) - 1))
            self._tokens, self._version = list(tokens), state.version
        return logits

    def _shared(self, tokens: list[int]) -> int:
        held = self._tokens
        if tokens[: len(held)] == held:
            return len(held)
        return next((i for i, (a, b) in enumerate(zip(held, tokens)) if a != b), len(tokens))

    def _read(self, tokens: Sequence[int], first: int) -> np.ndarray:
        source, is_text = self._source, self.generation.speech is None
        sizes = [self._sizes[: source.shape[1]]] if source is not None and is_text else []
        for start in range(first, len(tokens), self.generation.chunk):
            ids = np.array([tokens[start : start + self.generation.chunk]], np.int64)
            seen = self._sizes[: start + ids.size]
            if ids.size == 1 and self._entries[DECODE].signature.inputs[1].name == "position":
                seen = np.array(start, np.int64)
            logits = self._run(DECODE if ids.size == 1 else PREFILL, ids, seen, *sizes)
        return logits

    def _run(self, entry: str, *inputs: np.ndarray) -> np.ndarray:
        return self._entries[entry].run(inputs)[0][0]
