"""From a prompt to a reply."""

from typing import Any

import numpy as np

from torchkiln.runtime.generation.conversation import Conversation
from torchkiln.runtime.generation.decode_loop import continuation
from torchkiln.runtime.generation.prompts import is_chat, samples_of, tokens_of
from torchkiln.runtime.generation.reply import Reply
from torchkiln.runtime.generation.request import Request
from torchkiln.runtime.generation.speech import transcription
from torchkiln.runtime.generation.text import Text


def reply_to(prompt: Any, request: Request, conversation: Conversation, text: Text) -> Reply:
    generation, continued = conversation.generation, list[int]()
    if speech := generation.speech:
        tokens = transcription(conversation, speech, request, samples_of(prompt, speech))
    elif generation.decoder_start is None:
        given = tokens_of(prompt, generation, text)
        tokens, continued = (
            continuation(conversation, request, given),
            [] if is_chat(prompt) else given,
        )
    else:
        source = np.array([tokens_of(prompt, generation, text)], np.int64)
        tokens = continuation(conversation, request, [generation.decoder_start], source)
    return Reply(tokens, text, request.stop_strings, continued)
