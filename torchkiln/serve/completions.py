"""`/v1/chat/completions` and `/v1/completions`."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from torchkiln.common.errors import KilnError
from torchkiln.runtime.generation.decode_loop import ContextFull, Token
from torchkiln.runtime.generation.generate import TextGenerator
from torchkiln.runtime.generation.prompts import tokens_of
from torchkiln.runtime.generation.reply import Reply, job_of, transcript_of
from torchkiln.runtime.generation.text import Text
from torchkiln.runtime.generation.tools import text_before_calls
from torchkiln.runtime.module import generator_of
from torchkiln.serve.completion_requests import MOST_CHOICES, ChatRequest, TextRequest
from torchkiln.serve.models import Model, model_named, wrong_kind
from torchkiln.serve.protocol import Refusal, as_json, error_body, parsed

_LEAST_LOGPROB = -9999.0  # The protocol's, for a token that cannot occur.
_Json = dict[str, Any]


class _Choice:
    """One reply, as the protocol's `choices` hold it: whole, or a piece at a time."""

    def __init__(
        self, fields: ChatRequest | TextRequest, reply: Reply, text: Text, prompt: Any, index: int
    ) -> None:
        self.fields, self.reply, self._text, self._index = fields, reply, text, index
        self._transcript, self._tokens, self._offset = transcript_of(reply), list[Token](), 0
        echoes = isinstance(fields, TextRequest) and fields.echo
        self._echo = (
            "" if not echoes else prompt if isinstance(prompt, str) else text.decode(prompt)
        )
        # A call can be told from text only when it is complete.
        self._waits = isinstance(fields, ChatRequest) and fields.offers_tools

    def add(self, token: Token) -> None:
        self._transcript.add(token.id)
        self._tokens += [token] if token.logprobs else []

    def opening(self) -> _Json:
        delta = {"role": "assistant", "content": ""}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def take(self, *, is_last: bool) -> _Json | None:
        """Returns what is new, if anything is."""
        piece = "" if self._waits and not is_last else self._transcript.take(is_last=is_last)
        if not (piece or is_last):
            return None
        piece, self._echo = self._echo + piece, ""
        found = {
            "index": self._index,
            "finish_reason": self.reply.finish_reason if is_last else None,
        }
        tokens, self._tokens = [x.logprobs for x in self._tokens if x.logprobs], []
        if isinstance(self.fields, TextRequest):
            logprobs = None if self.fields.logprobs is None else self._text_logprobs(tokens)
            return found | {"text": piece, "logprobs": logprobs}
        logprobs = self._chat_logprobs(tokens) if self.fields.logprobs else None
        message: _Json = {"content": piece}
        if is_last and (calls := self.reply.tool_calls):
            before = text_before_calls(piece, [x["function"]["name"] for x in calls])
            calls = calls if self.fields.parallel_tool_calls else calls[:1]
            message = {
                "content": before or None,
                "tool_calls": list(map(self._call, enumerate(calls))),
            }
        if self.fields.stream:
            return found | {"delta": message, "logprobs": logprobs}
        return found | {
            "message": {"role": "assistant", "refusal": None, **message},
            "logprobs": logprobs,
        }

    def _call(self, numbered: tuple[int, _Json]) -> _Json:
        index, function = numbered[0], numbered[1]["function"]
        spelled = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        # Some templates take only ids of nine letters and digits.
        call = {"id": secrets.token_hex(5)[:9], "type": "function", "function": spelled}
        return call | {"index": index} if self.fields.stream else call

    def _entry(self, token: int, logprob: float) -> _Json:
        spelling = self._text.bytes_of(token)
        text = spelling.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(spelling)}

    def _chat_logprobs(self, tokens: list[_Json]) -> _Json:
        content = [
            self._entry(x["token"], x["logprob"])
            | {"top_logprobs": [self._entry(*y) for y in x["top"].items()]}
            for x in tokens
        ]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, tokens: list[_Json]) -> _Json:
        entries, offsets = self._chat_logprobs(tokens)["content"], []
        for entry in entries:
            offsets.append(self._offset)
            # Count the bytes that start a character.
            self._offset += sum(byte >> 6 != 2 for byte in entry["bytes"])
        return {
            "tokens": [x["token"] for x in entries],
            "token_logprobs": [x["logprob"] for x in entries],
            "top_logprobs": [
                {y["token"]: y["logprob"] for y in (*x["top_logprobs"], x)} for x in entries
            ],
            "text_offset": offsets,
        }


