"""Calling an entry point: checking its inputs, and seeing to its state and its outputs."""

from typing import Any

from torchkiln.native.host_runtime.handles import NO_HANDLE, Handle, Tensor, run
from torchkiln.native.host_runtime.language import Error, call_address, size_of, stack_bytes
from torchkiln.native.host_runtime.libc import memmove
from torchkiln.native.host_runtime.memory import OUT_OF_MEMORY, allocate, block_at, collect, hold
from torchkiln.native.host_runtime.tables import DYNAMIC, NOWHERE, Entry, Input, Spec, program
from torchkiln.native.host_runtime.weights import shared
from torchkiln.runtime.memory.buffers import INPUT_ALIGNMENT


def _bytes_of(tensor: Tensor, spec: Spec) -> int:
    count = spec.item_bytes
    for axis in range(spec.rank):
        count *= tensor.shape[axis]
    return count


def _check(tensor: Tensor, wanted: Input) -> Error:
    """The host program itself checks the dynamic sizes."""
    if tensor.dtype != wanted.spec.dtype:
        return wanted.wrong_dtype
    if tensor.rank != wanted.spec.rank:
        return wanted.wrong_shape
    is_empty = False
    for axis in range(tensor.rank):
        size = wanted.spec.shape[axis]
        if tensor.shape[axis] < 0 or (size != DYNAMIC and tensor.shape[axis] != size):
            return wanted.wrong_shape
        is_empty = is_empty or tensor.shape[axis] == 0
    return None if tensor.data or is_empty else wanted.no_data


def _check_apart(inputs: list[Tensor], entry: Entry, changed: int) -> Error:
    start = inputs[changed].data
    end = start + _bytes_of(inputs[changed], entry.inputs[changed].spec)
    for i in range(entry.input_count):
        other_end = inputs[i].data + _bytes_of(inputs[i], entry.inputs[i].spec)
        if i != changed and max(start, inputs[i].data) < min(end, other_end):
            return entry.inputs[changed].shares_memory
    return None


def _move_to_own_block(handle: Handle, tensor: Tensor, spec: Spec) -> Error:
    size = _bytes_of(tensor, spec)
    copy = allocate(handle.pool[0], size)
    if not copy:
        return OUT_OF_MEMORY
    if size:
        memmove(copy, tensor.data, size)
    tensor.data = copy
    return None


def _hold_arguments(handle: Handle, count: int, change: int) -> None:
    for i in range(count):
        hold(handle.pool[0], handle.arguments[i].data, change)


def _align_inputs(handle: Handle, entry: Entry) -> Error:
    """Copies the inputs that kernels cannot read in place, once their sizes prove valid."""
    error: Error = None
    are_checked = False
    for i in range(entry.input_count):
        tensor = handle.arguments[i]
        if not error and (tensor.data % INPUT_ALIGNMENT or not tensor.data):
            if not are_checked:
                handle.only_checks = are_checked = True
                error = run(handle, shared.level.functions[entry.number])
                handle.only_checks = False
            error = error or _move_to_own_block(handle, tensor, entry.inputs[i].spec)
    return error


def _invoke(handle: Handle, entry: Entry) -> Error:
    """Leaves each result in a block of this call, or else over the state that it replaces."""
    _hold_arguments(handle, entry.input_count, 1)
    error = run(handle, shared.level.functions[entry.number])
    for i in range(0 if error else entry.result_count):
        result = handle.results[i]
        wanted = entry.results[i]
        result.dtype = wanted.spec.dtype
        result.rank = wanted.spec.rank
        is_state = wanted.replaces >= entry.input_count
        if not (is_state and result.data == handle.arguments[wanted.replaces].data):
            block = block_at(handle.pool[0], result.data)
            if not block or block.holds:
                error = error or _move_to_own_block(handle, result, wanted.spec)
    _hold_arguments(handle, entry.input_count, -1)
    return error


