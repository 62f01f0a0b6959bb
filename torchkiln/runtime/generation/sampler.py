"""From logits to the next token, by transformers' rules and in its order."""

from collections.abc import Sequence

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.generation import Settings


def constrained(
    logits: np.ndarray,
    settings: Settings,
    tokens: list[int],
    given: int,
    most: int | None,
    source: Sequence[int] = (),
) -> np.ndarray:
    """Applies the penalties and bans to `logits`, in place.

    `given` of the tokens were the prompt, and there may be `most` in all. `source` is the prompt's
    tokens, whether they went to an encoder or not.
    """
    for (*start, last), bias in settings.sequence_bias:
        logits[last] += bias * (not start or tokens[-len(start) :] == start)
    _penalize(logits, list(source), 1 / settings.encoder_repetition_penalty)
    _penalize(logits, tokens, settings.repetition_penalty)
    banned = _completing_repeats(tokens, tokens, settings.no_repeat_ngram_size)
    banned += _completing_repeats(tokens, source, settings.encoder_no_repeat_ngram_size)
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
    if decay := settings.exponential_decay_length_penalty:
        ends = [token for token in settings.eos_token_id if np.isfinite(logits[token])]
        with np.errstate(over="ignore"):
            growth = np.float32(decay[1]) ** max(len(tokens) - given - decay[0], 0) - 1
            logits[ends] = np.nan_to_num(logits[ends] + np.abs(logits[ends]) * growth)
    logits[settings.suppress_tokens] = -np.inf
    if len(tokens) == given + (given == 1 and settings.forced_bos_token_id is not None):
        logits[settings.begin_suppress_tokens] = -np.inf
    return logits


def _force(logits: np.ndarray, tokens: list[int]) -> None:
    logits[:] = -np.inf
    logits[tokens] = 0


def _penalize(logits: np.ndarray, tokens: list[int], penalty: float) -> None:
    if penalty != 1:
        seen, factor = logits[tokens], np.float32(penalty)
        logits[tokens] = np.where(seen < 0, seen * factor, seen / factor)


def _completing_repeats(tokens: Sequence[int], text: Sequence[int], size: int) -> list[int]:
    """Returns the tokens that would make `tokens` end with an n-gram of this `size` from `text`."""
    if not 0 < size <= min(len(text), len(tokens) + 1):
        return []
    runs = np.lib.stride_tricks.sliding_window_view(np.array(text), size)
    return runs[(runs[:, :-1] == tokens[len(tokens) + 1 - size :]).all(1), -1].tolist()


def _surprisals(weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns each token's surprisal, and their mean, which is the entropy."""
    with np.errstate(divide="ignore", invalid="ignore"):
        surprisals = -np.log(shares := weights / weights.sum())
        return surprisals, float(np.nansum(shares * surprisals))


def _keep_typical(weights: np.ndarray, mass: float) -> None:
    surprisals, entropy = _surprisals(weights)
    order = np.argsort(gaps := np.abs(surprisals - entropy))
    last = np.count_nonzero(np.cumsum(weights[order])[:-1] < mass * weights.sum())
    weights[gaps > gaps[order[last]]] = 0


def _cut_below(weights: np.ndarray, probability: float) -> None:
    weights[weights < min(probability * weights.sum(), weights.max())] = 0


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def require_finite(best_logit: float) -> None:
    if best_logit == -np.inf:
        raise KilnError("the bans and the schema leave no token to choose. Relax one of them.")
    if not np.isfinite(best_logit):
        raise KilnError(
            "the model's logits are not finite. If it computes in f16, use bf16 or f32."
        )


def choose(logits: np.ndarray, settings: Settings, random: np.random.Generator) -> int:
    best = int(logits.argmax())  # A NaN, if there is one.
    require_finite(logits[best])
    if not settings.do_sample:
        return best
    candidates, weights = warped(logits, settings)
    totals = np.cumsum(weights)
    return int(candidates[np.searchsorted(totals, random.random() * totals[-1], "right")])


def warped(logits: np.ndarray, settings: Settings, least: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens to sample from, and their weights. Cuts by rank keep the `least`."""
    candidates, top_k = np.arange(logits.size), settings.top_k and max(settings.top_k, least)
    if 0 < top_k < logits.size:
        candidates = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
    with np.errstate(over="ignore"):
        weights = np.exp(
            (logits[candidates].astype(np.float64) - logits.max()) / settings.temperature
        )
    if settings.top_p < 1:
        order = np.argsort(-weights, kind="stable")
        totals = np.cumsum(weights[order])
        weights[order[least:][totals[least - 1 : -1] >= settings.top_p * totals[-1]]] = 0
    weights[weights < settings.min_p] = 0
    if settings.typical_p < 1:
        _keep_typical(weights, settings.typical_p)
    if 0 < settings.epsilon_cutoff < 1:
        _cut_below(weights, settings.epsilon_cutoff)
    if 0 < (eta := settings.eta_cutoff) < 1:
        _cut_below(weights, min(eta, eta**0.5 * np.exp(-_surprisals(weights)[1])))
    return candidates, weights
