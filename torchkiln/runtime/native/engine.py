"""Running a module on its library's own runtime, in place of IREE's."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from torchkiln.common.dtypes import BY_NAME
from torchkiln.common.signature import Signature
from torchkiln.runtime.call.direct import DirectCall
from torchkiln.runtime.devices.hal import HostDevice, process_lock
from torchkiln.runtime.engine import Engine, Session, check_host
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.memory.buffers import (
    INPUT_ALIGNMENT,
    address_of,
    aligned_copy,
    aligned_zeros,
)
from torchkiln.runtime.native.abi import DTYPE_CODES, TENSOR
from torchkiln.runtime.native.binding import Handle, Library, Loan, array_at, packed

_DTYPES = {code: BY_NAME[name] for name, code in DTYPE_CODES.items()}


class _View(NamedTuple):
    array: np.ndarray
    tensor: bytes = b""  # Only an argument has it.


class _LibraryDevice(HostDevice):
    def __init__(self) -> None:
        self.uri = "library"

    def upload(self, array: np.ndarray, keep: list[object]) -> Any:
        if not array.flags.c_contiguous or address_of(array) % INPUT_ALIGNMENT:
            array = aligned_copy(array)
        keep.append(array)
        return _View(array, packed(array))

    def download(self, view: Any, dtype: np.dtype) -> np.ndarray:
        return view.array


class LibrarySession(Session):
    """Each concurrent call has a handle of its own, and so its own threads."""

    def __init__(self, engine: "LibraryEngine", library: Library) -> None:
        self.device, self.library = _LibraryDevice(), library
        self._opening = (engine.thread_count, engine.level.number, engine.weights)
        self._signatures, self._mapped = engine.archive.metadata.entry_points, engine.mapped
        self.numbers = {x.name: ctypes.c_int64(i) for i, x in enumerate(self._signatures)}
        self.handles: list[Handle] = []  # The idle ones.
        self._lend = library.for_python("lend")

    def take_handle(self) -> Handle:
        try:
            return self.handles.pop()
        except IndexError:
            with process_lock():
                return Handle(self.library, *self._opening)

    def invoke(self, name: str, arguments: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        signature, handle = self._signatures[self.numbers[name].value], self.take_handle()
        changed = signature.changed_inputs + signature.changed_state
        count = len(signature.outputs) + len(changed) + bool(signature.checks)
        results = ctypes.create_string_buffer(count * TENSOR.size)
        try:
            handle.take_back()
            self._check_weights()
            tensors = b"".join([x.tensor for x in arguments])
            handle.check(self._lend(handle.pointer, tensors, results, self.numbers[name]))
            # A result that is an argument is state that was overwritten.
            by_address = {x.tensor[:8]: x for x in arguments[len(signature.inputs) :]}
            raw = results.raw
            found = (raw[i : i + TENSOR.size] for i in range(0, len(raw), TENSOR.size))
            views = [by_address.get(x[:8]) or _lent(handle, x) for x in found]
            self._check_weights()
        finally:
            self.handles.append(handle)
        return views, ()

    def _check_weights(self) -> None:
        if self._mapped is not None:
            self._mapped.check_unchanged()

    def __del__(self, *_: Any) -> None:
        """Its handles close by themselves."""


def _lent(handle: Handle, tensor: bytes) -> _View:
    address, code, rank, *shape = TENSOR.unpack(tensor)
    return _View(array_at(address, shape[:rank], _DTYPES[code].numpy, Loan(handle, address)))


class _Buffers(NamedTuple):
    arrays: list[np.ndarray]
    inputs: bytes
    outputs: ctypes.Array[ctypes.c_char]
    views: dict[bytes, list[np.ndarray]]  # Of the outputs, by what the call wrote there.


class SmallCall(DirectCall):
    """A call through the header's own function, whose inputs and outputs are copied."""

    def __init__(
        self,
        signature: Signature,
        session: LibrarySession,
        shapes: Sequence[tuple[int, ...]],
        symbols: dict[str, int],
    ) -> None:
        super().__init__(signature, session, [], shapes, symbols)
        library, self._own_session = session.library, session
        symbol = library.names.entries[session.numbers[signature.name].value]
        self._function, self._spare = library.function(symbol), list[_Buffers]()

    @property
    def is_small(self) -> bool:
        return self._copies_inputs and self._copies_outputs

    def _new_buffers(self) -> _Buffers:
        arrays = [aligned_zeros(*x) for x in self._inputs]
        outputs = ctypes.create_string_buffer(len(self._outputs) * TENSOR.size)
        return _Buffers(arrays, b"".join(map(packed, arrays)), outputs, {})

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            own, inputs, outputs, views = buffers = self._spare.pop()
        except IndexError:
            own, inputs, outputs, views = buffers = self._new_buffers()
        for target, array in zip(own, arrays):
            target[...] = array
        handle = self._own_session.take_handle()
        try:
            if error := self._function(handle.pointer, inputs, outputs):
                handle.check(error)
            if (found := views.get(written := outputs.raw)) is None:
                views.clear()
                places = zip(TENSOR.iter_unpack(written), self._outputs)
                found = views[written] = [array_at(x[0], *output, None) for x, output in places]
            return [view.copy() for view in found]
        finally:
            self._own_session.handles.append(handle)
            self._spare.append(buffers)


class LibraryEngine(Engine):
    _library: Library | None = None

    def _own_parameters(self) -> None:
        return None

    @property
    def library(self) -> Library:
        with process_lock():
            if self._library is None:
                check_host(self.archive, "the library")
                self._library, self.memory = Library(self.archive), []
            return self._library

    def session(self, threads: int = 1, is_large: bool = False) -> LibrarySession:
        """Its workers cost a small call nothing, and its memory suits any size. So one serves."""
        if (key := (os.getpid(), 0, False)) not in self._sessions:
            self._sessions.setdefault(key, LibrarySession(self, self.library))
        return cast(LibrarySession, self._sessions[key])


def engine_for(
    archive: Archive,
    weights: np.ndarray | None,
    threads: int | None = None,
    device: str | None = None,
) -> Engine:
    return (LibraryEngine if archive.metadata.library else Engine)(
        archive, weights, threads, device
    )
