"""Compiling the host runtime's subset of Python to LLVM. `host_runtime/language.py` defines it."""

import ast
import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torchkiln.native import struct_layout as layout
from torchkiln.native.host_runtime import language
from torchkiln.native.host_runtime.language import I32, Atomic, External, Global
from torchkiln.native.llvm_text import Address, FunctionText, ModuleText, Value, quoted

_BINARY: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "sdiv",
    ast.Mod: "srem",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "lshr",
}
_PREDICATES: dict[type, str] = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.IsNot: "ne",
    ast.Lt: "slt",
    ast.LtE: "sle",
    ast.Gt: "sgt",
    ast.GtE: "sge",
}
_ATOMIC = "atomic seq_cst {alignment = 8 : i64}"


class RuntimeCompiler:
    """Compiles each function when it is first needed."""

    def __init__(self, module: ModuleText, substitutes: Mapping[ModuleType, ModuleType]) -> None:
        self.module, self.substitutes = module, substitutes
        self._defined: set[object] = set()

    def symbol_of(self, function: Callable[..., Any]) -> str:
        symbol = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        if function not in self._defined:
            self._defined.add(function)
            _FunctionCompiler(self, function).define(symbol)
        return symbol

    def declare(self, function: External, type: str) -> None:
        if function not in self._defined:
            self._defined.add(function)
            self.module.definitions.append(f"llvm.func @{function.name}{type}")


class _Typed(NamedTuple):
    value: Value
    type: Any = int


class _Place(NamedTuple):
    pointer: str
    type: Any


