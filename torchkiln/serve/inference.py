"""The Open Inference Protocol (KServe v2), with Triton's extension for binary tensors."""

import asyncio
import json
from typing import Any

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from torchkiln.common.dtypes import BY_NAME
from torchkiln.common.errors import did_you_mean
from torchkiln.common.signature import TensorSpec
from torchkiln.common.task import EMBED
from torchkiln.common.version import VERSION
from torchkiln.runtime.call.arguments import complete
from torchkiln.runtime.module import entry_of, runner_of
from torchkiln.serve.inference_tensors import DATATYPES, Input, Name, output_of
from torchkiln.serve.models import Model, model_named, wrong_kind
from torchkiln.serve.protocol import Fields, Refusal, as_json, converted
from torchkiln.verify.samples import result_names

_HEADER = "Inference-Header-Content-Length"
_MOST_ITEMS = 256
_Arrays = dict[str, np.ndarray]


class _OutputParameters(Fields):
    binary_data: bool | None = None


class _Output(Fields):
    name: Name
    parameters: _OutputParameters = msgspec.field(default_factory=_OutputParameters)


class _Parameters(Fields):
    binary_data_output: bool = False
    truncation: bool = False


class _Request(Fields):
    inputs: list[Input]
    id: str | None = None
    outputs: list[_Output] = []  # noqa: RUF012
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


def _model(request: Request) -> Model:
    model = model_named(request, request.path_params["name"])
    if request.path_params.get("version", "1") != "1":
        raise Refusal(f"the model '{model.name}' has only version 1.", 404)
    if model.generation:
        raise wrong_kind(model, "take tensors. Use OpenAI's protocol, under /v1")
    return model


async def server_metadata(_request: Request) -> Response:
    return as_json({"name": "torchkiln", "version": VERSION, "extensions": ["binary_tensor_data"]})


async def model_ready(request: Request) -> Response:
    return as_json({"name": _model(request).name, "ready": True})


async def model_metadata(request: Request) -> Response:
    def described(name: str, spec: TensorSpec) -> dict[str, Any]:
        shape = [x if isinstance(x, int) else -1 for x in spec.shape]
        return {"name": name, "datatype": DATATYPES[spec.dtype], "shape": shape}

    model = _model(request)
    signature = entry_of(model.module, "main").signature
    results = [*signature.outputs, *(signature.inputs[x] for x in signature.changed_inputs)]
    inputs = [described(x.name, x) for x in signature.inputs]
    outputs = list(map(described, result_names(signature), results))
    head = {"name": model.name, "versions": ["1"], "platform": "torchkiln"}
    return as_json(head | {"inputs": inputs, "outputs": outputs})


async def infer(request: Request) -> Response:
    model = _model(request)
    fields, given = await asyncio.to_thread(
        _read, await request.body(), request.headers.get(_HEADER)
    )
    if any(x.dtype == object for x in given.values()):
        results = await _on_raw_inputs(model, given, fields.parameters.truncation)
    else:
        results = await model.call(_on_tensors, model, given)
    return await asyncio.to_thread(_response, model, fields, results)


def _read(body: bytes, header: str | None) -> tuple[_Request, _Arrays]:
    try:
        end = len(body) if header is None else int(header)
        # Unlike msgspec, this reads NaN and Infinity, as Triton does.
        fields, given = converted(json.loads(body[: max(end, 0)]), _Request), {}
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body does not start with valid JSON: {error}.") from None
    for tensor in fields.inputs:
        size = tensor.parameters.binary_data_size
        given[tensor.name] = tensor.array(None if size is None else body[end : (end := end + size)])
    if len(given) < len(fields.inputs) or end != len(body):
        raise Refusal("an input was given twice, or the sizes of the parts miss the body's.")
    return fields, given


def _on_tensors(model: Model, given: _Arrays) -> _Arrays:
    entry = entry_of(model.module, "main")
    if entry.signature.state:  # No client may see what another has left there.
        entry = entry_of(model.module.new_state(), "main")
    specs = {x.name: x for x in entry.signature.inputs}
    for name, array in given.items():
        if name not in specs:
            raise Refusal(f"the model has no input '{name}'. {did_you_mean(name, specs)}")
        if array.dtype != BY_NAME[specs[name].dtype].numpy:
            raise Refusal(f"input '{name}' must be {DATATYPES[specs[name].dtype]}.")
    results = entry.run(complete(entry.signature, list(map(given.get, specs))))[0]
    return dict(zip(result_names(entry.signature), results))


async def _on_raw_inputs(model: Model, given: _Arrays, truncation: bool) -> _Arrays:
    if model.task is None:
        raise wrong_kind(model, "take BYTES")
    runner = runner_of(model.module, model.task.name)
    first = runner.task.takes
    names = [first, "text_pair"] if "text_pair" in given and runner.task.text else [first]
    sizes = {x.size if x.dtype == object else 0 for x in given.values()}
    if given.keys() != set(names) or len(sizes) > 1 or not 0 < sizes.pop() <= _MOST_ITEMS:
        raise Refusal(
            f"give 1 to {_MOST_ITEMS} BYTES as '{first}', and as many for any 'text_pair'."
        )
    try:
        columns = [[x.decode() if runner.task.text else x for x in given[x].flat] for x in names]
    except UnicodeDecodeError:
        raise Refusal("a text is not in UTF-8.") from None
    raw = list(zip(*columns)) if columns[1:] else columns[0]
    items = await asyncio.to_thread(runner.prepared, raw, truncation=truncation)
    rows = await model.rows(items)
    if runner.task.name == EMBED:
        return {"sentence_embedding": rows}
    found = list(map(runner.labelled, rows))
    scores = np.array([[*x.values()] for x in found], np.float32)
    return {"label": np.array([[*x] for x in found], object), "score": scores}


def _response(model: Model, fields: _Request, results: _Arrays) -> Response:
    outputs, parts = [], []
    asked = {x.name: x for x in fields.outputs}  # Each is sent once, however often it is named.
    for wanted in asked.values() or [_Output(name=x) for x in results]:
        if wanted.name not in results:
            raise Refusal(
                f"there is no output '{wanted.name}'. {did_you_mean(wanted.name, results)}"
            )
        own = wanted.parameters.binary_data
        is_binary = fields.parameters.binary_data_output if own is None else own
        output, raw = output_of(wanted.name, np.asarray(results[wanted.name]), is_binary=is_binary)
        outputs.append(output)
        parts += [raw] if is_binary else []
    head = {"model_name": model.name, "model_version": "1", "outputs": outputs}
    text = json.dumps(head | ({} if fields.id is None else {"id": fields.id})).encode()
    if not parts:
        return Response(text, media_type="application/json")
    headers = {_HEADER: str(len(text))}
    return Response(
        b"".join([text, *parts]), headers=headers, media_type="application/octet-stream"
    )
