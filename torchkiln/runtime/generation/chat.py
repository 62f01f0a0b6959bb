"""A checkpoint's chat template, rendered in a sandbox with what transformers offers it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.generation import Generation
from torchkiln.runtime.generation.extra import library


def rendered(generation: Generation, messages: Sequence[Mapping[str, Any]]) -> str:
    """Returns the conversation so far, and the start of the assistant's turn."""
    if generation.chat_template is None:
        raise KilnError("the model has no chat template. Give the prompt as a string.")
    try:
        return _compiled(generation.chat_template).render(
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=True,
            **generation.special_tokens,
        )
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
