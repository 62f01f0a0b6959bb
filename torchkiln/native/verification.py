"""Verifying a library: through its header's functions, it must give its module's very bits."""

import ctypes
from collections.abc import Iterator, Sequence

import numpy as np

from torchkiln.common.dtypes import BY_NAME
from torchkiln.common.errors import KilnError, MismatchError, UnavailableError
from torchkiln.common.signature import Signature
from torchkiln.runtime.benchmark import example_inputs
from torchkiln.runtime.engine import Engine, check_host
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.format.levels import LevelCode, best_level, levels_of
from torchkiln.runtime.memory.buffers import aligned_copy
from torchkiln.runtime.module import Module, entry_of
from torchkiln.runtime.native.abi import TENSOR
from torchkiln.runtime.native.binding import Handle, Library, array_at, packed

_Call = tuple[str, list[np.ndarray]]
_STATEFUL_CALLS = 2


def verify_library(engine: Engine, library: Archive) -> None:
    """Raises on a difference. A level that cannot run here is marked as unverified."""
    for level, own in zip(levels_of(engine.archive), levels_of(library)):
        if own.description.verification.get("status") != "verified":
            continue
        try:
            check_host(library, "the library")
            if not level.runs_here:
                raise UnavailableError(f"this machine cannot run {level.hardware['cpu']}.")
            _compare(engine, level, library)
        except UnavailableError as error:
            own.description.verification = {"status": "unverified", "reason": str(error)}


def _calls(engine: Engine) -> Iterator[_Call]:
    """Yields the calls that verified the module, its samples, or else made-up ones."""
    archive = engine.archive
    for signature in archive.metadata.entry_points:
        known = [call for call in engine.verified_calls if call[0] == signature.name]
        samples = (x for x in archive.metadata.samples if x.entry_point == signature.name)
        known += [(signature.name, list(map(archive.fetch, x.inputs))) for x in samples]
        yield from known or [(signature.name, example_inputs(Module(engine), signature.name))]


def _compare(engine: Engine, level: LevelCode, library: Archive) -> None:
    module = Module(Engine(engine.archive, engine.weights, engine.threads, level=level))
    named = None if level.number == best_level(library).number else level.number
    loaded = Library(library)
    handle = Handle(loaded, engine.thread_count, named, engine.weights, has_state=True)
    symbols = {x.name: y for x, y in zip(library.metadata.entry_points, loaded.names.entries)}
    for name, inputs in _calls(engine):
        entry = entry_of(module, name)
        module.reset()
        loaded.function(loaded.names.reset)(handle.pointer)
        for _ in range(_STATEFUL_CALLS if entry.signature.changed_state else 1):
            try:
                expected = entry.run(inputs)[0]
            except KilnError:
                expected = None
            if _bits(_call(handle, symbols[name], entry.signature, inputs)) != _bits(expected):
                shapes = ", ".join("x".join(map(str, x.shape)) or "scalar" for x in inputs)
                raise MismatchError(
                    f"the library's {name} differs from the .vmfb's, for inputs {shapes}. This is "
                    "a bug in torchkiln. Save the module as a .vmfb."
                )


def _call(
    handle: Handle, symbol: str, signature: Signature, inputs: Sequence[np.ndarray]
) -> list[np.ndarray] | None:
    """Returns the outputs and the changed inputs, or None after an error."""
    copies = [aligned_copy(x) for x in inputs]
    outputs = ctypes.create_string_buffer(len(signature.outputs) * TENSOR.size)
    error = handle.library.function(symbol)(handle.pointer, b"".join(map(packed, copies)), outputs)
    handle.check(None)
    if error:
        return None
    found = zip(TENSOR.iter_unpack(outputs.raw), signature.outputs)
    arrays = [array_at(x[0], x[3:][: x[2]], BY_NAME[y.dtype].numpy, handle) for x, y in found]
    return arrays + [copies[i] for i in signature.changed_inputs]


def _bits(results: list[np.ndarray] | None) -> object:
    return None if results is None else [(x.shape, x.tobytes()) for x in results]
