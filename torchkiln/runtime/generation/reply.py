"""What `Module.generate` returns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchkiln.runtime.generation.decode_loop import STOP, Token
from torchkiln.runtime.generation.scheduler import Job, Scheduler
from torchkiln.runtime.generation.tools import calls_in
from torchkiln.runtime.generation.transcript import Transcript


class Reply:
    """Iterate over it for the text as it comes. Its other results run it to its end.

    `prompt_tokens` is the length of the prompt.
    """

    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        new_transcript: Callable[[], Transcript],
        prompt_tokens: int,
        tools: Sequence[str] = (),
    ) -> None:
        self._job, self._scheduler, self._new_transcript = job, scheduler, new_transcript
        self.prompt_tokens, self._tools = prompt_tokens, tools

    @property
    def tokens(self) -> list[int]:
        """All the new tokens."""
        return [token.id for token in self._each_token()]

    @property
    def text(self) -> str:
        """All the new text."""
        return "".join(self)

    @property
    def logprobs(self) -> list[dict[str, Any]] | None:
        """For each token, if they were asked for: the `token`, its `logprob` and the `top` ones."""
        found = [token.logprobs for token in self._each_token()]
        return None if None in found else [x for x in found if x]

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The calls in the text, as an assistant's message holds them."""
        return calls_in(self.text, self._tools) if self._tools else []

    @property
    def finish_reason(self) -> str:
        """`"stop"`, `"length"` or `"tool_calls"`."""
        list(self._each_token())
        reason = str(self._job.finish_reason)
        return "tool_calls" if reason == STOP and self.tool_calls else reason

    def __iter__(self) -> Iterator[str]:
        transcript = self._new_transcript()
        for token in self._each_token():
            transcript.add(token.id)
            if piece := transcript.take():
                yield piece
        if rest := transcript.take(is_last=True):
            yield rest

    def __repr__(self) -> str:
        return f"<a reply of {len(self._job.tokens)} tokens{' so far' * (not self._job.has_ended)}>"

    def _each_token(self) -> Iterator[Token]:
        job, count = self._job, 0
        while True:
            self._scheduler.wait(job, count)
            if count == len(job.tokens):
                break
            yield job.tokens[count]
            count += 1
        if job.failure:
            raise job.failure


def job_of(reply: Reply) -> Job:
    return reply._job


def transcript_of(reply: Reply) -> Transcript:
    """Returns an empty transcript, for a reader that takes the tokens from the job."""
    return reply._new_transcript()
