"""Calling a module on torch tensors by their addresses, at one set of shapes.

Most inputs of a subgraph are weights, which stay where they are. IREE's view of each input is
therefore kept, and made again only when the input's address changes.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from iree._runtime.libs import _runtime as rt

from torchkiln.common.dtypes import BY_NAME, I32, U8
from torchkiln.common.shapes import shapes_of
from torchkiln.runtime.call.arguments import raise_if_failed, rebuild
from torchkiln.runtime.call.direct import MOST_COPIED, mapped
from torchkiln.runtime.devices.hal import IREE_ERRORS
from torchkiln.runtime.engine import Session, failure
from torchkiln.runtime.memory.buffers import INPUT_ALIGNMENT, address_of, aligned_zeros
from torchkiln.runtime.module import Module, entry_of

AxisOrder = Sequence[int]  # A tensor's axes as they lie in memory, the outermost first.


class _Input(NamedTuple):
    shape: Sequence[int]
    dtype: np.dtype
    bytes: int


class _Output(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    bytes: int
    order: AxisOrder | None  # None if it is contiguous.


class _Views:
    """IREE's views of one caller's inputs. They own none of the memory that they point at."""

    def __init__(self, session: Session, inputs: Sequence[_Input]) -> None:
        self._session, self._inputs = session, inputs
        self._addresses = [-1] * len(inputs)
        self._views: list[Any] = [None] * len(inputs)
        self._keep: list[list[object]] = [[] for _ in inputs]
        self._copies: dict[int, int] = {}  # The address of our own memory, for a copied input.
        self._list = rt.VmVariantList(0)

    def of(self, addresses: list[int]) -> rt.VmVariantList:
        for i, own in self._copies.items():
            ctypes.memmove(own, addresses[i], self._inputs[i].bytes)
            addresses[i] = own
        if addresses != self._addresses:
            # So that an interrupt leaves no view that passes for current.
            known, self._addresses = self._addresses, [-1] * len(addresses)
            self._list = rt.VmVariantList(len(addresses))
            for i, address in enumerate(addresses):
                if address != known[i]:
                    addresses[i] = self._point_at(i, address, has_moved=known[i] >= 0)
                self._list.push_ref(self._views[i])
            self._addresses = addresses
        return self._list

    def _point_at(self, position: int, address: int, *, has_moved: bool) -> int:
        """Makes a new view, and returns the address that it reads."""
        shape, dtype, size = self._inputs[position]
        is_copied = address % INPUT_ALIGNMENT or (has_moved and size <= MOST_COPIED) or not size
        if is_copied or position in self._copies:
            memory = aligned_zeros([size])
            ctypes.memmove(own := address_of(memory), address, size)
        else:
            theirs = memoryview((ctypes.c_char * size).from_address(address))
            memory, own = np.frombuffer(theirs, "u1"), None
        keep: list[object] = []
        self._views[position] = self._session.device.upload(memory.view(dtype).reshape(shape), keep)
        self._keep[position] = keep
        if own is None:
            return address
        self._copies[position] = own
        return own


class TensorCall:
    """A call of a module that has no state, changes no input and has no data-dependent size."""

    def __init__(
        self, module: Module, shapes: tuple[tuple[int, ...], ...], results: Sequence[Any]
    ) -> None:
        """`results` has a dtype and an `AxisOrder` for each tensor that the module returns."""
        self.module, entry = module, entry_of(module, "main")
        self._signature = signature = entry.signature
        self._symbols, self._session = entry.prepare(shapes)
        dtypes = [BY_NAME[spec.dtype].numpy for spec in signature.inputs]
        self._inputs = [_Input(x, t, math.prod(x) * t.itemsize) for x, t in zip(shapes, dtypes)]
        self._outputs = [
            _Output(x, dtype, math.prod(x) * dtype.itemsize, _unless_contiguous(x, order))
            for x, (dtype, order) in zip(shapes_of(signature.outputs, self._symbols), results)
        ]
        self._idle: list[_Views] = []  # Each concurrent caller takes one.

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        held = list(map(torch.Tensor.contiguous, tensors))
        try:
            views = self._idle.pop()
        except IndexError:
            views = _Views(self._session, self._inputs)
        try:
            inputs = views.of(list(map(torch.Tensor.data_ptr, held)))
            outputs, _loans = self._session.call("main", inputs)
        except IREE_ERRORS as error:
            raise failure(error) from None
        if self._signature.checks:
            raise_if_failed(self._signature, mapped(outputs, len(self._outputs), [], I32.numpy))
        results = [_copied(outputs, i, output) for i, output in enumerate(self._outputs)]
        self._idle.append(views)
        return rebuild(self._signature.result, results, self._symbols)


def _unless_contiguous(shape: Sequence[int], order: AxisOrder) -> AxisOrder | None:
    like = torch.empty_permuted(shape, order, device="meta")
    return None if like.stride() == torch.empty(shape, device="meta").stride() else order


def _copied(outputs: rt.VmVariantList, position: int, output: _Output) -> torch.Tensor:
    """Returns a copy, since memory that PyTorch did not allocate cannot be resized."""
    shape, dtype, size, order = output
    if order is None:
        result = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        result = torch.empty_permuted(shape, order, dtype=dtype, device="cpu")
    if not size:
        return result
    source = mapped(outputs, position, [size], U8.numpy)
    if order is not None and not result.is_contiguous():
        return result.copy_(torch.from_numpy(source).view(dtype).view(shape))
    # PyTorch's own copy would wake its threads, which then spin on the cores that ours need.
    ctypes.memmove(result.data_ptr(), ctypes.byref(ctypes.c_char.from_buffer(source.data)), size)
    return result
