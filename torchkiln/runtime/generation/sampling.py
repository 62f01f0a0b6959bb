"""From logits to the next token, by transformers' rules and in its order."""

from collections.abc import Sequence

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.generation import Settings


def constrained(
    logits: np.ndarray, settings: Settings, tokens: list[int], given: int, most: int | None
) -> np.ndarray:
    """Changes `logits`. `given` of the tokens were the prompt, and there may be `most` in all."""
    if settings.repetition_penalty != 1:
        seen, penalty = logits[tokens], np.float32(settings.repetition_penalty)
        logits[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
    banned = _completing_repeats(tokens, settings.no_repeat_ngram_size)
    banned += [
        last
        for *start, last in settings.bad_words_ids
        if (tokens[-len(start) :] == start if start else last not in settings.eos_token_id)
    ]
    least = settings.min_new_tokens
    if len(tokens) < (settings.min_length if least is None else given + least):
        banned += settings.eos_token_id
    logits[banned] = -np.inf
    if len(tokens) == 1 and settings.forced_bos_token_id is not None:
        _force(logits, [settings.forced_bos_token_id])
    if len(tokens) + 1 == most and settings.forced_eos_token_id:
        _force(logits, settings.forced_eos_token_id)
    logits[settings.suppress_tokens] = -np.inf
    if len(tokens) == given + (given == 1 and settings.forced_bos_token_id is not None):
        logits[settings.begin_suppress_tokens] = -np.inf
    return logits


def _force(logits: np.ndarray, tokens: list[int]) -> None:
    logits[:] = -np.inf
    logits[tokens] = 0


def _completing_repeats(tokens: Sequence[int], size: int) -> list[int]:
    if not 0 < size <= len(tokens):
        return []
    runs = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
    return runs[(runs[:, :-1] == runs[-1, 1:]).all(1), -1].tolist()


def choose(logits: np.ndarray, settings: Settings, random: np.random.Generator) -> int:
    best = int(logits.argmax())  # A NaN, if there is one.
    if not np.isfinite(logits[best]):
        raise KilnError(
            "the model's logits are not finite. If it computes in f16, use bf16 or f32."
        )
    if not settings.do_sample:
        return best
    candidates = np.arange(logits.size)
    if 0 < settings.top_k < logits.size:
        candidates = np.flatnonzero(
            logits >= np.partition(logits, -settings.top_k)[-settings.top_k]
        )
    with np.errstate(over="ignore"):
        weights = np.exp(
            (logits[candidates].astype(np.float64) - logits[best]) / settings.temperature
        )
    if settings.top_p < 1:
        order = np.argsort(-weights, kind="stable")
        totals = np.cumsum(weights[order])
        weights[order[1:][totals[:-1] >= settings.top_p * totals[-1]]] = 0
    weights[weights < settings.min_p] = 0
    totals = np.cumsum(weights)
    return int(candidates[np.searchsorted(totals, random.random() * totals[-1], "right")])
