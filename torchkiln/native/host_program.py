"""Translating IREE's host program, in its `stream` dialect, to LLVM.

Every op runs as it is reached, so timepoints vanish. A buffer becomes its address, and a buffer
view becomes that and its sizes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from iree.compiler import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.signature import ABORTED, POLL
from torchkiln.native import struct_layout as layout
from torchkiln.native.host_runtime import calls, executor, memory, transfers
from torchkiln.native.host_runtime.handles import Tensor
from torchkiln.native.liveness import live_before
from torchkiln.native.llvm_text import Address, FunctionText, Value
from torchkiln.native.python_frontend import RuntimeCompiler
from torchkiln.native.struct_layout import WORD
from torchkiln.runtime.native.abi import MOST_RANK

_PARAMETERS = ("%handle", "%executor", "%pool", "%arguments", "%results")
_HANDLE, _EXECUTOR, _POOL, _ARGUMENTS, _RESULTS = _PARAMETERS
_FRAME = "%frame"  # Stack memory for the bindings of queued dispatches, and for live addresses.
_SHAPE = layout.fields_of(Tensor)["shape"].offset
_VIEW, _RESOURCE = "!hal.buffer_view", "!stream.resource"
_ALLOCATIONS = ("stream.resource.alloc", "stream.resource.alloca")
# Their first results are their first operands.
_ALIASES = ("util.optimization_barrier", "util.assume.int", "stream.timepoint.await")
_WITHOUT_EFFECT = (
    "hal.devices.get",
    "hal.element_type",
    "hal.encoding_type",
    "stream.cmd.discard",
    "stream.cmd.flush",
    "stream.cmd.invalidate",
    "stream.resource.dealloca",  # A collection finds that the buffer is no longer live.
    "stream.timepoint.immediate",
    "stream.timepoint.join",
    "stream.yield",
    "stream.file.constant",  # Only for constants that cannot be mapped, and all can.
    "stream.file.read",
)
_DIVISIONS = ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")


@dataclass
class Linkage:
    """What the host program of one CPU level refers to."""

    prefix: str  # Of its symbols.
    runtime: RuntimeCompiler
    kernels: Mapping[str, Address]
    add_constant: Callable[[str], Address]
    # Where each parameter is: in the library, or at an offset in the weights file.
    parameters: Mapping[str, Address | int]
    exports: dict[tuple[str, ...], Any] = field(default_factory=dict)
    globals: dict[str, Address] = field(default_factory=dict)


def translate(text: str, ranks: Mapping[str, list[int]], linkage: Linkage) -> list[Address]:
    """Returns the function that starts the module, and then each that `ranks` names.

    `ranks` has the rank of each of a function's arguments.
    """
    with ir.Context():
        module = ir.Module.parse(text)
        ops = _ops_in(module.body)
        for executable in (x for x in ops if x.name == "hal.executable"):
            variant = _ops_in(_body_of(executable))[0]
            for export in (x for x in _ops_in(_body_of(variant)) if x.name.endswith(".export")):
                path = tuple(_name_of(x) for x in (executable, variant, export))
                linkage.exports[path] = export
        starts = [x for x in ops if x.name == "util.initializer"]
        functions = {_name_of(x): x for x in ops if x.name == "util.func"}
        try:
            return [
                _Translator(linkage, f"{linkage.prefix}.start").define(starts, []),
                *(
                    _Translator(linkage, f"{linkage.prefix}.entry{i}").define([functions[x]], own)
                    for i, (x, own) in enumerate(ranks.items())
                ),
            ]
        finally:
            linkage.exports.clear()


def _ops_in(block: Any) -> list[Any]:
    return [op.operation for op in block.operations]


def _body_of(op: Any) -> Any:
    return op.regions[0].blocks[0]


def _name_of(op: Any) -> str:
    return op.attributes["sym_name"].value


def _type_of(value: Any) -> str:
    text = str(value.type)
    return "i64" if text == "index" or text.startswith("!") else text


def _types_of(value: Any) -> list[str]:
    return ["i64"] * (1 + MOST_RANK) if str(value.type) == _VIEW else [_type_of(value)]


def _is_buffer(value: Any) -> bool:
    return str(value.type).startswith((_VIEW, _RESOURCE))


def _segments(op: Any) -> list[list[Any]]:
    rest = iter(op.operands)
    return [[next(rest) for _ in range(n)] for n in op.attributes["operandSegmentSizes"]]


class _Translator:
    """Builds one function. It returns null, or an error's text."""

    def __init__(self, linkage: Linkage, symbol: str) -> None:
        self.linkage, self.symbol = linkage, symbol
        self.out = FunctionText(linkage.runtime.module)
        self.words: dict[Any, list[Value]] = {}
        self.labels: dict[Any, str] = {}
        self.live: dict[Any, set[Any]] = {}
        self.uncollected: set[Any] = set()  # Arguments and constants, which no collection frees.
        self.may_have_garbage = False
        self.queued = self.frame_used = self.frame_bytes = 0
        self.after_return = ""

    def define(self, functions: Sequence[Any], ranks: Sequence[int]) -> Address:
        """Builds a function that runs IREE's, one after the other."""
        for function in functions:
            blocks, self.after_return = list(function.regions[0].blocks), self.out.new_name("^")
            self.labels = {block: self.out.new_name("^") for block in blocks}
            self.live = live_before(blocks, _is_buffer)
            for position, (argument, rank) in enumerate(zip(blocks[0].arguments, ranks)):
                places = self._fields_at(_ARGUMENTS, position, rank)
                self.words[argument] = list(map(self.out.load, places))
                self.uncollected.add(argument)
            for block in _in_dominance_order(blocks[0]):
                if block != blocks[0]:
                    self._enter(block)
                self._ops(_ops_in(block))
            self.out.do(f"{self.after_return}:")
        self.out.do(f"llvm.return {self.out.named(0)} : i64")
        self.out.do("^exit(%error: i64):\nllvm.return %error : i64")
        self.out.allocate(self.frame_bytes, _FRAME)
        parameters = ", ".join(f"{name}: i64" for name in _PARAMETERS)
        small = 'attributes {passthrough = ["optsize", "minsize"]}'
        self.out.define(f"llvm.func internal @{self.symbol}({parameters}) -> i64 {small}")
        return Address(self.symbol)

    def _fields_at(self, tensors: str, position: int, rank: int) -> list[Value]:
        """Returns the addresses of a tensor's data pointer and of its sizes."""
        offsets = [0, *range(_SHAPE, _SHAPE + rank * WORD, WORD)]
        return [self.out.add(tensors, position * layout.size_of(Tensor) + x) for x in offsets]

    def _enter(self, block: Any) -> None:
        parameters = []
        for argument in block.arguments:
            self.words[argument] = [self.out.new_name() for _ in _types_of(argument)]
            parameters += [f"{x}: {t}" for x, t in zip(self.words[argument], _types_of(argument))]
        self.out.do(f"{self.labels[block]}({', '.join(parameters)}):")
        self.may_have_garbage = True

    def _ops(self, ops: Sequence[Any]) -> None:
        for op in ops:
            handler = getattr(self, f"_{op.name.replace('.', '_')}", None)
            found: Sequence[Value | list[Value]]
            if op.name in _ALLOCATIONS:
                found = self._allocate(op)
            elif op.name in _ALIASES:
                found = [self.words[x] for x in op.operands]
            elif op.name in _WITHOUT_EFFECT:
                found = []
            elif handler or op.name.startswith(("arith.", "math.")):
                found = (handler or self._scalar)(op) or []
            else:
                raise KilnError(
                    f"a library cannot run this model, whose host program has IREE's {op.name}. "
                    "Save it as a .vmfb."
                )
            for position, result in enumerate(op.results):
                value = found[position] if position < len(found) else 0
                self.words[result] = value if isinstance(value, list) else [value]
                sources = [x for x in op.operands if _is_buffer(x)]
                if op.name not in _ALLOCATIONS and self.uncollected.issuperset(sources):
                    self.uncollected.add(result)

    def _operands(self, op: Any) -> list[Value]:
        return [self.words[x][0] for x in op.operands]

    def _call(self, function: Callable[..., Any], *arguments: Value) -> str:
        return self.out.call(self.linkage.runtime.symbol_of(function), arguments)

    def _require(self, holds: str, error: str | None) -> None:
        """Leaves the function unless an `i1` holds."""
        text = self.out.address(self.out.module.string(error)) if error else self.out.named(0)
        label = self.out.new_name("^")
        self.out.do(f"cf.cond_br {holds}, {label}, ^exit({text} : i64)\n{label}:")

    def _in_frame(self, values: Sequence[Value], type: str = "i64") -> Value:
        """Stores an array that lasts until the queue has run, and returns its address."""
        size, frame = (
            int(type[1:]) // 8,
            self.out.emit(f"llvm.ptrtoint {_FRAME} : !llvm.ptr to i64"),
        )
        start = self.out.add(frame, self.frame_used)
        for position, value in enumerate(values):
            self.out.store(self.out.add(start, position * size), value, type)
        self.frame_used += len(values) * size + -len(values) * size % WORD
        self.frame_bytes = max(self.frame_bytes, self.frame_used)
        return start

    # Scalars and control flow.

    def _arith_constant(self, op: Any) -> list[Value]:
        value = op.attributes["value"]
        if _type_of(op.result) == "i64":
            return [value.value]
        return [self.out.emit(f"arith.constant {value}")]

    def _arith_index_cast(self, op: Any, widening: str = "extsi") -> list[Value]:
        old, new, (value,) = _type_of(op.operands[0]), _type_of(op.result), self._operands(op)
        kind = "trunci" if int(old[1:]) > int(new[1:]) else widening
        if old == new:
            return [value]
        return [self.out.emit(f"arith.{kind} {self.out.named(value)} : {old} to {new}")]

    def _arith_index_castui(self, op: Any) -> list[Value]:
        return self._arith_index_cast(op, "extui")

    def _arith_select(self, op: Any) -> list[list[Value]]:
        condition, types = self.words[op.operands[0]][0], _types_of(op.result)
        sides = zip(*(self._padded(x) for x in list(op.operands)[1:]), types)
        return [[self.out.emit(f"arith.select {condition}, {a}, {b} : {t}") for a, b, t in sides]]

    def _scalar(self, op: Any) -> list[Value]:
        names, result = list(map(self.out.named, self._operands(op))), _type_of(op.result)
        if op.name.removeprefix("arith.") in _DIVISIONS:
            # IREE may move a division ahead of the check of its divisor, and zero would trap.
            zero, one = (self.out.emit(f"arith.constant {x} : {result}") for x in (0, 1))
            is_zero = self.out.emit(f"arith.cmpi eq, {names[1]}, {zero} : {result}")
            names[1] = self.out.emit(f"arith.select {is_zero}, {one}, {names[1]} : {result}")
        self.out.module.needs_libm |= op.name.startswith(("math.", "arith.remf"))
        kept = (
            f"<{{predicate = {op.attributes['predicate']}}}>"
            if "predicate" in op.attributes
            else ""
        )
        types = ", ".join(map(_type_of, op.operands))
        return [self.out.emit(f'"{op.name}"({", ".join(names)}) {kept} : ({types}) -> {result}')]

    def _util_align(self, op: Any) -> list[Value]:
        value, alignment = self._operands(op)
        raised = self.out.add(value, self.out.add(alignment, -1))
        return [self.out.binary("and", raised, self.out.binary("sub", 0, alignment))]

    def _padded(self, value: Any) -> list[str]:
        words = self.words[value]
        return list(map(self.out.named, words + [0] * (len(_types_of(value)) - len(words))))

    def _target(self, block: Any, values: Sequence[Any]) -> str:
        names = [name for x in values for name in self._padded(x)]
        types = [type for x in values for type in _types_of(x)]
        return self.labels[block] + (f"({', '.join(names)} : {', '.join(types)})" if names else "")

    def _cf_br(self, op: Any) -> None:
        self.out.do(f"cf.br {self._target(op.successors[0], list(op.operands))}")

    def _cf_cond_br(self, op: Any) -> None:
        targets = ", ".join(map(self._target, op.successors, _segments(op)[1:]))
        self.out.do(f"cf.cond_br {self.words[op.operands[0]][0]}, {targets}")

    def _cf_assert(self, op: Any) -> None:
        message = op.attributes["msg"].value.replace(ABORTED, "")
        self._require(self.out.named(self._operands(op)[0]), f"{message}.")

    def _util_call(self, op: Any) -> None:
        assert op.attributes["callee"].value == POLL
        goes_on = self.out.compare("eq", self._call(calls.is_interrupted, _HANDLE), 0)
        self._require(goes_on, "the call was interrupted.")

    def _util_return(self, op: Any) -> None:
        for position, view in enumerate(self.words[x] for x in op.operands):
            for place, value in zip(self._fields_at(_RESULTS, position, len(view) - 1), view):
                self.out.store(place, value)
        self.out.do(f"cf.br {self.after_return}")

    # Constants and globals.

    def _global(self, op: Any) -> str:
        known, name = self.linkage.globals, op.attributes["global"].value
        if name not in known:
            known[name] = self.out.module.zeros(f"{self.linkage.prefix}.global{len(known)}", 1)
        return self.out.address(known[name])

    def _util_global_load(self, op: Any) -> list[Value]:
        return [self.out.load(self._global(op), _type_of(op.result))]

    def _util_global_store(self, op: Any) -> None:
        assert self.symbol.endswith(".start"), "handles share the globals"
        (value,) = self._operands(op)
        self.out.store(self._global(op), value, _type_of(op.operands[0]))
        if _is_buffer(op.operands[0]):
            self._call(memory.hold, _POOL, value, 1)

    def _util_buffer_constant(self, op: Any) -> list[Value]:
        value = op.attributes["value"]
        if isinstance(value, ir.StringAttr):  # A parameter's name.
            return []
        return [self.out.address(self.linkage.add_constant(str(value)))]

    def _stream_resource_try_map(self, op: Any) -> list[Value]:
        return [self.out.emit("arith.constant true"), self.out.add(*self._operands(op)[:2])]

    def _stream_cmd_parameter_load(self, op: Any) -> list[Value]:
        _, keys, offsets, *_ = _segments(op)
        found = []
        for key, offset in zip(keys, offsets):
            place = self.linkage.parameters[key.owner.attributes["value"].value]
            if isinstance(place, Address):
                start: Value = self.out.address(place)
            else:
                start = self.out.add(self._call(calls.weights_file), place)
            found.append(self.out.add(start, self.words[offset][0]))
        return found

    # Buffers and their views.

    def _allocate(self, op: Any) -> list[Value]:
        if self.may_have_garbage:
            live = (self.words[x][0] for x in self.live[op] - self.uncollected)
            addresses = sorted(set(live), key=str)
            self._call(memory.collect, _POOL, self._in_frame(addresses), len(addresses))
            self.may_have_garbage, self.frame_used = False, 0
        address = self._call(memory.allocate, _POOL, self._operands(op)[0])
        self._require(self.out.compare("ne", address, 0), memory.OUT_OF_MEMORY)
        return [address]

    def _stream_resource_subview(self, op: Any) -> list[Value]:
        source, _, offset, _ = self._operands(op)
        return [self.out.add(source, offset)]

    def _stream_resource_load(self, op: Any) -> list[Value]:
        source, _, offset = self._operands(op)
        return [self.out.load(self.out.add(source, offset), _type_of(op.result))]

    def _stream_resource_store(self, op: Any) -> None:
        target, _, offset, value = self._operands(op)
        self.out.store(self.out.add(target, offset), value, _type_of(op.operands[3]))

    def _stream_tensor_import(self, op: Any) -> list[Value]:
        return self._operands(op)[:1]

    def _stream_tensor_export(self, op: Any) -> list[list[Value]]:
        address, *rest = self._operands(op)
        sizes, shape = iter(rest), ir.RankedTensorType(op.attributes["source_encoding"].value).shape
        return [[address, *(next(sizes) if size < 0 else size for size in shape)]]

    def _hal_buffer_view_dim(self, op: Any) -> list[Value]:
        return [self.words[op.operands[0]][1 + op.attributes["index"].value]]

    def _hal_buffer_view_assert(self, op: Any) -> None:
        """The runtime has checked an argument's static sizes, with better messages."""
        view, name = op.operands[0], op.attributes["message"].value
        is_argument = isinstance(view, ir.BlockArgument) and view in self.uncollected
        for size, wanted in zip(self.words[view][1:], self._operands(op)[3:]):
            if size != wanted and not (is_argument and isinstance(wanted, int)):
                self._require(self.out.compare("eq", size, wanted), f"{name} has the wrong shape.")

    # Commands.

    def _stream_cmd_execute(self, op: Any) -> None:
        self._require(self.out.compare("ne", self._call(calls.may_run_kernels, _HANDLE), 0), None)
        self.words |= zip(_body_of(op).arguments, (self.words[x] for x in op.operands))
        self._stream_cmd_serial(op)
        self.may_have_garbage = True

    def _stream_cmd_serial(self, op: Any) -> None:
        for command in _ops_in(_body_of(op)):
            self._ops([command])
            self._run_queue()

    def _stream_cmd_concurrent(self, op: Any) -> None:
        self._ops(_ops_in(_body_of(op)))

    def _run_queue(self) -> None:
        if self.queued:
            self._call(executor.run_queue, _EXECUTOR)
        self.queued = self.frame_used = 0

    def _enqueue(
        self, kernel: Address, bindings: list[Value], constants: list[Value], grid: list[Value]
    ) -> None:
        arrays = self._in_frame(bindings), self._in_frame(constants, "i32") if constants else 0
        self._call(executor.enqueue, _EXECUTOR, self.out.address(kernel), *arrays, *grid)
        self.queued += 1
        if self.queued == executor.MOST_QUEUED:
            self._run_queue()

    def _transfer(
        self, kernel: Callable[..., Any], target: Value, source: Value, size: Value
    ) -> None:
        step, symbol = transfers.WORKGROUP_BYTES, self.linkage.runtime.symbol_of(kernel)
        count = self.out.binary("udiv", self.out.add(size, step - 1), step)
        self._enqueue(Address(symbol), [target, source, size], [], [count, 1, 1])

    def _stream_cmd_copy(self, op: Any) -> None:
        source, _, start, target, _, offset, size = self._operands(op)
        target, source = self.out.add(target, offset), self.out.add(source, start)
        self._transfer(transfers.copy, target, source, size)

    def _stream_cmd_fill(self, op: Any) -> None:
        (target, _, offset, size, value), type = self._operands(op), _type_of(op.operands[4])
        if type != "i64":
            wide = self.out.emit(f"llvm.zext {value} : {type} to i64")
            value = self.out.binary("mul", wide, sum(1 << x for x in range(0, 64, int(type[1:]))))
        self._transfer(transfers.fill, self.out.add(target, offset), value, size)

    def _stream_cmd_dispatch(self, op: Any) -> None:
        workload, constants, buffers, _, offsets, _ = (
            [self.words[x][0] for x in segment] for segment in _segments(op)
        )
        path = tuple(op.attributes["entry_points"][0].value)
        counter = _body_of(self.linkage.exports[path])
        self.words |= zip(counter.arguments, ([x] for x in [0, *workload]))
        *ops, end = _ops_in(counter)
        self._ops(ops)
        bindings = list(map(self.out.add, buffers, offsets))
        self._enqueue(self.linkage.kernels[path[-1]], bindings, constants, self._operands(end))

    def _hal_device_query(self, op: Any) -> list[Value]:
        assert op.attributes["key"].value == "concurrency"
        threads = self.out.add(_EXECUTOR, layout.fields_of(executor.Executor)["threads"].offset)
        return [self.out.emit("arith.constant true"), self.out.load(threads)]


def _in_dominance_order(entry: Any) -> list[Any]:
    """Lists the blocks so that each value is defined before it is read."""
    order, pending = {entry: None}, [entry]
    while pending:
        for block in _ops_in(pending.pop())[-1].successors:
            if block not in order:
                order[block] = None
                pending.append(block)
    return list(order)
