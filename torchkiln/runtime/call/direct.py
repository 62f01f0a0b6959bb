"""The fast path of a call on the CPU, with all that its shapes decide worked out beforehand."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from iree._runtime.libs import _runtime as rt

from torchkiln.common.dtypes import BY_NAME, I32
from torchkiln.common.shapes import shapes_of
from torchkiln.common.signature import Signature
from torchkiln.runtime.call.arguments import raise_if_failed
from torchkiln.runtime.engine import Session
from torchkiln.runtime.memory.buffers import aligned_zeros, with_own_memory

MOST_COPIED = 16 << 10  # Bytes. Copying so few costs less than handing their memory over.


class _Arguments(NamedTuple):
    arrays: list[np.ndarray]
    views: rt.VmVariantList
    keep: list[Any]  # The views are valid while this lives.


class DirectCall:
    """A call on arrays of the right dtypes, of an entry point that changes nothing and needs no
    allocator.
    """

    def __init__(
        self,
        signature: Signature,
        session: Session,
        memory: Sequence[np.ndarray],
        shapes: Sequence[tuple[int, ...]],
        symbols: dict[str, int],
    ) -> None:
        self.symbols, self._signature, self._session = symbols, signature, session
        self._memory, self._process = list(memory), os.getpid()
        self._inputs = [(x, BY_NAME[spec.dtype].numpy) for x, spec in zip(shapes, signature.inputs)]
        self._copies_inputs = sum(_bytes(*x) for x in self._inputs) <= MOST_COPIED
        dtypes = (BY_NAME[spec.dtype].numpy for spec in signature.outputs)
        self._outputs = list(zip(shapes_of(signature.outputs, symbols), dtypes))
        self._copies_outputs = sum(_bytes(*x) for x in self._outputs) <= MOST_COPIED
        # Each concurrent caller takes one.
        self._idle: list[_Arguments] = []

    @property
    def has_empty_result(self) -> bool:
        return any(0 in shape for shape, _ in self._outputs)

    def _arguments(self, arrays: Sequence[np.ndarray]) -> _Arguments:
        arguments, keep = rt.VmVariantList(len(arrays)), list[Any]()
        for array in arrays:
            arguments.push_ref(self._session.device.upload(array, keep))
        return _Arguments([x for x in keep if type(x) is np.ndarray], arguments, keep)

    def takes(self, values: Sequence[Any]) -> bool:
        """Returns whether they are like the arrays that it was made for, in the same process."""
        for value, (shape, dtype) in zip(values, self._inputs):
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                return False
        return len(values) == len(self._inputs) and os.getpid() == self._process

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._copies_inputs:
            try:
                held = self._idle.pop()
            except IndexError:
                held = self._arguments([aligned_zeros(*x) for x in self._inputs])
            for own, array in zip(held.arrays, arrays):
                own[...] = array
        else:
            held = self._arguments(arrays)
        views, _ = self._session.call(self._signature.name, held.views)
        results = [mapped(views, i, *output) for i, output in enumerate(self._outputs)]
        if self._copies_outputs:
            results = [result.copy() for result in results]
        else:
            results = with_own_memory(results, [*held.arrays, *self._memory])
        if self._copies_inputs:
            self._idle.append(held)
        if self._signature.checks:
            raise_if_failed(self._signature, mapped(views, len(results), [], I32.numpy))
        return results


def _bytes(shape: Sequence[int], dtype: np.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def mapped(views: rt.VmVariantList, position: int, shape: list[int], dtype: np.dtype) -> np.ndarray:
    return views.get_as_object(position, rt.HalBufferView).map().asarray(shape, dtype)
