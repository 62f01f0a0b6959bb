"""Transcribing. Past one window, the model's timestamps say where the next one starts."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from torchkiln.common.generation import Speech
from torchkiln.runtime.generation.conversation import Conversation
from torchkiln.runtime.generation.decode_loop import continuation
from torchkiln.runtime.generation.request import Request


def transcription(
    conversation: Conversation, speech: Speech, request: Request, samples: np.ndarray
) -> Iterator[int]:
    window = speech.frames * speech.hop
    frames = conversation.listen(np.pad(samples, (0, max(window - samples.size, 0))))
    first = _window(speech, frames, 0)
    opening = opening_for(conversation, speech, first)
    if samples.size <= window:
        opening.append(speech.no_timestamps)
        if request.most_new is None:
            request = request.for_one_window(conversation.generation, len(opening))
        tokens = continuation(conversation, request, opening, first)
        yield from (token for token in tokens if token not in request.stop_tokens)
    else:
        tokens = _window_by_window(conversation, speech, request, opening, frames)
        yield from itertools.islice(tokens, request.most_new)


def _window(speech: Speech, frames: np.ndarray, start: int) -> np.ndarray:
    own = frames[:, :, start : start + speech.frames]
    return np.pad(own, [(0, 0), (0, 0), (0, speech.frames - own.shape[-1])])


def opening_for(conversation: Conversation, speech: Speech, window: np.ndarray) -> list[int]:
    tokens: list[int] = []
    for token in speech.opening:
        if token is None:
            token = speech.languages[conversation.logits(tokens, window)[speech.languages].argmax()]
        tokens.append(token)
    return tokens


def _window_by_window(
    conversation: Conversation,
    speech: Speech,
    request: Request,
    opening: list[int],
    frames: np.ndarray,
) -> Iterator[int]:
    start, request = 0, request.for_one_window(conversation.generation, len(opening))
    constrain = partial(_keep_time, speech, min(request.settings.eos_token_id))
    while start < frames.shape[-1]:
        window = _window(speech, frames, start)
        heard = continuation(conversation, request, opening, window, constrain)
        tokens, length = _whole_segments(speech, [x for x in heard if x not in request.stop_tokens])
        yield from tokens
        start += length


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
