"""From a prompt to a reply."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.generation import Generation
from torchkiln.runtime.call.entry import EntryPoint
from torchkiln.runtime.call.state import State
from torchkiln.runtime.generation.beams import continuation
from torchkiln.runtime.generation.decode_loop import STOP, Decoding, Steps, Token, watched
from torchkiln.runtime.generation.kv_cache import ContiguousCache
from torchkiln.runtime.generation.paged_cache import PagedCache
from torchkiln.runtime.generation.prompts import is_chat, samples_of, tokens_of
from torchkiln.runtime.generation.reply import Reply
from torchkiln.runtime.generation.request import Request
from torchkiln.runtime.generation.scheduler import Job, Scheduler
from torchkiln.runtime.generation.schema import SchemaMatcher
from torchkiln.runtime.generation.speech import in_language, transcription
from torchkiln.runtime.generation.text import Text
from torchkiln.runtime.generation.tools import names_of
from torchkiln.runtime.generation.transcript import Transcript


class TextGenerator:
    """Makes the replies of one module with one state."""

    def __init__(
        self, generation: Generation, entries: Mapping[str, EntryPoint], state: State, text: Text
    ) -> None:
        self.generation, self.text = generation, text
        self.cache = (PagedCache if generation.paging else ContiguousCache)(
            generation, entries, state
        )
        self.scheduler = Scheduler(self.cache)

    def reply_to(self, prompt: Any, request: Request, given: list[int] | None = None) -> Reply:
        """`given` has the prompt's tokens, if the caller has already made them."""
        speech, text = self.generation.speech, self.text
        if speech:
            if request.schema is not None or request.tools or request.template:
                raise KilnError(
                    "this model transcribes speech. It takes no schema, tools or template."
                )
            heard = samples_of(prompt, speech)
            spoken = in_language(speech, request.language, text)
            steps, count = transcription(self.cache, spoken, request, heard), len(speech.opening)
            transcript = functools.partial(Transcript, text, [], request.stop_strings)
        else:
            if request.language is not None:
                raise KilnError("language is for models that transcribe speech. Leave it out.")
            given = given or tokens_of(prompt, request, self.generation, text)
            continues = self.generation.decoder_start is None and not is_chat(prompt)
            transcript = functools.partial(
                Transcript,
                text,
                given if continues else [],
                request.stop_strings,
                is_verbatim=request.schema is not None or bool(request.tools),
            )
            steps, count = continuation(self._decoding(given, request, transcript)), len(given)
        job = Job(
            until_stopped(steps, transcript) if request.stop_strings else steps,
            request.settings.num_beams,
        )
        return Reply(job, self.scheduler, transcript, count, names_of(request.tools or []))

    def _decoding(
        self, given: list[int], request: Request, transcript: Callable[[], Transcript]
    ) -> Decoding:
        decoding = Decoding(request, self.generation.context, given)
        if (start := self.generation.decoder_start) is not None:
            decoding = replace(decoding, given=[start], source=np.array([given], np.int64))
        if request.schema is not None:
            matcher = SchemaMatcher(request.schema, self.text.vocabulary)
            return replace(decoding, constrain=matcher.constrain, is_complete=matcher.is_complete)
        if request.stop_strings and request.settings.num_beams > 1:
            return replace(decoding, is_complete=functools.partial(_has_stopped, transcript))
        return decoding


def _has_stopped(new_transcript: Callable[[], Transcript], tokens: Sequence[int]) -> bool:
    transcript = new_transcript()
    for token in tokens:
        transcript.add(token)
    return transcript.has_stopped


def until_stopped(steps: Steps, new_transcript: Callable[[], Transcript]) -> Steps:
    """Ends at the first stop string. The text must be followed even if nobody reads it."""
    transcript = new_transcript()

    def see(token: Token) -> tuple[bool, str | None]:
        transcript.add(token.id)
        return True, STOP if transcript.has_stopped else None

    return watched(steps, see)
