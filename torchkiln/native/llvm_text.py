"""Writing a module in MLIR's `llvm` dialect as text, in which addresses are 64-bit integers."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Value = str | int  # An SSA value's name, or a constant.
_SPECIAL = re.compile(rb'[^ -~]|["\\]')


@dataclass(frozen=True)
class Address:
    symbol: str
    offset: int = 0


def quoted(text: str) -> str:
    def escape(match: re.Match[bytes]) -> bytes:
        return b"\\%02X" % match[0][0]

    return f'"{_SPECIAL.sub(escape, text.encode(errors="replace")).decode()}"'


class ModuleText:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.needs_libm = False
        self._strings: dict[str, Address] = {}
        self._tables: dict[tuple[Address | int, ...], Address] = {}

    def __str__(self) -> str:
        return "\n".join(self.definitions)

    def string(self, text: str) -> Address:
        if text not in self._strings:
            name, content = f"text{len(self._strings)}", quoted(text.replace("\0", " ") + "\0")
            self.definitions.append(f"llvm.mlir.global private constant @{name}({content})")
            self._strings[text] = Address(name)
        return self._strings[text]

    def zeros(self, symbol: str, words: int) -> Address:
        """Defines a variable."""
        type = f"!llvm.array<{words} x i64>"
        self.definitions.append(f"llvm.mlir.global internal @{symbol}(#llvm.zero) : {type}")
        return Address(symbol)

    def linked(self, symbol: str) -> Address:
        """Declares data that the linker supplies."""
        self.definitions.append(f"llvm.mlir.global external hidden constant @{symbol}() : i8")
        return Address(symbol)

    def table(self, value: Any, symbol: str | None = None) -> Address:
        """Defines a constant from a dataclass or a list, with a word for each field or element.

        A list of dataclasses holds them one after the other.
        """
        items = value if isinstance(value, list) else [value]
        words = tuple(self._word(field) for item in items for field in _fields_of(item))
        if words not in self._tables:
            address = self._tables[words] = Address(symbol or f"table{len(self._tables)}")
            body, type = FunctionText(self), f"!llvm.array<{len(words)} x i64>"
            array = body.emit(f"llvm.mlir.zero : {type}")
            for position, word in enumerate(words):
                element = body.address(word) if isinstance(word, Address) else body.named(word)
                array = body.emit(f"llvm.insertvalue {element}, {array}[{position}] : {type}")
            body.do(f"llvm.return {array} : {type}")
            body.define(f"llvm.mlir.global internal constant @{address.symbol}() : {type}")
        return self._tables[words]

    def _word(self, value: Any) -> Address | int:
        if isinstance(value, Address):
            return value
        if isinstance(value, str):
            return self.string(value)
        return int(value or 0) if isinstance(value, int) or not value else self.table(value)


def _fields_of(item: Any) -> list[Any]:
    is_struct = dataclasses.is_dataclass(item) and not isinstance(item, Address)
    return [getattr(item, x.name) for x in dataclasses.fields(item)] if is_struct else [item]


class FunctionText:
    def __init__(self, module: ModuleText) -> None:
        self.module, self._numbers = module, itertools.count()
        self._allocations: list[str] = []
        self._lines: list[str] = []

    def new_name(self, sigil: str = "%") -> str:
        return f"{sigil}v{next(self._numbers)}"

    def do(self, op: str) -> None:
        self._lines.append(op)

    def emit(self, op: str) -> str:
        """Adds an op with one result, and returns that."""
        self.do(f"{(name := self.new_name())} = {op}")
        return name

    def named(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        return self.emit(f"llvm.mlir.constant({(value + 2**63) % 2**64 - 2**63} : i64) : i64")

    def binary(self, op: str, left: Value, right: Value) -> str:
        return self.emit(f"llvm.{op} {self.named(left)}, {self.named(right)} : i64")

    def add(self, left: Value, right: Value) -> Value:
        return left if right == 0 else self.binary("add", left, right)

    def compare(self, predicate: str, left: Value, right: Value) -> str:
        """Returns an `i1`."""
        return self.binary(f'icmp "{predicate}"', left, right)

    def address(self, address: Address) -> str:
        if not address.offset:
            pointer = self.emit(f"llvm.mlir.addressof @{address.symbol} : !llvm.ptr")
            return self.emit(f"llvm.ptrtoint {pointer} : !llvm.ptr to i64")
        return self.binary("add", self.address(Address(address.symbol)), address.offset)

    def pointer(self, address: Value) -> str:
        return self.emit(f"llvm.inttoptr {self.named(address)} : i64 to !llvm.ptr")

    def load(self, address: Value, type: str = "i64") -> str:
        return self.emit(f"llvm.load {self.pointer(address)} : !llvm.ptr -> {type}")

    def store(self, address: Value, value: Value, type: str = "i64") -> None:
        self.do(f"llvm.store {self.named(value)}, {self.pointer(address)} : {type}, !llvm.ptr")

    def allocate(self, size: int, name: str | None = None) -> str:
        """Returns a pointer to bytes on the stack, which last for the whole function."""
        name, words = name or self.new_name(), max(-(-size // 8), 1)
        alignment = " {alignment = 16 : i64}" if words > 1 else ""
        self._allocations += [
            f"{name}_count = llvm.mlir.constant({words} : i64) : i64",
            f"{name} = llvm.alloca {name}_count x i64{alignment} : (i64) -> !llvm.ptr",
        ]
        return name

    def call(self, symbol: str, arguments: Sequence[Value], result: str = "i64") -> str:
        names, types = ", ".join(map(self.named, arguments)), ", ".join(["i64"] * len(arguments))
        return self.emit(f"llvm.call @{symbol}({names}) : ({types}) -> {result}")

    def define(self, head: str) -> None:
        self.module.definitions += [f"{head} {{", *self._allocations, *self._lines, "}"]
