"""Beam search, by transformers' rules."""

from typing import NamedTuple

import numpy as np

from torchkiln.common.generation import Settings
from torchkiln.runtime.generation.decode_loop import Decoding, Steps, Token, one_sequence
from torchkiln.runtime.generation.sampler import log_softmax, require_finite, warped


class _Beam(NamedTuple):
    score: float
    tokens: list[Token]
    finish_reason: str | None = None

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


def continuation(decoding: Decoding) -> Steps:
    is_search = decoding.request.settings.num_beams > 1 and not decoding.finish_reason([])
    return _search(decoding) if is_search else one_sequence(decoding)


def _search(decoding: Decoding) -> Steps:
    settings = decoding.request.settings
    width, running, finished = settings.num_beams, [_Beam(0, [])], list[_Beam]()
    while running and _may_improve(decoding, running[0], finished):
        logits = yield [decoding.context_after(beam.ids) for beam in running]
        candidates = _candidates(decoding, running, logits)
        finished += [
            beam._replace(score=beam.score / len(beam.tokens) ** settings.length_penalty)
            for beam in candidates[:width]
            if beam.finish_reason
        ]
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        running = [beam for beam in candidates if not beam.finish_reason][:width]
    yield from finished[0].tokens
    return str(finished[0].finish_reason)


def _may_improve(decoding: Decoding, best: _Beam, finished: list[_Beam]) -> bool:
    settings = decoding.request.settings
    if len(finished) < settings.num_beams:
        return True
    length = len(best.tokens)
    if settings.early_stopping == "never" and settings.length_penalty > 0:
        length = (decoding.most_tokens or decoding.context) - len(decoding.given)
    is_hopeful = best.score / length**settings.length_penalty > finished[-1].score
    return is_hopeful and settings.early_stopping is not True


def _candidates(decoding: Decoding, beams: list[_Beam], logits: list[np.ndarray]) -> list[_Beam]:
    """Returns the best continuations, first to last. There are enough that some go on."""
    request, settings = decoding.request, decoding.request.settings
    processed = (decoding.processed(log_softmax(x), beam.ids) for x, beam in zip(logits, beams))
    scores = np.stack(
        [_scores(x, settings) + np.float32(y.score) for x, y in zip(processed, beams)]
    )
    require_finite(scores.max())
    # Adding Gumbel noise and taking the largest is sampling without replacement.
    keys = (
        scores + request.random.gumbel(size=scores.shape) if settings.do_sample else scores
    ).ravel()
    count = min(max(2, 1 + len(request.stop_tokens)) * settings.num_beams, keys.size)
    chosen = np.argpartition(-keys, count - 1)[:count]
    found = []
    for place in sorted(chosen[np.isfinite(keys[chosen])], key=lambda x: (-scores.flat[x], x)):
        number, token = divmod(int(place), scores.shape[1])
        tokens = [*beams[number].tokens, decoding.token(token, logits[number])]
        reason = decoding.finish_reason([x.id for x in tokens])
        found.append(_Beam(float(scores[number, token]), tokens, reason))
    return found


def _scores(logprobs: np.ndarray, settings: Settings) -> np.ndarray:
    if not np.isfinite(logprobs.max()):
        return logprobs
    if settings.do_sample:
        candidates, weights = warped(logprobs, settings, least=2)
        kept, scaled = candidates[weights > 0], np.full_like(logprobs, -np.inf)
        scaled[kept] = logprobs[kept] / np.float32(settings.temperature)
        logprobs = scaled
    return log_softmax(logprobs) if settings.renormalize_logits else logprobs
