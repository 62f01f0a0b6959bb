"""The loop that makes one token after another.

It is a coroutine, so that a step can serve several: it yields the texts whose logits it wants, and
each token that it has chosen. It returns why it ended.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.runtime.generation.kv_cache import Context
from torchkiln.runtime.generation.request import Request
from torchkiln.runtime.generation.sampler import choose, constrained, log_softmax

STOP, LENGTH = "stop", "length"


class Token(NamedTuple):
    id: int
    logprobs: dict[str, Any] | None = None


Steps = Generator[Sequence[Context] | Token, Any, str]


class ContextFull(KilnError):
    """The cache has no room for another token."""


@dataclass(frozen=True)
class Decoding:
    """One text to continue."""

    request: Request
    context: int
    given: list[int]
    source: np.ndarray | None = None
    # These see the new tokens. The first bans tokens, and the second may end the text.
    constrain: Callable[[np.ndarray, list[int]], None] = lambda logits, tokens: None
    is_complete: Callable[[list[int]], bool] = lambda tokens: False

    @property
    def most_tokens(self) -> int | None:
        return self.request.most_tokens(len(self.given))

    def context_after(self, new: list[int]) -> Context:
        if len(self.given) + len(new) > self.context:
            raise ContextFull(
                f"the context is full: it holds {self.context} tokens. Ask for fewer new tokens, "
                "shorten the prompt, or compile with a larger context."
            )
        return Context(self.given + new, self.source, len(self.given))

    def processed(self, logits: np.ndarray, new: list[int]) -> np.ndarray:
        """Returns the logits with every penalty and ban."""
        source = self.source
        prompt = self.given if source is None or source.dtype.kind == "f" else source[0].tolist()
        tokens, request = self.given + new, self.request
        logits = constrained(
            logits.copy(), request.settings, tokens, len(self.given), self.most_tokens, prompt
        )
        if request.frequency_penalty or request.presence_penalty:
            seen, counts = np.unique(np.array(new, int), return_counts=True)
            logits[seen] -= counts * request.frequency_penalty + request.presence_penalty
        self.constrain(logits, new)
        return logits

    def finish_reason(self, new: list[int]) -> str | None:
        if new and (new[-1] in self.request.stop_tokens or self.is_complete(new)):
            return STOP
        most = self.most_tokens
        return LENGTH if most is not None and len(self.given) + len(new) >= most else None

    def token(self, chosen: int, logits: np.ndarray) -> Token:
        """`logits` are the model's own, before any penalty."""
        if (count := self.request.logprobs) is None:
            return Token(chosen)
        own = log_softmax(logits)
        best = np.argpartition(-own, min(count, own.size - 1))[:count]
        top = {int(x): float(own[x]) for x in sorted(best, key=lambda x: (-own[x], x))}
        return Token(chosen, {"token": chosen, "logprob": float(own[chosen]), "top": top})


def one_sequence(decoding: Decoding) -> Steps:
    """Decodes greedily or by sampling. The token that stops the text is the last of it."""
    new, request = list[int](), decoding.request
    while not (reason := decoding.finish_reason(new)):
        (logits,) = yield [decoding.context_after(new)]
        new.append(choose(decoding.processed(logits, new), request.settings, request.random))
        yield decoding.token(new[-1], logits)
    return reason


def watched(steps: Steps, see: Callable[[Token], tuple[bool, str | None]]) -> Steps:
    """Runs `steps`. For each token, `see` says whether to pass it on, and perhaps why to end."""
    logits = None
    while True:
        try:
            found = steps.send(logits)
        except StopIteration as end:
            return end.value
        passes, reason = see(found) if isinstance(found, Token) else (True, None)
        logits = (yield found) if passes else None
        if reason:
            return reason
