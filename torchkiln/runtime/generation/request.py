"""The options of one `generate` call, checked, over the checkpoint's own."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.generation import Generation, Settings


@dataclass(frozen=True)
class Request:
    settings: Settings
    random: np.random.Generator
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]
    most_new: int | None  # The caller's own limit.
    logprobs: int | None = None  # How many of the likeliest tokens to report.
    schema: Any = None
    tools: Any = None
    template: Mapping[str, Any] | None = None
    language: str | None = None
    # As in OpenAI's protocol: they count only the new tokens, and are subtracted from logits.
    frequency_penalty: float = 0
    presence_penalty: float = 0

    def most_tokens(self, given: int) -> int | None:
        """Returns the limit on the number of tokens, counting the `given` ones."""
        new, length = self.settings.max_new_tokens, self.settings.max_length
        if new is None and length is not None and length <= given:
            return None  # That length was meant for shorter prompts.
        return length if new is None else given + new

    def for_one_window(self, generation: Generation, given: int) -> "Request":
        """Returns the request for one window of a recording.

        As in transformers, the checkpoint's limits hold for each window.
        """
        own = generation.settings
        new = own.max_new_tokens or own.max_length or generation.context
        new = min(new, generation.context - given)
        return replace(self, settings=replace(self.settings, max_new_tokens=new))


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _whole(name: str, value: Any) -> int:
    if not is_whole(value) or value < 0:
        raise KilnError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    return int(value)


def _real(name: str, value: Any, most: float, wanted: str) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= most and math.isfinite(value)):
        raise KilnError(f"{name} must be a number {wanted}, not {value!r}.")
    return float(value)


def request_for(
    generation: Generation,
    max_new_tokens: Any = None,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    seed: Any = None,
    stop: Any = None,
    *,
    num_beams: Any = None,
    repetition_penalty: Any = None,
    min_p: Any = None,
    logprobs: Any = None,
    **prompting: Any,
) -> Request:
    """`prompting` has the request's `schema`, `tools`, `template` and `language`."""
    changes: dict[str, Any] = {}
    if num_beams is not None:
        changes["num_beams"] = _beams(generation, num_beams)
    if repetition_penalty is not None:
        if not _real("repetition_penalty", repetition_penalty, math.inf, "above 0"):
            raise KilnError("repetition_penalty must be a number above 0. 1 is no penalty.")
        changes["repetition_penalty"] = float(repetition_penalty)
    if min_p is not None:
        changes |= {"min_p": _real("min_p", min_p, 1, "from 0 to 1"), "do_sample": True}
    if top_k is not None:
        changes |= {"top_k": _whole("top_k", top_k), "do_sample": True}
    if top_p is not None:
        changes |= {"top_p": _real("top_p", top_p, 1, "from 0 to 1"), "do_sample": True}
    if temperature is not None:
        heat = _real("temperature", temperature, math.inf, "from 0 up")
        changes |= {"temperature": heat, "do_sample": True}
    if max_new_tokens is not None:
        changes["max_new_tokens"] = _whole("max_new_tokens", max_new_tokens)
    settings = replace(generation.settings, **changes)
    if settings.temperature == 0:
        settings = replace(settings, do_sample=False)
    random = np.random.default_rng(None if seed is None else _whole("seed", seed))
    if logprobs is not None:
        logprobs = (
            (0 if logprobs else None)
            if isinstance(logprobs, bool)
            else _whole("logprobs", logprobs)
        )
    most_new = changes.get("max_new_tokens")
    return Request(settings, random, *_stops(settings, stop), most_new, logprobs, **prompting)


def _beams(generation: Generation, count: Any) -> int:
    if not is_whole(count) or count < 1:
        raise KilnError(f"num_beams must be a whole number, 1 or more, not {count!r}.")
    if count > generation.batch:
        raise KilnError(
            f"{count} beams need a cache for as many texts, and this module's holds "
            f"{generation.batch}. Compile the model with --batch {count}."
        )
    return int(count)


def _stops(settings: Settings, stop: Any) -> tuple[frozenset[int], tuple[str, ...]]:
    """Returns the stop tokens and strings.

    Strings add to the model's stop tokens, and ids replace them.
    """
    if stop is None:
        return frozenset(settings.eos_token_id), tuple(settings.stop_strings)
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    strings = tuple(x for x in stops if isinstance(x, str) and x)
    tokens = [int(x) for x in stops if is_whole(x)]
    if len(strings) + len(tokens) < len(stops):
        raise KilnError(f"stop takes token ids and strings that are not empty, not {stop!r}.")
    return frozenset(tokens or (settings.eos_token_id if strings else ())), strings
