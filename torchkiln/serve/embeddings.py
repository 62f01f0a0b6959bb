"""`/v1/embeddings`."""

import asyncio
import base64
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from torchkiln.common.task import EMBED, IDS
from torchkiln.runtime.module import runner_of
from torchkiln.serve.models import model_named
from torchkiln.serve.protocol import Fields, Refusal, as_json, parsed


class _Request(Fields):
    model: str
    input: str | Annotated[list[Any], Meta(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    user: str = ""


async def embed(request: Request) -> Response:
    fields = parsed(await request.body(), _Request)
    model = model_named(request, fields.model)
    runner = runner_of(model.module, EMBED)
    texts = [fields.input] if isinstance(fields.input, str) else fields.input
    # Clients that send ids make them with OpenAI's tokenizer, whatever the model.
    if not all(isinstance(x, str) and x for x in texts):
        raise Refusal("each input must be a string that is not empty, and not ids.", param="input")
    if fields.dimensions not in (None, width := runner.batcher.width):
        raise Refusal(f"this model's embeddings have {width} dimensions.", param="dimensions")
    items = await asyncio.to_thread(runner.prepared, texts)
    rows, count = await model.rows(items), sum(len(x[IDS]) for x in items)
    is_packed = fields.encoding_format == "base64"
    vectors = (
        [base64.b64encode(x.astype("<f4").tobytes()).decode() for x in rows]
        if is_packed
        else rows.tolist()
    )
    data = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(vectors)]
    usage = {"prompt_tokens": count, "total_tokens": count}
    return as_json({"object": "list", "data": data, "model": model.name, "usage": usage})