def _choices_for(generator: TextGenerator, fields: ChatRequest | TextRequest) -> list[_Choice]:
    generation, prompts, options = generator.generation, fields.prompts(), fields.options()
    if len(prompts) * fields.n > MOST_CHOICES:
        raise Refusal(f"a request may ask for at most {MOST_CHOICES} choices.", param="prompt")
    choices: list[_Choice] = []
    for prompt in prompts:
        requests = [fields.request(generation, x, **options) for x in range(fields.n)]
        try:
            given = tokens_of(prompt, requests[0], generation, generator.text)
            room = generation.context - (len(given) if generation.decoder_start is None else 1)
            if (most := room if fields.max_tokens is None else fields.max_tokens) > room:
                raise ContextFull(
                    f"the context holds {generation.context} tokens, which leaves {room} for this "
                    f"reply, and {most} were asked for. Ask for fewer, or shorten the prompt."
                )
        except ContextFull as error:
            raise Refusal(str(error), code="context_length_exceeded") from None
        for request in requests:
            limited = replace(request, settings=replace(request.settings, max_new_tokens=most))
            reply = generator.reply_to(prompt, limited, given)
            choices.append(_Choice(fields, reply, generator.text, prompt, len(choices)))
    return choices


class _Completion(Response):
    """It decodes while it is sent, so a client who leaves takes the jobs along."""

    def __init__(self, model: Model, choices: list[_Choice]) -> None:
        self._model, self._choices, self._fields = model, choices, choices[0].fields
        is_chat = isinstance(self._fields, ChatRequest)
        self._head = {
            "id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}",
            "object": f"chat.completion{'.chunk' * self._fields.stream}"
            if is_chat
            else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        jobs, streams = [job_of(x.reply) for x in self._choices], self._fields.stream
        with self._model.decoding(jobs, streams=streams) as tokens:
            if streams:
                events = StreamingResponse(self._events(tokens), media_type="text/event-stream")
                events.headers["Cache-Control"] = "no-cache"
                return await events.stream_response(send)
            async for number, token in tokens:
                if token:
                    self._choices[number].add(token)
        choices = [x.take(is_last=True) for x in self._choices]
        await as_json(self._head | {"choices": choices, "usage": self._usage()})(
            scope, receive, send
        )

    async def _events(
        self, tokens: AsyncIterator[tuple[int, Token | None]]
    ) -> AsyncIterator[bytes]:
        has_usage = self._fields.stream_options.include_usage
        head = self._head | ({"usage": None} if has_usage else {})
        for choice in self._choices if isinstance(self._fields, ChatRequest) else ():
            yield _event(head | {"choices": [choice.opening()]})
        try:
            async for number, token in tokens:
                if token:
                    self._choices[number].add(token)
                if news := self._choices[number].take(is_last=token is None):
                    yield _event(head | {"choices": [news]})
        except KilnError as error:
            yield _event(error_body(error))
            return
        if has_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _usage(self) -> _Json:
        given = sum(x.reply.prompt_tokens for x in self._choices[:: self._fields.n])
        written = sum(len(x.reply.tokens) for x in self._choices)
        return {
            "prompt_tokens": given,
            "completion_tokens": written,
            "total_tokens": given + written,
        }


def _event(content: _Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


async def _complete(request: Request, fields: ChatRequest | TextRequest) -> Response:
    model = model_named(request, fields.model)
    if model.generation is None or model.generation.speech:
        raise wrong_kind(model, "write from text")
    return _Completion(
        model, await asyncio.to_thread(_choices_for, generator_of(model.module), fields)
    )


async def chat(request: Request) -> Response:
    return await _complete(request, parsed(await request.body(), ChatRequest))


async def text(request: Request) -> Response:
    return await _complete(request, parsed(await request.body(), TextRequest))
