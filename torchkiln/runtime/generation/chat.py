"""A checkpoint's chat template, rendered in a sandbox with what transformers offers it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NoReturn

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.generation import Generation
from torchkiln.runtime.extra import library
from torchkiln.runtime.generation.tools import calls_in, names_of

_PROBE = "kiln_probe"


@dataclass(frozen=True)
class Chat:
    """All that the caller gives a template."""

    messages: Sequence[Mapping[str, Any]]
    tools: Any = None
    variables: Mapping[str, Any] = field(default_factory=dict)


def chat_of(messages: Sequence[Any], tools: Any, variables: Any) -> Chat:
    if not isinstance(variables, Mapping | None) or {"messages", "tools"} & set(variables or ()):
        raise KilnError("template must be a dict of variables, other than 'messages' and 'tools'.")
    return Chat(list(map(_plain, messages)), tools or None, variables or {})


def _plain(message: Any) -> dict[str, Any]:
    """Returns a message whose content is one string, as every template can take it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise KilnError("each chat message must be a dict with a 'role'.")
    content = message.get("content") or ""
    if isinstance(content, list | tuple):
        kinds = (isinstance(x, Mapping) and x.get("type") == "text" for x in content)
        if not (all(kinds) and all(isinstance(x.get("text"), str) for x in content)):
            raise KilnError(
                'the model takes only text, so each part of a message must be {"type": "text", '
                '"text": …}.'
            )
        content = "".join(x["text"] for x in content)
    return {**message, "content": content}


def require_tool_calls(generation: Generation, chat: Chat) -> None:
    """Refuses tools that the template would not show, or whose calls could not be read."""
    names = names_of(chat.tools)
    if rendered(generation, chat) == rendered(generation, replace(chat, tools=None)):
        raise KilnError("the model's chat template does not take tools. Use a model that does.")
    call = {"type": "function", "function": {"name": names[0], "arguments": {_PROBE: 1}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [{"id": "123456789", **call}]}
    try:
        text = rendered(
            generation, replace(chat, messages=[{"role": "user", "content": "?"}, reply])
        )
    except KilnError:
        return
    if _PROBE in text and call not in calls_in(text, names):
        raise KilnError(
            "the model does not spell its tool calls as JSON objects, so they cannot be read. "
            "Describe the tools in a message, and read the reply's text."
        )


def rendered(generation: Generation, chat: Chat) -> str:
    """Returns the conversation so far, and the start of the assistant's turn."""
    template = (chat.tools and generation.tool_template) or generation.chat_template
    if template is None:
        raise KilnError("the model has no chat template. Give the prompt as a string.")
    usual = {"documents": None, "add_generation_prompt": True, **generation.special_tokens}
    try:
        variables = {**usual, **chat.variables, "messages": chat.messages, "tools": chat.tools}
        return _compiled(template).render(variables)
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(f"the chat template fails on these messages: {summarize(error)}") from None


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    sandbox, ext = (library(f"jinja2.{name}", "a chat") for name in ("sandbox", "ext"))

    class Marks(ext.Extension):  # type: ignore[name-defined]
        """Handles `{% generation %}`, which marks the assistant's text for training."""

        tags: ClassVar[set[str]] = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Marks, ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.datetime.now().strftime(format),
    }
    return environment.from_string(template)


def _refuse(reason: str) -> NoReturn:
    raise KilnError(f"the chat template refuses these messages: {reason}")
