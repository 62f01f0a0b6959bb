"""Transcribing. Past one window, the model's timestamps say where the next one starts."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.generation import Speech
from torchkiln.runtime.generation.beams import continuation
from torchkiln.runtime.generation.decode_loop import LENGTH, STOP, Decoding, Steps, Token, watched
from torchkiln.runtime.generation.kv_cache import Context, KvCache
from torchkiln.runtime.generation.request import Request
from torchkiln.runtime.generation.text import Text


def in_language(speech: Speech, language: Any, text: Text) -> Speech:
    """Returns settings that name the language, by its code or by its name in English."""
    if language is None:
        return speech
    name = str(language).strip().lower().removeprefix("<|").removesuffix("|>")
    code = speech.language_codes.get(name, name)
    if not speech.languages:
        if code in ("en", "english"):
            return speech
        raise KilnError("this model transcribes only English. Leave language out.")
    if (token := text.tokenizer.token_to_id(f"<|{code}|>")) not in speech.languages:
        codes = [text.tokenizer.id_to_token(x).strip("<|>") for x in speech.languages]
        hint = did_you_mean(name, [*codes, *speech.language_codes])
        raise KilnError(f"the model does not know the language '{language}'. {hint}")
    first, *rest = speech.opening
    others = [x for x in rest if x is not None and x not in speech.languages]
    task = text.tokenizer.token_to_id("<|transcribe|>")  # transformers adds it with a language.
    return replace(speech, opening=[first, token, *(others or filter(None, [task]))])


def transcription(cache: KvCache, speech: Speech, request: Request, samples: np.ndarray) -> Steps:
    window, generation = speech.frames * speech.hop, cache.generation
    frames = cache.listen(np.pad(samples, (0, max(window - samples.size, 0))))
    first = _window(speech, frames, 0)
    opening = yield from opening_for(speech, first)
    if samples.size > window:
        limited = request.for_one_window(generation, len(opening))
        decoding = Decoding(limited, generation.context, opening)
        return (yield from _window_by_window(speech, decoding, frames))
    opening.append(speech.no_timestamps)
    if request.most_new is None:
        request = request.for_one_window(generation, len(opening))
    steps = continuation(Decoding(request, generation.context, opening, first))
    return (yield from watched(steps, lambda x: (x.id not in request.stop_tokens, None)))


def _window(speech: Speech, frames: np.ndarray, start: int) -> np.ndarray:
    own = frames[:, :, start : start + speech.frames]
    return np.pad(own, [(0, 0), (0, 0), (0, speech.frames - own.shape[-1])])


def opening_for(
    speech: Speech, window: np.ndarray
) -> Generator[Sequence[Context], list[np.ndarray], list[int]]:
    tokens: list[int] = []
    for token in speech.opening:
        if token is None:
            (logits,) = yield [Context(list(tokens), window)]
            token = speech.languages[logits[speech.languages].argmax()]
        tokens.append(token)
    return tokens


def _window_by_window(speech: Speech, decoding: Decoding, frames: np.ndarray) -> Steps:
    start, request, heard = 0, decoding.request, list[Token]()
    constrain = partial(_keep_time, speech, min(request.settings.eos_token_id))
    left = math.inf if request.most_new is None else request.most_new

    def keep(token: Token) -> tuple[bool, None]:
        heard.extend([] if token.id in request.stop_tokens else [token])
        return False, None

    while start < frames.shape[-1] and left > 0:
        heard.clear()
        window = replace(decoding, source=_window(speech, frames, start), constrain=constrain)
        yield from watched(continuation(window), keep)
        tokens, length = _whole_segments(speech, [token.id for token in heard])
        yield from heard[: int(min(len(tokens), left))]
        start, left = start + length, left - len(tokens)
    return LENGTH if left < 0 or start < frames.shape[-1] else STOP


def _whole_segments(speech: Speech, tokens: list[int]) -> tuple[list[int], int]:
    """Drops a last segment that the window cut short.

    Returns the rest, and the frames that they cover.
    """
    timed = [token > speech.no_timestamps for token in tokens]
    joints = [i for i in range(len(tokens) - 1) if timed[i] and timed[i + 1]]
    if not joints or timed[-2:] == [False, True]:
        return tokens, speech.frames
    steps = tokens[joints[-1]] - speech.no_timestamps - 1
    return tokens[: joints[-1] + 2], steps * speech.frames_per_timestamp


def _keep_time(speech: Speech, end_of_text: int, logits: np.ndarray, tokens: list[int]) -> None:
    """Bans tokens so that a timestamp opens and closes each segment, and time does not run
    backwards.
    """
    zero = speech.no_timestamps + 1
    words, times = logits[:zero], logits[zero:]
    words[speech.no_timestamps] = -np.inf
    stamps = [token - zero for token in tokens if token >= zero]
    if not stamps:
        words[:] = -np.inf
        if speech.latest_first_timestamp is not None:
            times[speech.latest_first_timestamp + 1 :] = -np.inf
    elif tokens[-1] < zero:
        times[: stamps[-1] + 1] = -np.inf
    elif len(tokens) > 1 and tokens[-2] < zero:  # It has just closed a segment.
        words[:end_of_text] = times[: stamps[-1]] = -np.inf
    else:
        times[:] = -np.inf
    if np.logaddexp.reduce(times.astype(np.float64)) > words.max():
        words[:] = -np.inf
