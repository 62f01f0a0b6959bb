"""Constants as IREE's globals, so that all entry points share them."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch_mlir import ir

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.ir.builder import create, value_of
from torchkiln.ir.constants import array_of, weight_name
from torchkiln.ir.program import Program
from torchkiln.ir.tensor import Tensor, defining_op
from torchkiln.lowering.host.shape_materialization import AT_START, DISPATCH, Sizes
from torchkiln.runtime.memory.buffers import bytes_of

_PARAMETER_SCOPE = "kiln"
_MOST_INLINE_BYTES = 256


@dataclass
class Detached:
    """The weights that the IR only names."""

    embedded: dict[str, np.ndarray] = field(default_factory=dict)  # For the module's own file.
    external: dict[str, np.ndarray] = field(default_factory=dict)
    prepared_bytes: int = 0  # Of the constants that kernels compute when the module starts.


def _only_kernels_read(tensor: Tensor) -> bool:
    bridges = tensor.readers
    return all(x.name == "torch_c.to_builtin_tensor" for x in bridges) and all(
        use.owner.operation.name == DISPATCH for x in bridges for use in x.result.uses
    )


class Globals:
    def __init__(
        self, program: Program, *, external: bool, lent: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """With `lent`, the weights that equal one of those are parameters, and no others are."""
        self._program, self._external = program, external and lent is None
        self._lent = {_digest(array): name for name, array in (lent or {}).items()}
        self._names: dict[Hashable, str] = {}
        self._start: ir.Operation | None = None  # The end of the initializer.
        self._copies: dict[ir.Value, ir.Value] = {}  # In the initializer.
        self.detached = Detached()

    def load(self, tensor: Tensor) -> ir.Value:
        array, type = array_of(tensor), tensor.type.builtin
        assert array is not None
        if array.size == 0:
            return Sizes().empty(tensor.type)
        is_small = weight_name(tensor) is None or array.nbytes <= _MOST_INLINE_BYTES
        # IREE inlines a small constant into its own kernels, and there needs the values.
        if array.dtype == bool or (is_small and not _only_kernels_read(tensor)):
            bits = array if array.dtype == bool else array.view(f"i{array.itemsize}")
            elements = ir.DenseElementsAttr.get(np.ascontiguousarray(bits), type=type)
            return value_of("arith.constant", [], type, value=elements)
        key = (tensor.type, array.tobytes()) if is_small else weight_name(tensor)
        if key not in self._names:
            name = self._names[key] = f"weight{len(self._names)}"
            if self._external and not is_small:
                self.detached.external[name] = array
                spelled = _parameter(name)
            elif self._lent and not is_small and (twin := self._lent.get(_digest(array))):
                spelled = _parameter(twin)
            else:
                self.detached.embedded[name] = array
                spelled = f"dense_resource<{name}>"
            self._define(name, type, initial_value=ir.Attribute.parse(f"{spelled} : {type}"))
        return _load(self._names[key], type)

    def prepare(self, dispatch: ir.Operation, result_bytes: int) -> ir.Value:
        """Returns what a dispatch on constants gives, computed once, when the module starts."""
        del dispatch.attributes[AT_START]
        sources = [_constant_behind(operand) for operand in dispatch.operands]
        key = (dispatch.attributes["entry_points"], *map(_identity, sources))
        if key not in self._names:
            name = self._names[key] = f"prepared{len(self._names)}"
            self._define(name, dispatch.result.type)
            self.detached.prepared_bytes += result_bytes
            with ir.InsertionPoint(self._end_of_start()):
                moved = _clone(dispatch, [source.clone().operation.result for source in sources])
                create("util.global.store", [moved.result], **_reference(name))
        return _load(self._names[key], dispatch.result.type)

    def hoist(self, value: ir.Value, result_bytes: int) -> ir.Value:
        """Returns a value that depends on constants alone, computed when the module starts."""
        name = self._names[value] = f"prepared{len(self._names)}"
        self._define(name, value.type)
        self.detached.prepared_bytes += result_bytes
        with ir.InsertionPoint(self._end_of_start()):
            create("util.global.store", [self._copied(value)], **_reference(name))
        return _load(name, value.type)

    def _copied(self, value: ir.Value) -> ir.Value:
        """Copies the ops that compute a value into the initializer."""
        pending = [value]
        while value not in self._copies:
            op = pending[-1].owner.operation
            if missing := [x for x in op.operands if x not in self._copies]:
                pending.append(missing[0])
                continue
            operands = [self._copies[x] for x in op.operands]
            # Bridges come in pairs that cancel, and IREE would leave those of an initializer.
            is_bridge = op.name.startswith("torch_c.")
            self._copies |= zip(op.results, operands if is_bridge else _clone(op, operands).results)
            pending.pop()
        return self._copies[value]

    def _define(self, name: str, type: ir.Type, **attributes: Any) -> None:
        with ir.InsertionPoint.at_block_begin(self._program.module.body):
            create("util.global", sym_name=name, sym_visibility="private", type=type, **attributes)

    def _end_of_start(self) -> ir.Operation:
        if self._start is None:
            with ir.InsertionPoint(self._program.functions[0]):
                type = ir.FunctionType.get([], [])
                initializer = create("util.initializer", [], [], 1, function_type=type)
            with ir.InsertionPoint(initializer.regions[0].blocks.append()):
                self._start = create("util.return")
        return self._start


def _parameter(name: str) -> str:
    return f'#flow.parameter.named<"{_PARAMETER_SCOPE}"::"{name}">'


def _digest(array: np.ndarray) -> bytes:
    """Hashes the bytes as a weights file has them, padded to whole cache lines."""
    digest = hashlib.sha256(bytes_of(array).data)
    digest.update(bytes(-array.nbytes % CACHE_LINE))
    return digest.digest()


def _clone(op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Operation:
    copy = op.clone().operation
    for position, operand in enumerate(operands):
        copy.operands[position] = operand
    return copy


def _reference(name: str) -> dict[str, Any]:
    return {"global": ir.FlatSymbolRefAttr.get(name)}


def _load(name: str, type: ir.Type) -> ir.Value:
    return value_of(
        "util.global.load", [], type, is_immutable=ir.UnitAttr.get(), **_reference(name)
    )


def _constant_behind(value: ir.Value) -> ir.Operation:
    op = defining_op(value)
    assert op is not None
    return _constant_behind(op.operands[0]) if op.name.startswith("torch_c.") else op


def _identity(constant: ir.Operation) -> Hashable:
    return constant.attributes["global" if constant.name == "util.global.load" else "value"]
