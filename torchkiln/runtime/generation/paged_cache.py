"""A KV cache for several texts, in which any row can hold any token.

Texts that start alike point to the same rows, so a shared prefix is read once, and a beam forks
without a copy. Texts that have ended stay until their rows are needed.

The two entry points sum in different orders. So a prompt is always prefilled but for its last
token, the rest is always decoded, and a text takes over only rows made as its own would be.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchkiln.common.generation import (
    DECODE,
    ENCODE,
    PLACES,
    PREFILL,
    SOURCE_PLACES,
    WINDOW_PLACES,
    Paging,
)
from torchkiln.runtime.generation.kv_cache import (
    Context,
    KvCache,
    common_prefix,
    is_same_source,
    next_chunk,
)

_TEXTS_PER_BATCH, _SPARE_TEXTS = 2, 16  # That are held at most.
_NO_ROWS = np.zeros(0, np.int64)


@dataclass(eq=False)
class _Text:
    tokens: list[int]
    source: np.ndarray | None
    rows: dict[str, np.ndarray]  # By pool. In a window's, only those of the latest tokens.
    prefilled: int | None = None  # How many tokens are read by prefilling, if that is fixed.


def _prefilled(context: Context) -> int | None:
    """A prefill takes at least two tokens."""
    return None if context.prompt is None else (context.prompt - 1) * (context.prompt > 2)


def _reusable(text: _Text, context: Context) -> int:
    """Returns how many of the text's tokens can start the context."""
    count, wanted = common_prefix(text.tokens, context.tokens[:-1]), _prefilled(context)
    if wanted is None:
        return count
    if text.prefilled != wanted:
        count = min(count, wanted, text.prefilled or 0)
    return count - (count + 1 == wanted)


class PagedCache(KvCache):
    @property
    def _paging(self) -> Paging:
        assert self.generation.paging
        return self.generation.paging

    def _forget(self) -> None:
        sizes = self._paging.rows(self.generation.context, self.generation.chunk)
        # For each row, how many texts point to it. Row 0 is for padding.
        self._users = {name: np.eye(1, size, dtype=np.int32)[0] for name, size in sizes.items()}
        self._idle: list[_Text] = []  # From the least recently used.
        self._busy: list[_Text] = []  # Those of this step.

    def _step(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        self._idle, self._busy = self._idle + self._busy, []
        while len(self._idle) > _TEXTS_PER_BATCH * self._paging.batch + _SPARE_TEXTS:
            self._drop_oldest()
        # These first, so that no new text takes theirs over.
        texts = [self._continued(context) for context in contexts]
        found: dict[int, np.ndarray] = {}
        steps = defaultdict[int, dict[int, _Text]](dict)
        for number, (context, known) in enumerate(zip(contexts, texts)):
            text = known or self._started(context)
            wanted = text.prefilled = _prefilled(context)
            end, chunk = len(context.tokens) if wanted is None else wanted, self.generation.chunk
            while (count := end - len(text.tokens)) > 1:
                rest = context.tokens[len(text.tokens) :][: next_chunk(count, chunk)]
                (found[number],) = self._read(PREFILL, [text], [rest])
            for token in context.tokens[len(text.tokens) : -1]:  # Only if they were evicted.
                self._read(DECODE, [text], [[token]])
            if len(text.tokens) < len(context.tokens):
                steps[len(text.tokens) * self._paging.needs_equal_lengths][number] = text
        for together in steps.values():
            lasts = [contexts[number].tokens[-1:] for number in together]
            found |= zip(together, self._read(DECODE, list(together.values()), lasts))
        return [found[number] for number in range(len(contexts))]

    def _continued(self, context: Context) -> _Text | None:
        """Takes the idle text that lacks only the last token, if there is one."""
        before = context.tokens[:-1]
        for text in reversed(self._idle):
            is_next = text.tokens == before and _reusable(text, context) == len(before)
            if is_next and is_same_source(text.source, context.source):
                self._idle.remove(text)
                self._busy.append(text)
                return text
        return None

    def _started(self, context: Context) -> _Text:
        """Makes a text from the longest prefix that the cache holds."""
        alike = [x for x in self._idle + self._busy if is_same_source(x.source, context.source)]
        prefixes = (self._prefix_of(x, _reusable(x, context)) for x in alike)
        empty = _Text([], context.source, dict.fromkeys(self._users, _NO_ROWS))
        text = max(prefixes, key=lambda x: len(x.tokens), default=empty)
        self._busy.append(text)
        for name, rows in text.rows.items():
            self._users[name][rows] += 1
        if context.source is not None and text is empty:
            length = self._paging.source if self.generation.speech else context.source.shape[1]
            text.rows[SOURCE_PLACES] = self._take(SOURCE_PLACES, length or 0)
            self._run(ENCODE, context.source, text.rows[SOURCE_PLACES][None])
        return text

    def _prefix_of(self, text: _Text, length: int) -> _Text:
        rows = text.rows | {PLACES: text.rows[PLACES][:length]}
        if window := self._paging.window:
            recent = rows[WINDOW_PLACES]
            rows[WINDOW_PLACES] = recent[: max(len(recent) - (len(text.tokens) - length), 0)]
            if len(rows[WINDOW_PLACES]) < min(length, window - 1):  # Its window has moved on.
                return self._prefix_of(text, 0)
        return _Text(text.tokens[:length], text.source, rows)

    def _drop_oldest(self) -> None:
        for name, rows in self._idle.pop(0).rows.items():
            self._users[name][rows] -= 1

    def _take(self, name: str, count: int) -> np.ndarray:
        """The pools are sized so that the busy texts always fit."""
        while len(free := np.flatnonzero(self._users[name] == 0)) < count:
            self._drop_oldest()
        self._users[name][free[:count]] = 1
        return free[:count]

    def _read(self, entry: str, texts: list[_Text], tokens: list[list[int]]) -> np.ndarray:
        """Adds as many tokens to each text, and returns the logits after each."""
        count, window = len(tokens[0]), self._paging.window
        for name in self._users.keys() - {SOURCE_PLACES}:
            for text, new in zip(texts, self._take(name, len(texts) * count).reshape(-1, count)):
                text.rows[name] = np.concatenate([text.rows[name], new])
        seen = {WINDOW_PLACES: window - 1 + count} if window else {}
        tables = [
            _table([x.rows[name][-seen.get(name, 0) :] for x in texts]) for name in self._users
        ]
        logits = self._run(entry, np.array(tokens, np.int64), *tables)
        for text, added in zip(texts, tokens):
            text.tokens += added
            if window:
                self._users[WINDOW_PLACES][text.rows[WINDOW_PLACES][:-window]] -= 1
                text.rows[WINDOW_PLACES] = text.rows[WINDOW_PLACES][-window:]
        return logits


def _table(texts: list[np.ndarray]) -> np.ndarray:
    table = np.zeros((len(texts), max(map(len, texts))), np.int64)
    for line, rows in zip(table, texts):
        line[len(line) - len(rows) :] = rows
    return table
