"""Calling one entry point."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.common.dtypes import BY_NAME, I32
from torchkiln.common.errors import KilnError
from torchkiln.common.expressions import evaluate, symbols_in
from torchkiln.common.shapes import bind_symbols, shapes_of
from torchkiln.common.signature import ABORTED, Signature, TensorSpec
from torchkiln.common.torch_tensors import is_torch_tensor, to_tensor
from torchkiln.runtime.call import mutation
from torchkiln.runtime.call.arguments import as_array, flatten, raise_if_failed, rebuild
from torchkiln.runtime.call.direct import DirectCall
from torchkiln.runtime.call.state import State
from torchkiln.runtime.call.streams import in_torchs_memory, on_current_stream
from torchkiln.runtime.devices.hal import IREE_ERRORS
from torchkiln.runtime.engine import Engine, Session, failure
from torchkiln.runtime.memory.buffers import with_own_memory
from torchkiln.runtime.memory.caching_allocator import holding_its_loan, keep_in_malloc
from torchkiln.runtime.memory.device_array import DeviceArray, on_device, view_of
from torchkiln.runtime.native.engine import LibraryEngine, SmallCall

_OTHER = np.dtype(object)


class EntryPoint:
    def __init__(self, signature: Signature, engine: Engine, state: State) -> None:
        self.signature, self._engine, self._state = signature, engine, state
        results = [*signature.outputs, *(signature.inputs[i] for i in signature.changed_inputs)]
        self._input_dtypes = [BY_NAME[spec.dtype].numpy for spec in signature.inputs]
        self._results = [(spec, BY_NAME[spec.dtype]) for spec in results]
        self._is_flat = all("tensor" in parameter.tree for parameter in signature.parameters)
        self._plan = functools.lru_cache(maxsize=256)(functools.partial(_plan, signature, engine))
        self._direct = functools.lru_cache(maxsize=256)(
            functools.partial(_direct, signature, engine)
        )
        known = {symbol.name for symbol in signature.symbols}
        self._has_unbacked_sizes = any(symbols_in(str(n)) - known for x in results for n in x.shape)
        is_plain = not (signature.state or signature.changed_inputs or self._has_unbacked_sizes)
        # The arguments of a call that may go directly.
        self._usual = self._input_dtypes if engine.on_cpu and self._is_flat and is_plain else None
        self._latest: DirectCall | None = None
        self._leaves_state_in_place = False  # The code decides that, so one call shows it.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature, direct = self.signature, self._latest
        try:
            if not kwargs and ((direct and direct.takes(args)) or (direct := self._find(args))):
                return rebuild(signature.result, direct.run(args), direct.symbols)
        except IREE_ERRORS as error:
            raise failure(error) from None
        plain = self._is_flat and not kwargs and len(args) == len(signature.inputs)
        values = args if plain else flatten(signature, args, kwargs)
        if signature.changed_inputs:
            mutation.require_own_memory(signature, values)
        tensors = [
            value for value in values if type(value) is not np.ndarray and is_torch_tensor(value)
        ]
        results, symbols = self._run_on_tensors(values, tensors) if tensors else self.run(values)
        outputs: list[Any] = results[: len(signature.outputs)]
        if signature.changed_inputs:
            try:
                mutation.write_back(signature, values, results[len(outputs) :])
            except KilnError:
                self._state.spoiled |= bool(signature.changed_state)
                raise
        if tensors:
            outputs = [to_tensor(output).to(tensors[0].device) for output in outputs]
        return rebuild(signature.result, outputs, symbols)

    def _run_on_tensors(
        self, values: Sequence[Any], tensors: list[Any]
    ) -> tuple[list[Any], dict[str, int]]:
        tensors.sort(key=lambda tensor: not tensor.is_cuda)
        with on_current_stream(self._engine, tensors, values) as is_queued:
            results, symbols = self.run(values)
            return [in_torchs_memory(x, tensors[0]) if is_queued else x for x in results], symbols

    def _find(self, args: tuple[Any, ...]) -> DirectCall | None:
        if [x.dtype if type(x) is np.ndarray else _OTHER for x in args] != self._usual:
            return None
        self._latest = direct = self._direct(os.getpid(), *[x.shape for x in args])
        return direct

    def accepts(self, shapes: tuple[tuple[int, ...], ...]) -> bool:
        try:
            self._plan(shapes)
        except KilnError:
            return False
        return True

    def prepare(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[dict[str, int], Session]:
        """Returns the symbols' values at these shapes, and the session that such a call uses."""
        symbols, threads, is_large = self._plan(shapes)
        return symbols, self._engine.session(threads, is_large)

    def run(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, int]]:
        """Calls with flat inputs.

        Returns the outputs and the changed inputs, and the symbols' values.
        """
        try:
            arrays = [
                value
                if type(value) is np.ndarray and value.dtype is dtype
                else self._converted(value, spec)
                for value, dtype, spec in zip(values, self._input_dtypes, self.signature.inputs)
            ]
            symbols, session = self.prepare(tuple([array.shape for array in arrays]))
            if not self.signature.state:
                return self._empty_results(symbols) or self._invoke(session, arrays, []), symbols
            with self._state.lock:
                return self._invoke(
                    session, arrays, self._state.views(session.device, self.signature.state)
                ), symbols
        except IREE_ERRORS as error:
            raise self._failure(error, values) from None

    def _failure(self, error: Exception, values: Sequence[Any]) -> BaseException:
        empty = [x.name for x, value in zip(self.signature.inputs, values) if 0 in np.shape(value)]
        if self._engine.on_cpu or not empty or ABORTED in str(error):
            return failure(error)
        return KilnError(
            f"input '{empty[0]}' is empty, and a kernel that IREE generated for this GPU cannot "
            "run on an empty tensor. Compile the model again, or skip such calls."
        )

    def _converted(self, value: Any, spec: TensorSpec) -> Any:
        resident = (
            None
            if self._engine.on_cpu
            else on_device(value, self._engine.session().device, BY_NAME[spec.dtype])
        )
        return resident or as_array(value, spec)

    def _empty_results(self, symbols: dict[str, int]) -> list[Any]:
        """Answers a call that has nothing to compute, since a GPU cannot bind an empty buffer."""
        if self._engine.on_cpu or self.signature.checks or self._has_unbacked_sizes:
            return []
        shapes = shapes_of((spec for spec, _ in self._results), symbols)
        is_empty = all(0 in shape for shape in shapes)
        return [
            np.zeros(shape, dtype.numpy)
            for shape, (_, dtype) in zip(shapes, self._results)
            if is_empty
        ]

    def _invoke(self, session: Session, arrays: list[Any], state: list[Any]) -> list[Any]:
        signature, device = self.signature, session.device
        keep: list[Any] = []
        inputs = [view_of(x) if type(x) is DeviceArray else device.upload(x, keep) for x in arrays]
        if signature.overwritten_state:
            self._state.spoiled = True
        views, loans = session.invoke(signature.name, inputs + state)
        if signature.checks:
            raise_if_failed(signature, device.download(views[len(self._results)], I32.numpy))
        results: list[Any]
        if DeviceArray in map(type, arrays):
            fresh = [] if state else list(loans)  # Otherwise a result may also be the new state.
            results = [
                DeviceArray(device, device.detach(view, dtype, fresh), dtype)
                for view, (_, dtype) in zip(views, self._results)
            ]
        else:
            results = [
                device.download(x, dtype.numpy) for x, (_, dtype) in zip(views, self._results)
            ]
        if self._engine.on_cpu:
            others = [x for x in keep if type(x) is np.ndarray] + self._engine.memory
            others += self._state.host_arrays if state else ()
            results = with_own_memory([holding_its_loan(x, loans) for x in results], others)
        if state:
            self._state.spoiled = True  # In case an interrupt comes between two of them.
            self._state.version += 1
            if not self._leaves_state_in_place:
                news = zip(
                    signature.changed_state, views[len(views) - len(signature.changed_state) :]
                )
                stayed = [
                    self._state.update(position, view, position in signature.overwritten_state)
                    for position, view in news
                ]
                self._leaves_state_in_place = all(stayed)
            self._state.spoiled = False
        return results


def _plan(
    signature: Signature, engine: Engine, shapes: tuple[tuple[int, ...], ...]
) -> tuple[dict[str, int], int, bool]:
    symbols = bind_symbols(signature, shapes)
    try:
        work, memory = (
            evaluate(estimate, symbols.__getitem__)
            for estimate in (signature.work, signature.memory)
        )
    except ZeroDivisionError:
        work = memory = 0
    threads = engine.threads_for(work)
    if engine.on_cpu and threads == 1:
        keep_in_malloc(memory)
    return symbols, threads, engine.is_large(memory, threads)


def _direct(
    signature: Signature, engine: Engine, _process: int, *shapes: tuple[int, ...]
) -> DirectCall | None:
    symbols, threads, is_large = _plan(signature, engine, shapes)
    if any(0 in x for x in shapes):
        return None
    if isinstance(engine, LibraryEngine):
        small = SmallCall(signature, engine.session(), shapes, symbols)
        return small if small.is_small and engine.mapped is None else None
    if is_large:
        return None
    call = DirectCall(signature, engine.session(threads), engine.memory, shapes, symbols)
    return None if call.has_empty_result else call
