"""Making a module one that generates, and comparing what it writes with transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from torchkiln.common.errors import KilnError, MismatchError, summarize
from torchkiln.common.generation import Generation
from torchkiln.common.options import Options
from torchkiln.runtime.generation.beams import continuation
from torchkiln.runtime.generation.decode_loop import Decoding, Token
from torchkiln.runtime.generation.kv_cache import Context, KvCache
from torchkiln.runtime.generation.request import request_for
from torchkiln.runtime.generation.sampler import log_softmax
from torchkiln.runtime.generation.speech import opening_for
from torchkiln.runtime.module import Module, engine_of, generator_of
from torchkiln.verify.quantization.loss import require_useful
from torchkiln.verify.tolerance import compare

if TYPE_CHECKING:
    from torchkiln.frontend.huggingface.generation.entry_points import Generator
    from torchkiln.frontend.huggingface.generation.oracle import Oracle

_PROMPT, _NEW_TOKENS = 21, 12


def equip(module: Module, generator: Generator) -> None:
    archive = engine_of(module).archive
    archive.metadata.generation = generator.generation
    archive.store_tokenizer(generator.tokenizer)


def _prompt(generation: Generation) -> np.ndarray:
    random = np.random.default_rng(0)
    if generation.speech is None:
        return random.integers(generation.vocabulary, size=min(_PROMPT, generation.context // 2))
    seconds = np.linspace(0, 1, generation.speech.sampling_rate, dtype=np.float32)
    glide = np.sin(2000 * seconds**2) / 4
    return (glide + random.standard_normal(seconds.size, np.float32) / 50)[
        : generation.speech.frames * generation.speech.hop
    ]


def _driven(steps: Any, logits_of: Callable[[Context], np.ndarray]) -> tuple[list[int], Any]:
    """Runs a decoding coroutine by itself. Returns its tokens, and its result."""
    tokens, logits = list[int](), None
    while True:
        try:
            found = steps.send(logits)
        except StopIteration as end:
            return tokens, end.value
        tokens += [found.id] if isinstance(found, Token) else []
        logits = None if isinstance(found, Token) else list(map(logits_of, found))


def _start(cache: KvCache, prompt: np.ndarray) -> tuple[list[int], np.ndarray | None]:
    """Returns the decoder's first tokens, and the encoder's input."""
    generation = cache.generation
    if speech := generation.speech:
        frames = cache.listen(np.pad(prompt, (0, speech.frames * speech.hop - prompt.size)))
        _, opening = _driven(opening_for(speech, frames), lambda x: cache.step([x])[0])
        return [*opening, speech.no_timestamps], frames
    if generation.decoder_start is None:
        return prompt.tolist(), None
    return [generation.decoder_start], prompt[None]


def verify_generation(
    module: Module, generator: Generator, tolerance: float, options: Options
) -> None:
    """Compares a module's logits and greedy tokens with those of transformers.

    A lossy build is held only to the limit on its loss, and its tokens may differ.
    """
    own, oracle = module.new_state(), generator.oracle
    cache, prompt = generator_of(own).cache, _prompt(generator.generation)
    given, source = _start(cache, prompt)
    count = min(_NEW_TOKENS, generator.generation.context - len(given))
    try:
        wanted = oracle.greedy(prompt, count) if count > 0 else []
        tokens = given + wanted
        expected = oracle.logits(prompt, tokens)
    except Exception as cause:
        raise KilnError(f"the model's own generate fails: {summarize(cause)}") from cause
    # The prompt comes in two parts, as a chat's turns do, and the rest a token at a time.
    lengths = [*filter(None, [len(given) // 2]), *range(len(given), len(tokens) + 1)]
    found = np.stack([cache.logits(tokens[:length], source) for length in lengths])
    if generator.generation.batch > 1:  # Texts of several lengths in one step, too.
        together = lengths[::-2][: generator.generation.batch]
        found = np.stack([*found, *cache.step([Context(tokens[:n], source) for n in together])])
        lengths += together
    rows = [length - 1 for length in lengths]
    error, passed = compare(
        found,
        expected[rows],
        tolerance,
        lossy=bool(options.roundings),
        in_f64=lambda: oracle.logits(prompt, tokens, f64=True)[rows],
    )
    if not passed:
        raise MismatchError(
            f"with its cache, the model's logits differ by {error:.2g} from those of a call "
            "without one. Compile it without a task."
        )
    metadata = engine_of(module).archive.metadata
    if options.roundings:
        report = require_useful(
            ["logits"], [([found], [expected[rows]])], "a made-up prompt", options
        )
        (metadata.quantization or {})["outputs"] = report
        metadata.verification["loss"] = {name: found["loss"] for name, found in report.items()}
    outcome = metadata.verification
    outcome["error"] = max(outcome["error"], error)
    if not options.roundings:
        stop = generator.generation.settings.eos_token_id
        written = own.generate(prompt, count, 0, stop=stop, num_beams=1)
        slack = 2 * float(np.abs(found - expected[rows]).max())
        ends = generator.generation.settings.eos_token_id[:1]
        outcome["tokens"] = _equal_tokens(
            written.tokens, wanted, expected[len(given) - 1 :], slack, ends
        )
        if generator.generation.settings.num_beams > 1 and count > 0:
            _verify_beams(own, generator, prompt, Context(given, source), count)


def divergence(module: Module, oracle: Oracle, texts: list[list[int]]) -> dict[str, float]:
    """Returns the mean KL divergence from the float model, and the share of equal top tokens."""
    cache, divergences, agreements = generator_of(module.new_state()).cache, [], []
    for text in texts:
        for length, floats in enumerate(oracle.logits(np.array(text), text), 1):
            ours, theirs = map(log_softmax, (cache.logits(text[:length]), floats))
            possible = np.isfinite(theirs)
            divergences.append(np.exp(theirs[possible]) @ (theirs[possible] - ours[possible]))
            agreements.append(ours.argmax() == theirs.argmax())
    kl, top = float(np.mean(divergences)), float(np.mean(agreements))
    return {"tokens": len(agreements), "kl": kl, "top1": top}


def _verify_beams(
    module: Module, generator: Generator, prompt: np.ndarray, start: Context, count: int
) -> None:
    """Beams may part where two scores tie. Then our search on eager's own logits decides."""
    generation, oracle = generator.generation, generator.oracle
    ends = generation.settings.eos_token_id

    def is_theirs(tokens: list[int]) -> bool:
        return [x for x in tokens if x not in ends] == [x for x in wanted if x not in ends]

    wanted = oracle.greedy(prompt, count, generation.settings.num_beams)
    if is_theirs(module.generate(prompt, count, 0, stop=ends).tokens):
        return
    request = request_for(generation, count, 0, stop=ends)
    search = continuation(Decoding(request, generation.context, start.tokens, start.source))
    if not is_theirs(_driven(search, lambda x: oracle.logits(prompt, x.tokens)[-1])[0]):
        raise MismatchError(
            "beam search differs from transformers'. The model has rules of its own for choosing. "
            "Set num_beams to 1 in its generation config."
        )


def _equal_tokens(
    ours: list[int], theirs: list[int], logits: np.ndarray, slack: float, ends: list[int]
) -> int:
    """Counts the equal tokens. They may part only where two tie, within the logits' own error."""
    for step, (our, their) in enumerate(zip(ours + ends, theirs + ends)):
        if our != their:
            if abs(logits[step, our] - logits[step, their]) <= slack:
                return step
            raise MismatchError(
                f"greedy generation differs from transformers' at new token {step + 1}: {our} for "
                f"{their}. The model has rules of its own for choosing. Compile it without a task."
            )
    return len(ours)
