"""From a prompt of any kind to what the model takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.generation import MOST_AUDIO_SECONDS, Generation, Speech
from torchkiln.common.torch_tensors import is_torch_tensor, to_array
from torchkiln.runtime.generation.chat import chat_of, require_tool_calls
from torchkiln.runtime.generation.decode_loop import ContextFull
from torchkiln.runtime.generation.request import Request
from torchkiln.runtime.generation.text import Text

_MOST_CHARACTERS = 256  # For each token of the context. Longer text is refused unread.


def _vector(prompt: Any) -> np.ndarray | None:
    """Returns the prompt as a 1-D array, if it is one or a batch of one."""
    try:
        array = to_array(prompt) if is_torch_tensor(prompt) else np.asarray(prompt)
    except ValueError:
        return None
    return array[0] if array.ndim == 2 and len(array) == 1 else array


def _too_long(generation: Generation, length: str) -> KilnError:
    return ContextFull(
        f"the context is full: the prompt has {length}, and the context holds "
        f"{generation.context} tokens. Shorten it, or compile with a larger context."
    )


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)


def tokens_of(prompt: Any, request: Request, generation: Generation, text: Text) -> list[int]:
    if (request.tools or request.template) and not is_chat(prompt):
        raise KilnError("tools and template need a prompt that is a list of chat messages.")
    if isinstance(prompt, str):
        _check_characters(generation, len(prompt))
        tokens = text.encode(prompt)
    elif is_chat(prompt):
        chat = chat_of(prompt, request.tools, request.template)
        _check_characters(generation, len(str(chat)))
        if chat.tools:
            require_tool_calls(generation, chat)
        tokens = text.encode_chat(chat)
    else:
        array = _vector(prompt)
        if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise KilnError(
                "this model's prompt is a string, a list of chat messages or a list of token ids, "
                "one prompt at a time: generate_many takes several. It does not take audio."
            )
        tokens = array.tolist()
    if not tokens:
        raise KilnError("the prompt is empty. Give at least one token.")
    if len(tokens) > generation.context:
        raise _too_long(generation, f"{len(tokens)} tokens")
    if unknown := [token for token in tokens if not 0 <= token < generation.vocabulary]:
        raise KilnError(
            f"the prompt has the token id {unknown[0]}; the model's ids run from 0 to "
            f"{generation.vocabulary - 1}."
        )
    return tokens


def _check_characters(generation: Generation, count: int) -> None:
    if count > _MOST_CHARACTERS * generation.context:
        raise _too_long(generation, f"{count} characters")


def samples_of(prompt: Any, speech: Speech) -> np.ndarray:
    array = None if isinstance(prompt, str) else _vector(prompt)
    if array is None or array.ndim != 1 or array.dtype.kind != "f":
        raise KilnError(
            "this model transcribes speech. Give it one channel of audio, as floats from -1 to 1 "
            f"at {speech.sampling_rate} Hz, or use `kiln generate --audio FILE`."
        )
    check_duration(array.size, speech.sampling_rate)
    if not array.size or not np.isfinite(array).all():
        raise KilnError("the audio is empty, or has samples that are not finite.")
    return array.astype(np.float32)


def check_duration(samples: int, rate: int) -> None:
    if samples > MOST_AUDIO_SECONDS * rate:
        raise KilnError(f"the audio is longer than {MOST_AUDIO_SECONDS // 3600} hours. Split it.")
