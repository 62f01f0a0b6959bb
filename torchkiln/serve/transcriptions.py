"""`/v1/audio/transcriptions`."""

import asyncio
import functools
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from torchkiln.runtime.generation.audio import read_audio
from torchkiln.runtime.generation.reply import job_of
from torchkiln.serve.models import model_named, wrong_kind
from torchkiln.serve.protocol import Fields, Refusal, as_json, converted


class _Request(Fields):
    model: str
    file: Any
    language: str = ""
    response_format: Literal["json", "text"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0
    prompt: Literal[""] = ""
    stream: Literal["false"] = "false"


async def transcribe(request: Request) -> Response:
    async with request.form(max_files=1, max_fields=32) as form:
        fields = converted(dict(form), _Request, strict=False)
        model = model_named(request, fields.model)
        if not (speech := model.generation and model.generation.speech):
            raise wrong_kind(model, "transcribe speech")
        if not isinstance(fields.file, UploadFile):
            raise Refusal("file must be an uploaded file.", param="file")
        options: Any = {"temperature": fields.temperature, "language": fields.language or None}
        async with model.listening:
            samples = await asyncio.to_thread(
                read_audio, "the file", speech.sampling_rate, fields.file.file
            )
            reply = await asyncio.to_thread(
                functools.partial(model.module.generate, samples, **options)
            )
            with model.decoding([job_of(reply)], streams=False) as tokens:
                async for _ in tokens:
                    pass
    text = reply.text.strip()
    return (
        as_json({"text": text})
        if fields.response_format == "json"
        else PlainTextResponse(f"{text}\n")
    )
