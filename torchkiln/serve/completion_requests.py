"""The fields of OpenAI's chat and text completions, as our requests."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from torchkiln.common.generation import Generation
from torchkiln.runtime.generation.request import Request, request_for
from torchkiln.serve.protocol import Fields, Refusal, converted

MOST_CHOICES = 128
_Count = Annotated[int, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=256)]


class _StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class Sampling(Fields):
    model: str
    max_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = {}  # noqa: RUF012
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=4)] = ""
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    user: str = ""

    def request(self, generation: Generation, choice: int, **more: Any) -> Request:
        """Beams are for a temperature of 0, since the protocol's sampling has none."""
        if self.stream_options.include_obfuscation:
            raise Refusal("this server does not pad its events.", param="stream_options")
        seed = None if self.seed is None else (self.seed + choice) % 2**64
        stops = [*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)]
        stop = [*stops, *generation.settings.stop_strings] or None
        beams = 1 if self.temperature else None
        found = request_for(
            generation, None, self.temperature, 0, self.top_p, seed, stop, num_beams=beams, **more
        )
        biases = [([_token(x, generation)], bias) for x, bias in self.logit_bias.items()]
        return replace(
            found,
            settings=replace(found.settings, sequence_bias=found.settings.sequence_bias + biases),
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
        )


def _token(text: str, generation: Generation) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text) < generation.vocabulary):
        raise Refusal(f"logit_bias takes ids below {generation.vocabulary}.", param="logit_bias")
    return int(text)


class TextRequest(Sampling, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: _Count | None = 16
    logprobs: Annotated[int, Meta(ge=0, le=5)] | None = None
    echo: bool = False
    suffix: Literal[""] = ""
    best_of: int | None = None

    def prompts(self) -> list[Any]:
        if self.best_of not in (None, self.n) or (self.echo and self.logprobs is not None):
            raise Refusal("this server supports neither best_of, nor echo with logprobs.")
        is_one = isinstance(self.prompt, str) or all(isinstance(x, int) for x in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)

    def options(self) -> dict[str, Any]:
        return {"logprobs": self.logprobs}


class _Function(Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "object"})
    strict: bool | None = False


class _Tool(Fields):
    type: Literal["function"]
    function: _Function


class _Schema(Fields):
    name: str = ""
    description: str = ""
    schema: dict[str, Any] = {}  # noqa: RUF012
    strict: bool | None = False


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class _Arguments(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None  # The official client adds it to the messages that it hands back.


class _Call(Fields):
    id: str
    type: Literal["function"]
    function: _Arguments
    index: int = 0


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_Call] = []  # noqa: RUF012
    annotations: Annotated[list[Any], Meta(max_length=0)] = []  # noqa: RUF012
    parsed: Any = None

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        calls = [
            {"id": x.id, "type": x.type, "function": _as_object(x.function)}
            for x in self.tool_calls
        ]
        others = {"name": self.name, "tool_call_id": self.tool_call_id, "tool_calls": calls}
        return {"role": role, "content": self.content} | {k: x for k, x in others.items() if x}


def _as_object(call: _Arguments) -> dict[str, Any]:
    """The protocol spells arguments as text, and templates take an object."""
    try:
        return {"name": call.name, "arguments": json.loads(call.arguments or "{}")}
    except (ValueError, RecursionError):
        raise Refusal("a tool call's arguments are not valid JSON.", param="messages") from None


class ChatRequest(Sampling, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    response_format: _Format = msgspec.field(default_factory=_Format)
    tools: list[dict[str, Any]] = []  # noqa: RUF012
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    # With these values, they ask for nothing.
    store: bool = False
    modalities: list[Literal["text"]] = []  # noqa: RUF012
    service_tier: Literal["auto", "default"] = "auto"
    prompt_cache_key: str = ""
    safety_identifier: str = ""

    def __post_init__(self) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.store or (self.top_logprobs and not self.logprobs):
            raise ValueError("store must be false" if self.store else "top_logprobs needs logprobs")

    def prompts(self) -> list[Any]:
        return [[converted(x, _Message).for_template() for x in self.messages]]

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def options(self) -> dict[str, Any]:
        functions = [converted(x, _Tool).function for x in self.tools]
        tools = self.tools if self.offers_tools else None
        schema = self._reply_schema()
        if self.tool_choice not in ("none", "auto"):
            schema = self._call_schema(functions)
        elif tools and (schema is not None or any(x.strict for x in functions)):
            message = 'a strict tool or a response_format needs a tool_choice other than "auto".'
            raise Refusal(message, param="tool_choice")
        return {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": tools,
            "schema": schema,
        }

    def _reply_schema(self) -> dict[str, Any] | None:
        kind, given = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != (given is not None):
            raise Refusal("json_schema goes with the type json_schema.", param="response_format")
        return given.schema if given else {"type": "object"} if kind == "json_object" else None

    def _call_schema(self, functions: list[_Function]) -> dict[str, Any]:
        """Returns a schema that only a call satisfies."""
        if isinstance(self.tool_choice, _Tool):
            functions = [x for x in functions if x.name == self.tool_choice.function.name]
        if not functions:
            raise Refusal("tool_choice needs a tool that is among the tools.", param="tool_choice")
        # With an id of its own, a schema's references still start at its root.
        calls = (
            {
                "name": {"const": x.name},
                "arguments": {"type": "object", "$id": f"urn:tool:{number}", **x.parameters},
            }
            for number, x in enumerate(functions)
        )
        whole = {"type": "object", "required": ["name", "arguments"], "additionalProperties": False}
        return {"anyOf": [whole | {"properties": x} for x in calls]}