class _FunctionCompiler:
    def __init__(self, compiler: RuntimeCompiler, function: Callable[..., Any]) -> None:
        self.compiler, self.out = compiler, FunctionText(compiler.module)
        self.hints = typing.get_type_hints(function, include_extras=True)
        (tree,) = ast.parse(inspect.getsource(function)).body
        assert isinstance(tree, ast.FunctionDef)
        self.tree, self.variables = tree, dict[str, _Place]()
        self.globals = {
            name: compiler.substitutes.get(x, x) if isinstance(x, ModuleType) else x
            for name, x in function.__globals__.items()
        }

    def define(self, symbol: str) -> None:
        """Every function returns a word, which is zero unless it says otherwise."""
        names = [parameter.arg for parameter in self.tree.args.args]
        for name in names:
            value = f"%{name}"
            if self.hints[name] == I32:
                value = self._widened(self.out.emit(f"llvm.trunc {value} : i64 to i32"))
            self._assign(ast.Name(name), _Typed(value, layout.plain(self.hints[name])))
        self._statements([*self.tree.body[bool(ast.get_docstring(self.tree)) :], ast.Return(None)])
        self.out.do("llvm.unreachable")
        parameters = ", ".join(f"%{name}: i64" for name in names)
        self.out.define(f"llvm.func internal @{symbol}({parameters}) -> i64")

    def _statements(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            self._statement(node)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self._value(value)
            case ast.Assign(targets, value):
                found = self._value(value)
                for target in targets:
                    self._assign(target, found)
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                self._assign(target, _Typed(self._value(value).value, self._static(annotation)))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._value(ast.BinOp(target, op, value)))
            case ast.Return(value):
                result = self.out.named(self._value(value).value if value else 0)
                self.out.do(f"llvm.return {result} : i64\n{self.out.new_name('^')}:")
            case ast.If(test, body, otherwise):
                self._branch(
                    self._value(test).value,
                    lambda: self._statements(body),
                    lambda: self._statements(otherwise),
                )
            case ast.While(test, body, []):
                self._loop(lambda: self._value(test).value, body)
            case ast.For(ast.Name() as counter, ast.Call(ast.Name("range"), bounds), body, []):
                first, end = [_Typed(0), *map(self._value, bounds)][-2:]
                self._assign(counter, first)
                step = ast.AugAssign(counter, ast.Add(), ast.Constant(1))
                self._loop(
                    lambda: self._compare("slt", self._value(counter).value, end.value),
                    [*body, step],
                )
            case _:
                raise SyntaxError(f"the host runtime cannot use `{ast.unparse(node)}`")

    def _branch(
        self, condition: Value, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> None:
        *labels, end = (self.out.new_name("^") for _ in range(3))
        self.out.do(f"llvm.cond_br {self.out.compare('ne', condition, 0)}, {', '.join(labels)}")
        for label, build in zip(labels, (then, otherwise)):
            self.out.do(f"{label}:")
            build()
            self.out.do(f"llvm.br {end}")
        self.out.do(f"{end}:")

    def _loop(self, condition: Callable[[], Value], body: list[ast.stmt]) -> None:
        head, turn, end = (self.out.new_name("^") for _ in range(3))
        self.out.do(f"llvm.br {head}\n{head}:")
        holds = self.out.compare("ne", condition(), 0)
        self.out.do(f"llvm.cond_br {holds}, {turn}, {end}\n{turn}:")
        self._statements(body)
        self.out.do(f"llvm.br {head}\n{end}:")

    def _is_static(self, node: ast.expr) -> bool:
        """Returns whether Python itself can evaluate it now."""
        match node:
            case ast.Name(name):
                return name not in self.variables
            case ast.Attribute(owner, _):
                return self._is_static(owner) and not isinstance(self._static(owner), Global)
        return isinstance(node, ast.Constant)

    def _static(self, node: ast.expr) -> Any:
        return eval(ast.unparse(node), self.globals)  # Only this package's own source gets here.

    def _constant(self, value: Any) -> _Typed:
        if isinstance(value, Global):
            return _Typed(self.out.address(Address(value.symbol)), value.type)
        if isinstance(value, FunctionType):
            return _Typed(self.out.address(Address(self.compiler.symbol_of(value))))
        if isinstance(value, str):
            return _Typed(self.out.address(self.compiler.module.string(value)))
        return _Typed(int(value or 0))

    def _value(self, node: ast.expr) -> _Typed:
        if self._is_static(node):
            return self._constant(self._static(node))
        match node:
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self._load(node)
            case ast.NamedExpr(target, value):
                self._assign(target, found := self._value(value))
                return found
            case ast.BinOp(left, op, right):
                operands = self._value(left).value, self._value(right).value
                return _Typed(self.out.binary(_BINARY[type(op)], *operands))
            case ast.UnaryOp(ast.USub(), operand):
                return _Typed(self.out.binary("sub", 0, self._value(operand).value))
            case ast.UnaryOp(ast.Not(), operand):
                return _Typed(self._compare("eq", self._value(operand).value, 0))
            case ast.Compare(left, [op], [right]):
                operands = self._value(left).value, self._value(right).value
                return _Typed(self._compare(_PREDICATES[type(op)], *operands))
            case ast.IfExp(test, then, otherwise):
                return self._either(self._value(test), then, otherwise)
            case ast.BoolOp(op, [first, *rest]):
                found, others = self._value(first), ast.BoolOp(op, rest) if rest[1:] else rest[0]
                if isinstance(op, ast.And):
                    return self._either(found, others, found)
                return self._either(found, found, others)
            case ast.Call(function, arguments, []):
                return self._call(self._static(function), arguments)
        raise SyntaxError(f"the host runtime cannot use `{ast.unparse(node)}`")

    def _either(self, test: _Typed, *sides: ast.expr | _Typed) -> _Typed:
        result = ast.Name(self.out.new_name())

        def building(side: ast.expr | _Typed) -> Callable[[], None]:
            return lambda: self._assign(
                result, side if isinstance(side, _Typed) else self._value(side)
            )

        self._branch(test.value, *map(building, sides))
        return self._load(result)

    def _compare(self, predicate: str, left: Value, right: Value) -> str:
        return self.out.emit(f"llvm.zext {self.out.compare(predicate, left, right)} : i1 to i64")

    def _widened(self, value: str) -> str:
        return self.out.emit(f"llvm.sext {value} : i32 to i64")

    def _place(self, node: ast.expr) -> _Place:
        match node:
            case ast.Attribute(owner, name):
                base = self._value(owner)
                offset, type = layout.fields_of(layout.plain(base.type))[name]
                return _Place(self.out.pointer(self.out.add(base.value, offset)), type)
            case ast.Subscript(array, index):
                base, position = self._value(array), self._value(index).value
                distance = self.out.binary("mul", position, layout.element_bytes(base.type))
                pointer = self.out.pointer(self.out.add(base.value, distance))
                return _Place(pointer, layout.element_of(base.type))
        assert isinstance(node, ast.Name)
        return self.variables[node.id]

    def _as_word(self, pointer: str) -> str:
        return self.out.emit(f"llvm.ptrtoint {pointer} : !llvm.ptr to i64")

    def _load(self, node: ast.expr) -> _Typed:
        pointer, type = self._place(node)
        is_inline_struct = isinstance(node, ast.Subscript) and dataclasses.is_dataclass(type)
        if is_inline_struct or layout.inline_count(type):
            return _Typed(self._as_word(pointer), layout.plain(type))
        if type == I32:
            return _Typed(self._widened(self.out.emit(f"llvm.load {pointer} : !llvm.ptr -> i32")))
        order = _ATOMIC if type == Atomic else ""
        value = self.out.emit(f"llvm.load {pointer} {order} : !llvm.ptr -> i64")
        return _Typed(value, layout.plain(type))

    def _assign(self, target: ast.expr, found: _Typed) -> None:
        if isinstance(target, ast.Name) and target.id not in self.variables:
            self.variables[target.id] = _Place(self.out.allocate(layout.WORD), found.type)
        (pointer, type), value, stored = self._place(target), self.out.named(found.value), "i64"
        if type == I32:
            value, stored = self.out.emit(f"llvm.trunc {value} : i64 to i32"), "i32"
        order = _ATOMIC if type == Atomic else ""
        self.out.do(f"llvm.store {value}, {pointer} {order} : {stored}, !llvm.ptr")

    def _call(self, function: Any, nodes: list[ast.expr]) -> _Typed:
        if isinstance(function, language.Intrinsic) or function is ord:
            return _Typed(self._intrinsic(function, nodes))
        values = [self.out.named(self._value(node).value) for node in nodes]
        if function is bool:
            return _Typed(self._compare("ne", values[0], 0))
        if function in (min, max):
            op = f"llvm.intr.s{function.__name__}({', '.join(values)}) : (i64, i64) -> i64"
            return _Typed(self.out.emit(op))
        if isinstance(function, External):
            return _Typed(self._call_external(function, values))
        result = self.out.call(self.compiler.symbol_of(function), values)
        return _Typed(result, layout.plain(typing.get_type_hints(function)["return"]))

    def _call_external(self, function: External, values: list[str]) -> str:
        fixed, result = function.fixed_parameters, "i32" if function.returns_int else "i64"
        parameters = ", ".join(["i64"] * (fixed or len(values)) + ["..."] * bool(fixed))
        self.compiler.declare(function, f"({parameters}) -> {result}")
        more = f"vararg(!llvm.func<{result} ({parameters})>)" if fixed else ""
        found = self.out.emit(
            f"llvm.call @{function.name}({', '.join(values)}) {more} : "
            f"({', '.join(['i64'] * len(values))}) -> {result}"
        )
        return self._widened(found) if function.returns_int else found

    def _intrinsic(self, function: Any, nodes: list[ast.expr]) -> Value:
        def words(operands: list[ast.expr]) -> tuple[str, str]:
            names = [self.out.named(self._value(x).value) for x in operands]
            return ", ".join(names), ", ".join(["i64"] * len(names))

        if function is ord:
            return ord(self._static(nodes[0]))
        if function is language.size_of:
            return layout.size_of(self._static(nodes[0]))
        if function is language.word:
            return self._value(nodes[0]).value
        if function is language.address_of:
            return self._as_word(self._place(nodes[0]).pointer)
        if function is language.stack_bytes:
            size = self._value(nodes[0]).value
            assert isinstance(size, int)
            return self._as_word(self.out.allocate(size))
        if function is language.fetch_add:
            pointer, (amount, _) = self._place(nodes[0]).pointer, words(nodes[1:])
            return self.out.emit(f"llvm.atomicrmw add {pointer}, {amount} seq_cst : !llvm.ptr, i64")
        if function is language.call_address:
            callee, (names, types) = self.out.pointer(self._value(nodes[0]).value), words(nodes[1:])
            return self.out.emit(f"llvm.call {callee}({names}) : !llvm.ptr, ({types}) -> i64")
        assert function is language.assembly
        (text, constraints), (names, types) = map(self._static, nodes[:2]), words(nodes[2:])
        op = f"llvm.inline_asm has_side_effects {quoted(text)}, {quoted(constraints)} {names}"
        if constraints.startswith("="):
            return self.out.emit(f"{op} : ({types}) -> i64")
        self.out.do(f"{op} : ({types}) -> ()")
        return 0
