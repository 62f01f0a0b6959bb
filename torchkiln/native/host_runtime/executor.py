"""Running kernels on the calling thread and on workers.

Threads claim workgroups from one counter, and the caller claims too. So a worker that is asleep or
has no core delays nothing, unless it stops in the middle of a workgroup.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from torchkiln.common.cpus import CACHE_LINE, MOST_SCRATCH
from torchkiln.native.host_runtime import libc
from torchkiln.native.host_runtime import x86_64 as machine
from torchkiln.native.host_runtime.cpu import flush_subnormals
from torchkiln.native.host_runtime.language import (
    I32,
    Atomic,
    Inline,
    address_of,
    assembly,
    call_address,
    fetch_add,
    size_of,
    stack_bytes,
    word,
)
from torchkiln.native.host_runtime.memory import aligned

MOST_THREADS = 64
MOST_QUEUED = 16
_CLAIMS_PER_THREAD = 32
_SPINS_PER_YIELD = 64
_SPIN_NANOSECONDS = 300_000  # Then an idle worker sleeps.
# Workers leave signals to the application, except SIGILL, SIGBUS, SIGFPE and SIGSEGV.
_BLOCKED_SIGNALS = ~sum(1 << number - 1 for number in (4, 7, 8, 11))
_Padding = Annotated[list[int], Inline(CACHE_LINE // 8)]


@dataclass
class Dispatch:
    """IREE's `iree_hal_executable_dispatch_state_v0_t`, and then two fields of ours."""

    workgroup_size_x: I32
    workgroup_size_y: I32
    workgroup_size_z: I32
    count_x: I32
    count_y: I32
    count_z: I32
    constants: int
    bindings: list[int]
    binding_lengths: int
    kernel: Any
    end: int  # The number of workgroups in the queue up to here.


@dataclass
class Workgroup:
    """IREE's `iree_hal_executable_workgroup_state_v0_t`."""

    x: I32
    y: I32
    z: I32
    processor: I32
    scratch: int
    scratch_bytes: int


@dataclass
class Worker:
    executor: Executor
    thread: int
    scratch: int


@dataclass
class Executor:
    queue: Annotated[list[Dispatch], Inline(MOST_QUEUED)]
    environment: Annotated[list[int], Inline(16)]  # IREE's. Kernels take it, and read none of it.
    queued: int
    workgroups: int
    claims: int
    threads: int
    process: int
    has_failed: Atomic
    workers: Annotated[list[Worker], Inline(MOST_THREADS)]  # The first stands for the caller.
    _a: _Padding
    unclaimed: Atomic
    _b: _Padding
    finished: Atomic
    _c: _Padding
    sleepers: Atomic
    wakeups: Atomic
    is_stopping: Atomic


def enqueue(
    executor: Executor, kernel: Any, bindings: list[int], constants: int, x: int, y: int, z: int
) -> None:
    """Adds a dispatch that may run at the same time as those in the queue."""
    if x > 0 and y > 0 and z > 0:
        executor.workgroups += x * y * z
        dispatch = executor.queue[executor.queued]
        executor.queued += 1
        dispatch.workgroup_size_x = dispatch.workgroup_size_y = dispatch.workgroup_size_z = 1
        dispatch.count_x = x
        dispatch.count_y = y
        dispatch.count_z = z
        dispatch.constants = constants
        dispatch.bindings = bindings
        dispatch.kernel = kernel
        dispatch.end = executor.workgroups


def run_queue(executor: Executor) -> None:
    """Runs the queue's dispatches, and returns when all are done."""
    caller = executor.workers[0]
    if executor.threads == 1 or executor.workgroups <= 1:
        _run_workgroups(caller, 0, executor.workgroups)
    else:
        executor.claims = min(executor.workgroups, executor.threads * _CLAIMS_PER_THREAD)
        executor.finished = 0
        executor.unclaimed = executor.claims
        if executor.sleepers:
            _wake(executor, executor.claims - 1)
        _claim_all(caller)
        spins = 0
        while executor.finished != executor.claims:
            spins = _spin(spins)
    executor.queued = executor.workgroups = 0


