"""Finding the calls of tools in a reply.

Models mark a call in many ways, but most spell it as a JSON object with a name and arguments.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchkiln.common.errors import KilnError

_START = re.compile(r'\{\s*"')
# What opens a call, or a list of calls.
_MARK = re.compile(r"(?:\s|\[|<[^<>\s]*>|\[TOOL_CALLS\]|```\w*)*\Z")
_MOST_MARK = 64


def names_of(tools: Any) -> list[str]:
    is_listed = isinstance(tools, list | tuple) and all(isinstance(x, Mapping) for x in tools)
    functions = [x.get("function", x) for x in tools] if is_listed else [None]
    if not all(isinstance(x, Mapping) and isinstance(x.get("name"), str) for x in functions):
        raise KilnError(
            'tools must be a list of dicts, each as {"type": "function", "function": {"name": …, '
            '"parameters": …}}. transformers.utils.get_json_schema makes one from a function.'
        )
    return [x["name"] for x in functions if x]


def _calls(text: str, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    decoder, end = json.JSONDecoder(), 0
    while start := _START.search(text, end):
        try:
            found, stop = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            found, stop = {}, 0
        arguments = found.get("arguments", found.get("parameters"))
        end = start.end()
        if found.get("name") in names and isinstance(arguments, dict):
            function, end = {"name": found["name"], "arguments": arguments}, stop
            yield start.start(), {"type": "function", "function": function}


def calls_in(text: str, names: Sequence[str]) -> list[dict[str, Any]]:
    """Returns them as an assistant's message holds them."""
    return [call for _, call in _calls(text, names)]


def text_before_calls(text: str, names: Sequence[str]) -> str:
    for start, _ in _calls(text, names):
        mark = _MARK.search(text, max(start - _MOST_MARK, 0), start)
        return text[: mark.start() if mark else start]
    return text
