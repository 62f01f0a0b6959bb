"""The buffers that a model changes from call to call."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.common.dtypes import BY_NAME
from torchkiln.common.errors import KilnError
from torchkiln.runtime.devices.hal import Device, HostDevice
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.memory.buffers import aligned_copy


class State:
    def __init__(
        self, archive: Archive, arrays: Sequence[np.ndarray] | None = None, spoiled: bool = False
    ) -> None:
        self._archive, self._locks = archive, {os.getpid(): threading.RLock()}
        self._dtypes = [BY_NAME[stored.dtype] for stored in archive.metadata.state]
        # On the CPU the arrays are the state. A GPU's views hold it once they exist.
        self._arrays = {
            position: aligned_copy(array) for position, array in enumerate(arrays or ())
        }
        self._views: dict[int, Any] = {}
        self._device: Device | None = None
        self._stream: int | None = None  # A caller's, on which calls may still be changing it.
        self._keep: dict[int, list[object]] = {}
        self.spoiled = spoiled
        self.version = 0  # It rises with each change.

    @property
    def lock(self) -> threading.RLock:
        """The state's lock.

        Each process has its own, since a fork can happen while another thread holds it.
        """
        return self._locks.get(os.getpid()) or self._locks.setdefault(
            os.getpid(), threading.RLock()
        )

    def reset(self) -> None:
        self._arrays.clear()
        self._views.clear()
        self.spoiled = False
        self.version += 1

    def array(self, position: int) -> np.ndarray:
        if position not in self._arrays:
            if position in self._views and self._device:
                self._move_to_stream(self._device)
                return self._device.download(self._views[position], self._dtypes[position].numpy)
            self._arrays[position] = self._archive.fetch(self._archive.metadata.state[position])
        return self._arrays[position]

    def _move_to_stream(self, device: Device) -> None:
        if device.callers_stream != self._stream:
            device.wait_for_others()
            for view in self._views.values():
                device.note_foreign_use(view)
            self._stream = device.callers_stream

    def views(self, device: Device, positions: Sequence[int]) -> list[Any]:
        if self.spoiled:
            raise KilnError(
                "a failed or interrupted call left the module's state half written. "
                "Call reset() first."
            )
        if device is not self._device:
            self._views, self._device = {}, device
        self._move_to_stream(device)
        for position in positions:
            if position not in self._views:
                self._views[position] = device.upload(
                    self.array(position), self._keep.setdefault(position, [])
                )
                del self._keep[position][:-2]
                if not isinstance(device, HostDevice):
                    del self._arrays[position]
        return [self._views[position] for position in positions]

    def update(self, position: int, view: Any, in_place: bool) -> bool:
        """Returns whether there was nothing to do."""
        assert self._device
        if not isinstance(self._device, HostDevice):
            # A new value may be the caller's own buffer.
            self._views[position] = (
                view if in_place else self._device.duplicate(view, self._dtypes[position])
            )
            return False
        # Copying keeps the state apart from the call's inputs and outputs, which it may alias.
        new, old = self._device.download(view, self._dtypes[position].numpy), self._arrays[position]
        if in_place and np.may_share_memory(new, old):
            return True
        self._arrays[position] = aligned_copy(new)
        del self._views[position]
        return False

    @property
    def host_arrays(self) -> list[np.ndarray]:
        return list(self._arrays.values())
