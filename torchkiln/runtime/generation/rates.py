"""How many tokens a second a module reads and writes."""

import statistics
import time
from collections import defaultdict

import numpy as np

from torchkiln.runtime.generation.kv_cache import KvCache

_PROMPT, _STEPS, _LEAST_ROUNDS = 64, 32, 3


def rates(cache: KvCache, seconds: float) -> dict[str, float]:
    """Measures median rates on made-up prompts.

    An encoder-decoder's prefill is its encoder and a first step.
    """
    generation, random = cache.generation, np.random.default_rng(0)
    length = min(_PROMPT, generation.context // 2)
    steps = min(_STEPS, generation.context - length)
    times: dict[str, list[float]] = defaultdict(list)
    deadline = time.perf_counter() + seconds
    while len(times["prefill"]) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        tokens, source = random.integers(generation.vocabulary, size=length).tolist(), None
        start = time.perf_counter()
        if speech := generation.speech:
            source = cache.listen(random.random(speech.frames * speech.hop, np.float32))
        elif generation.decoder_start is not None:
            source = np.array([tokens], np.int64)
        tokens = tokens if source is None else tokens[:1]
        for phase in ["prefill", *["decode"] * steps]:
            tokens.append(int(cache.logits(tokens, source).argmax()))
            times[phase].append(-start + (start := time.perf_counter()))
    prefill, decode = (statistics.median(times[phase]) for phase in ("prefill", "decode"))
    read = {"prompt_tokens": length, "prefill_tokens_per_second": length / prefill}
    if speech := generation.speech:
        heard = speech.frames * speech.hop / speech.sampling_rate
        read = {"audio_seconds": heard, "prefill_audio_seconds_per_second": heard / prefill}
    return read | {"new_tokens": steps, "decode_tokens_per_second": 1 / decode}
