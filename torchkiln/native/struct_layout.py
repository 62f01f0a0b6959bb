"""Where a C compiler would put the fields of the host runtime's structs."""

import dataclasses
import functools
import types
import typing
from typing import Annotated, Any, NamedTuple

from torchkiln.native.host_runtime.language import I32, Inline

WORD = 8


class Field(NamedTuple):
    offset: int
    type: Any


def plain(type: Any) -> Any:
    """Returns a type without its annotations, and without `| None`."""
    if typing.get_origin(type) in (Annotated, types.UnionType, typing.Union):
        return plain(typing.get_args(type)[0])
    return type


def inline_count(type: Any) -> int | None:
    marks = getattr(type, "__metadata__", ())
    return next((mark.count for mark in marks if isinstance(mark, Inline)), None)


def element_of(array: Any) -> Any:
    (element,) = typing.get_args(plain(array))
    return element


def element_bytes(array: Any) -> int:
    element = element_of(array)
    return size_of(element) if dataclasses.is_dataclass(element) else WORD


@functools.cache
def fields_of(struct: Any) -> dict[str, Field]:
    """The key `""` has the struct's end."""
    fields, end = {}, 0
    for name, type in [*typing.get_type_hints(struct, include_extras=True).items(), ("", int)]:
        alignment, count = WORD // 2 if type == I32 else WORD, inline_count(type)
        fields[name] = Field(end + -end % alignment, type)
        end = fields[name].offset + (count * element_bytes(type) if count else alignment)
    return fields


def size_of(struct: Any) -> int:
    return fields_of(struct)[""].offset