def _run_workgroups(worker: Worker, first: int, end: int) -> None:
    executor = worker.executor
    workgroup: Workgroup = stack_bytes(size_of(Workgroup))
    workgroup.processor = 0
    workgroup.scratch = worker.scratch
    workgroup.scratch_bytes = MOST_SCRATCH
    position = start = 0
    for number in range(first, end):
        while number >= executor.queue[position].end:
            start = executor.queue[position].end
            position += 1
        dispatch = executor.queue[position]
        rows = (number - start) // dispatch.count_x
        workgroup.x = (number - start) % dispatch.count_x
        workgroup.y = rows % dispatch.count_y
        workgroup.z = rows // dispatch.count_y
        if call_address(dispatch.kernel, executor.environment, dispatch, workgroup) & 0xFFFFFFFF:
            executor.has_failed = True


def _claim_all(worker: Worker) -> None:
    """The queue cannot change between a claim and its end, so only then may a worker read it."""
    executor = worker.executor
    while executor.unclaimed > 0 and (left := fetch_add(executor.unclaimed, -1)) > 0:
        claim = executor.claims - left
        first = claim * executor.workgroups // executor.claims
        _run_workgroups(worker, first, (claim + 1) * executor.workgroups // executor.claims)
        fetch_add(executor.finished, 1)


def _spin(spins: int) -> int:
    """Waits a moment. It yields now and then, in case the thread that it waits for has no core."""
    if spins < _SPINS_PER_YIELD:
        assembly(machine.PAUSE, "")
        return spins + 1
    libc.sched_yield()
    return 0


def _nanoseconds() -> int:
    time: list[int] = stack_bytes(16)
    libc.clock_gettime(libc.CLOCK_MONOTONIC, time)
    return time[0] * 1_000_000_000 + time[1]


def _wake(executor: Executor, count: int) -> None:
    fetch_add(executor.wakeups, 1)
    libc.syscall(machine.SYS_FUTEX, address_of(executor.wakeups), libc.FUTEX_WAKE_PRIVATE, count)


def _sleep(executor: Executor) -> None:
    wakeups = executor.wakeups
    fetch_add(executor.sleepers, 1)
    if executor.unclaimed <= 0 and not executor.is_stopping:
        place = address_of(executor.wakeups)
        libc.syscall(machine.SYS_FUTEX, place, libc.FUTEX_WAIT_PRIVATE, wakeups, None)
    fetch_add(executor.sleepers, -1)


def _serve(worker: Worker) -> None:
    executor = worker.executor
    flush_subnormals()
    while not executor.is_stopping:
        _claim_all(worker)
        end = _nanoseconds() + _SPIN_NANOSECONDS
        spins = 1
        while executor.unclaimed <= 0 and (spins or _nanoseconds() < end):
            spins = _spin(spins)
        if not spins:
            _sleep(executor)


def new_executor(threads: int) -> Executor | None:
    """Returns null if there is not enough memory. It makes do with the threads that start."""
    executor: Executor = word(aligned(size_of(Executor)))
    if not executor:
        return None
    libc.memset(executor, 0, size_of(Executor))
    executor.process = libc.getpid()
    blocked: list[int] = stack_bytes(libc.SET_BYTES)
    before = stack_bytes(libc.SET_BYTES)
    libc.memset(blocked, 0, libc.SET_BYTES)
    blocked[0] = _BLOCKED_SIGNALS
    libc.pthread_sigmask(libc.SIG_SETMASK, blocked, before)
    while executor.threads < min(threads, MOST_THREADS) and _add_worker(executor):
        executor.threads += 1
    libc.pthread_sigmask(libc.SIG_SETMASK, before, None)
    if not executor.threads:
        libc.free(executor)
        return None
    return executor


def _add_worker(executor: Executor) -> bool:
    worker = executor.workers[executor.threads]
    worker.executor = executor
    worker.scratch = aligned(MOST_SCRATCH)
    if worker.scratch and not (
        executor.threads and libc.pthread_create(address_of(worker.thread), None, _serve, worker)
    ):
        return True
    libc.free(worker.scratch)
    return False


def free_executor(executor: Executor) -> None:
    executor.is_stopping = True
    _wake(executor, MOST_THREADS)
    for i in range(executor.threads):
        if i and executor.process == libc.getpid():  # A forked child has none of the threads.
            libc.pthread_join(executor.workers[i].thread, None)
        libc.free(executor.workers[i].scratch)
    libc.free(executor)
