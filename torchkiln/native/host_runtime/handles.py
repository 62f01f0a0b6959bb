"""Opening, resetting and closing a handle."""

from dataclasses import dataclass
from typing import Annotated, Any

from torchkiln.native.host_runtime import cpu, libc
from torchkiln.native.host_runtime.executor import Executor, free_executor, new_executor
from torchkiln.native.host_runtime.language import (
    I32,
    Error,
    Inline,
    call_address,
    size_of,
    word,
)
from torchkiln.native.host_runtime.memory import Pool, aligned, move_held
from torchkiln.native.host_runtime.tables import NOWHERE, program
from torchkiln.native.host_runtime.weights import NO_MEMORY_TO_OPEN, read_weights, shared
from torchkiln.runtime.native.abi import MOST_RANK

NO_HANDLE = "the model is a null pointer. Pass the handle that the open function gave."


@dataclass
class Tensor:
    """The header's `kiln_tensor`."""

    data: int
    dtype: I32
    rank: I32
    shape: Annotated[list[int], Inline(MOST_RANK)]


@dataclass
class Handle:
    executor: Executor
    pool: Annotated[list[Pool], Inline(1)]
    arguments: list[Tensor]
    results: list[Tensor]
    callers_data: list[int]  # Where each input was, before any copy.
    state: list[int]
    is_spoiled: bool  # A failed call has written part of the state.
    only_checks: bool  # A function is to return before its first kernel.
    has_run_kernels: bool  # In this call.
    poll: Any  # Null, or a function that a loop calls in each turn. If it gives 1, the call ends.


def run(handle: Handle, function: Any) -> Error:
    """Runs a function of the host program on the handle's arguments."""
    executor = handle.executor
    mode = cpu.flush_subnormals()
    error = call_address(function, handle, executor, handle.pool, handle.arguments, handle.results)
    cpu.set_float_mode(mode)
    if executor.has_failed:
        executor.has_failed = False
        return error or "a kernel failed. This is a bug in torchkiln."
    return error


def _start(handle: Handle, level: int, weights: int) -> Error:
    level = cpu.best_level() if level == NOWHERE else level
    if level == NOWHERE:
        return program.no_level
    shared.level = program.levels[level]
    shared.weights = weights
    if program.weights and not weights and (error := read_weights(program.weights)):
        return error
    error = run(handle, shared.level.start)
    move_held(handle.pool[0], shared.prepared[0])
    return error


def _allocate(handle: Handle, threads: int) -> bool:
    # More threads than CPUs would only wait for each other.
    threads = min(threads, cpu.allowed_cpus(True)) if threads else cpu.usable_cores()
    handle.executor = word(new_executor(max(threads, 1)))
    handle.arguments = libc.calloc(program.most_tensors + 1, size_of(Tensor))
    handle.results = libc.calloc(program.most_tensors + 1, size_of(Tensor))
    handle.callers_data = libc.calloc(program.most_tensors + 1, 8)
    handle.state = libc.calloc(program.state_count + 1, 8)
    return bool(
        handle.executor
        and handle.arguments
        and handle.results
        and handle.callers_data
        and handle.state
    )


def _allocate_state(handle: Handle) -> bool:
    for i in range(program.state_count):
        handle.state[i] = aligned(program.state[i].bytes + 1)
        if not handle.state[i]:
            return False
    return not reset(handle)


def open_handle(place: list[int], threads: I32) -> Error:
    return open_with(place, threads, NOWHERE, 0, True)


def open_with(place: list[int], threads: int, level: int, weights: int, has_state: bool) -> Error:
    """Python may name the level, supply the weights file's content, and keep the state itself."""
    if not place:
        return "the place for the handle is a null pointer."
    place[0] = 0
    if threads < 0:
        return "the number of threads is negative. Pass 0 for the default."
    handle: Handle = libc.calloc(1, size_of(Handle))
    if not handle:
        return NO_MEMORY_TO_OPEN
    error: Error = None
    if not _allocate(handle, threads) or (has_state and not _allocate_state(handle)):
        error = NO_MEMORY_TO_OPEN
    libc.pthread_mutex_lock(shared.lock)
    if not error and not shared.handles:
        error = _start(handle, level, weights)
    if error and not shared.handles:
        _free_shared()
    shared.handles += not error
    libc.pthread_mutex_unlock(shared.lock)
    if error:
        _free(handle)
    else:
        place[0] = word(handle)
    return error


def reset(handle: Handle) -> Error:
    if not handle:
        return NO_HANDLE
    for i in range(program.state_count):
        tensor = program.state[i]
        if tensor.first_value:
            libc.memmove(handle.state[i], tensor.first_value, tensor.bytes)
        else:
            libc.memset(handle.state[i], 0, tensor.bytes)
    handle.is_spoiled = False
    return None


def close(handle: Handle) -> None:
    if handle:
        _free(handle)
        libc.pthread_mutex_lock(shared.lock)
        shared.handles -= 1
        if not shared.handles:
            _free_shared()
        libc.pthread_mutex_unlock(shared.lock)


def _free_shared() -> None:
    move_held(shared.prepared[0], None)
    libc.free(shared.own_weights)
    shared.own_weights = 0


def _free(handle: Handle) -> None:
    if handle.executor:
        free_executor(handle.executor)
    move_held(handle.pool[0], None)
    for i in range(program.state_count if handle.state else 0):
        libc.free(handle.state[i])
    libc.free(handle.state)
    libc.free(handle.callers_data)
    libc.free(handle.results)
    libc.free(handle.arguments)
    libc.free(handle)