def _begin(handle: Handle, inputs: list[Tensor], count: int) -> None:
    """Takes back the latest outputs, but for those that are inputs now."""
    if count:
        memmove(handle.arguments, inputs, count * size_of(Tensor))
    for i in range(count):
        handle.callers_data[i] = handle.arguments[i].data
    handle.pool[0].call += 1
    handle.has_run_kernels = False
    collect(handle.pool[0], handle.callers_data, count)


def _add_state(handle: Handle, entry: Entry) -> None:
    for i in range(entry.state_count):
        tensor = handle.arguments[entry.input_count + i]
        spec = program.state[entry.state[i]].spec
        tensor.data = handle.state[entry.state[i]]
        for axis in range(spec.rank):
            tensor.shape[axis] = spec.shape[axis]


def _failed_check(handle: Handle, entry: Entry) -> Error:
    if entry.status == NOWHERE:
        return None
    status: list[int] = stack_bytes(8)
    status[0] = 0
    memmove(status, handle.results[entry.status].data, 4)
    return None if status[0] >> 31 else entry.checks[status[0]]


def _write_back(handle: Handle, entry: Entry) -> None:
    for i in range(entry.output_count, entry.result_count):
        position = entry.results[i].replaces
        if position != NOWHERE:
            is_input = position < entry.input_count
            target = handle.callers_data[position] if is_input else handle.arguments[position].data
            size = _bytes_of(handle.results[i], entry.results[i].spec)
            if size and target != handle.results[i].data:
                memmove(target, handle.results[i].data, size)


def _check_inputs(inputs: list[Tensor], entry: Entry) -> Error:
    for i in range(entry.input_count):
        if error := _check(inputs[i], entry.inputs[i]):
            return error
    for i in range(entry.input_count):
        if entry.inputs[i].shares_memory and (error := _check_apart(inputs, entry, i)):
            return error
    return None


def call(handle: Handle, inputs: list[Tensor], outputs: list[Tensor], number: int) -> Error:
    """What each entry point's function in the header does."""
    entry = program.entries[number]
    if not handle:
        return NO_HANDLE
    if entry.input_count and not inputs:
        return "the inputs are a null pointer."
    if entry.output_count and not outputs:
        return "the outputs are a null pointer."
    if handle.is_spoiled and entry.state_count:
        return program.spoiled
    if error := _check_inputs(inputs, entry):
        return error
    _begin(handle, inputs, entry.input_count)
    _add_state(handle, entry)
    # An input may be an earlier output, which the host program must not collect.
    for i in range(entry.input_count):
        hold(handle.pool[0], handle.callers_data[i], 1)
    error = _align_inputs(handle, entry) or _invoke(handle, entry) or _failed_check(handle, entry)
    for i in range(entry.input_count):
        hold(handle.pool[0], handle.callers_data[i], -1)
    if error:
        handle.is_spoiled = handle.is_spoiled or (entry.overwrites_state and handle.has_run_kernels)
        return error
    _write_back(handle, entry)
    if entry.output_count:
        memmove(outputs, handle.results, entry.output_count * size_of(Tensor))
    return None


def lend(handle: Handle, arguments: list[Tensor], results: list[Tensor], number: int) -> Error:
    """Calls for Python, which has checked and aligned the arguments, and passes the state too.

    It gives every result of the function. Each lasts until it is given back.
    """
    entry = program.entries[number]
    _begin(handle, arguments, entry.input_count + entry.state_count)
    if error := _invoke(handle, entry):
        return error
    for i in range(entry.result_count):
        hold(handle.pool[0], handle.results[i].data, 1)
    memmove(results, handle.results, entry.result_count * size_of(Tensor))
    return None


def give_back(handle: Handle, address: int) -> None:
    hold(handle.pool[0], address, -1)


def set_poll(handle: Handle, function: Any) -> None:
    handle.poll = function


# The host program calls these.


def may_run_kernels(handle: Handle) -> bool:
    handle.has_run_kernels = not handle.only_checks
    return handle.has_run_kernels


def is_interrupted(handle: Handle) -> bool:
    return bool(handle.poll and call_address(handle.poll) & 0xFFFFFFFF)


def weights_file() -> int:
    return shared.weights
