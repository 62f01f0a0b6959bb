"""Filling the host runtime's tables from a module's metadata."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from torchkiln.common.dtypes import BY_NAME
from torchkiln.common.errors import KilnError
from torchkiln.common.shapes import in_users_terms
from torchkiln.common.signature import Signature, TensorSpec
from torchkiln.native.data import Section
from torchkiln.native.host_runtime import tables
from torchkiln.native.host_runtime.tables import DYNAMIC, NOWHERE
from torchkiln.native.llvm_text import Address
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.format.metadata import WeightsFile
from torchkiln.runtime.native.abi import DTYPE_CODES, MOST_RANK, Names

_CHECKSUM_WORDS = 1 << 20  # At a time.


def _spec(spec: TensorSpec) -> tables.Spec:
    if len(spec.shape) > MOST_RANK:
        raise KilnError(
            f"'{spec.name}' has {len(spec.shape)} axes, and a library's tensors have at most "
            f"{MOST_RANK}. Save the module as a .vmfb."
        )
    shape = [size if isinstance(size, int) else DYNAMIC for size in spec.shape]
    return tables.Spec(DTYPE_CODES[spec.dtype], BY_NAME[spec.dtype].bytes, len(shape), shape)


def _input(signature: Signature, position: int) -> tables.Input:
    spec = signature.inputs[position]
    name = f"input '{spec.name}'"
    shape = ", ".join(in_users_terms(signature, str(size)) for size in spec.shape)
    shared = f"the model changes {name}, which shares memory with another input. Pass a copy."
    return tables.Input(
        _spec(spec),
        wrong_dtype=f"{name} has the wrong dtype; expected KILN_{spec.dtype.upper()}.",
        wrong_shape=f"{name} has the wrong shape; expected [{shape}].",
        no_data=f"the data of {name} is a null pointer.",
        shares_memory=shared if position in signature.changed_inputs else None,
    )


def _entry(number: int, signature: Signature, state: Sequence[TensorSpec]) -> tables.Entry:
    inputs = signature.inputs
    results = [(spec, NOWHERE) for spec in signature.outputs]
    results += [(inputs[i], i) for i in signature.changed_inputs]
    status = len(results) if signature.checks else NOWHERE
    results += [(TensorSpec("status", [], "i32"), NOWHERE)] if signature.checks else []
    results += [(state[i], len(inputs) + signature.state.index(i)) for i in signature.changed_state]
    return tables.Entry(
        number,
        len(inputs),
        [_input(signature, position) for position in range(len(inputs))],
        len(signature.state),
        signature.state,
        len(signature.outputs),
        len(results),
        [tables.Result(_spec(spec), replaces) for spec, replaces in results],
        status,
        [f"{message}." for message in signature.checks],
        bool(signature.overwritten_state),
    )


def checksum(content: np.ndarray) -> int:
    """Computes what `host_runtime/weights.py` does."""
    words, total = content.view(np.uint64), 0
    for start in range(0, words.size, _CHECKSUM_WORDS):
        part = words[start : start + _CHECKSUM_WORDS]
        factors = 2 * np.arange(start, start + part.size, dtype=np.uint64) + 1
        total += int(((part ^ part >> 32) * factors).sum())
    return total


def _weights_file(named: WeightsFile, content: np.ndarray) -> tables.WeightsFile:
    return tables.WeightsFile(
        named.path,
        named.size,
        checksum(content),
        unreadable=f"cannot read the weights file {named.path}. Keep it beside the library.",
        damaged=f"the weights file {named.path} is damaged, or is another model's. Copy it again.",
    )


def describe_level(
    features: Sequence[str], machine: ModuleType, functions: Sequence[Address]
) -> tables.Level:
    needed = [bits for feature in features for bits in machine.FEATURES[feature]]
    return tables.Level(len(needed), needed, functions[0], list(functions[1:]))


def describe(
    archive: Archive,
    weights: np.ndarray | None,
    levels: list[tables.Level],
    names: Names,
    data: Section,
) -> tables.Program:
    metadata = archive.metadata
    specs = [stored.spec for stored in metadata.state]
    entries = [_entry(number, x, specs) for number, x in enumerate(metadata.entry_points)]
    state = [
        tables.StateTensor(_spec(spec), x.nbytes, None if stored.offset is None else data.add(x))
        for spec, stored, x in zip(specs, metadata.state, map(archive.fetch, metadata.state))
    ]
    return tables.Program(
        len(levels),
        levels,
        f"this library needs a CPU of the level {metadata.hardware['cpu']}, which this machine's "
        "is not. Compile the model with a lower level in --cpu.",
        entries,
        max(max(x.input_count + x.state_count, x.result_count) for x in entries),
        len(state),
        state,
        f"a failed call left the model's state half written. Call {names.reset} first.",
        _weights_file(metadata.weights, weights)
        if metadata.weights and weights is not None
        else None,
    )
