"""Replaying calls as CUDA graphs, since IREE takes longer to launch a small kernel than it runs.

What a call launches rests on its sizes, on its addresses, and on what the host reads from the
device. So a call that reads nothing can be replayed, for arguments of the same sizes in the same
places, while the pool's buffers that it used are idle.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from iree._runtime.libs import _runtime as rt

from torchkiln.runtime.devices.cuda.device import CudaAllocator, lies_in
from torchkiln.runtime.devices.cuda.graph_capture import Recording, recorded
from torchkiln.runtime.devices.cuda.pool import Kept

Views = Sequence[rt.HalBufferView]
# The results, and the memory that the call was lent.
Outcome = tuple[list[rt.HalBufferView], Sequence[range]]

_MOST_CALLS = 128
_MOST_REPLAYS = 4  # Of one call. They differ in their buffers, as the caller still holds results.
_EAGER_MISSES = 8  # After these, ever fewer calls are recorded.


class _Result(NamedTuple):
    holder: int  # Counting the arguments, and then the loans.
    offset: int
    bytes: int
    shape: list[int]
    element_type: int


class _Replay(NamedTuple):
    recording: Recording
    loans: list[weakref.ref[Kept]]
    addresses: list[range]
    results: list[_Result]


@dataclass
class _Call:
    misses: int = 0
    replays: deque[_Replay] = field(default_factory=lambda: deque(maxlen=_MOST_REPLAYS))

    @property
    def is_worth_recording(self) -> bool:
        return self.misses > 1 and (self.misses <= _EAGER_MISSES or self.misses.bit_count() == 1)


class Replays:
    """The replays of one context, whose kernels and weights they point at."""

    def __init__(self, allocator: CudaAllocator) -> None:
        self._device, self._allocator = allocator.device, allocator
        self._calls: dict[tuple[object, ...], _Call] = {}  # The least recent first.

    def invoke(self, name: str, arguments: Views, through_iree: Callable[[], Outcome]) -> Outcome:
        places = [self._device.addresses(view) for view in arguments]
        key = (
            name,
            self._device.callers_stream,
            *places,
            *(tuple(view.shape) for view in arguments),
        )
        call = self._calls[key] = self._calls.pop(key) if key in self._calls else _Call()
        for replay in call.replays:
            if (loans := self._device.pool.take_again(replay.loans)) is not None:
                self._device.stream.run(replay.recording.commands)
                self._device.replayed_calls += 1
                return self._results(replay, arguments, loans), replay.addresses
        call.misses += 1
        if len(self._calls) > _MOST_CALLS:
            del self._calls[next(iter(self._calls))]
        is_placed = all(len(x) == view.byte_length for x, view in zip(places, arguments))
        interceptor = self._device.interceptor
        if not (interceptor and call.is_worth_recording and is_placed):
            return through_iree()
        allocated, self._allocator.lent = self._device.bytes_allocated, (lent := list[Kept]())
        try:
            with recorded(interceptor) as recording:
                views, addresses = through_iree()
        finally:
            self._allocator.lent = None
        results = [found for x in views if (found := self._locate(x, [*places, *addresses]))]
        # The host reads the device through memory of its own, be it lent or newly allocated.
        reads = self._device.bytes_allocated != allocated or any(x.is_on_host for x in lent)
        if recording.is_whole and not reads and len(results) == len(views):
            loans_used = [weakref.ref(kept) for kept in lent]
            call.replays.appendleft(_Replay(recording, loans_used, list(addresses), results))
        return views, addresses

    def _locate(self, view: rt.HalBufferView, holders: list[range]) -> _Result | None:
        own = self._device.addresses(view)
        for position, holder in reversed([*enumerate(holders)]):
            if lies_in(own, holder):
                offset = own.start - holder.start
                return _Result(position, offset, len(own), view.shape, view.element_type)
        return None

    def _results(
        self, replay: _Replay, arguments: Views, loans: list[rt.HalBuffer]
    ) -> list[rt.HalBufferView]:
        views = []
        for holder, offset, bytes, shape, element_type in replay.results:
            lent = holder - len(arguments)
            buffer = loans[lent] if lent >= 0 else arguments[holder].get_buffer()
            buffer = self._device.part_of(buffer, offset, bytes) if offset else buffer
            views.append(rt.HalBufferView(buffer, shape, element_type))
        return views
