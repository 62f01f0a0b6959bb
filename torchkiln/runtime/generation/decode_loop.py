"""The loop that makes one token after another."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.runtime.generation.conversation import Conversation
from torchkiln.runtime.generation.request import Request
from torchkiln.runtime.generation.sampler import choose, constrained


class ContextFull(KilnError):
    """The cache has no room for another token."""


def continuation(
    conversation: Conversation,
    request: Request,
    given: Sequence[int],
    source: np.ndarray | None = None,
    constrain: Callable[[np.ndarray, list[int]], None] | None = None,
) -> Iterator[int]:
    """Yields the tokens after `given`, with the one that stops them.

    `constrain` sees the new ones.
    """
    tokens, most = list(given), request.most_tokens(len(given))
    context = conversation.generation.context
    prompt = given if source is None or conversation.generation.speech else source[0].tolist()
    while most is None or len(tokens) < most:
        if len(tokens) > context:
            raise ContextFull(
                f"the context is full: it holds {context} tokens. Ask for fewer new tokens, "
                "shorten the prompt, or compile with a larger context."
            )
        logits = conversation.logits(tokens, source)
        logits = constrained(logits, request.settings, tokens, len(given), most, prompt)
        if constrain:
            constrain(logits, tokens[len(given) :])
        tokens.append(choose(logits, request.settings, request.random))
        yield tokens[-1]
        if tokens[-1] in request.stop_tokens:
            return
