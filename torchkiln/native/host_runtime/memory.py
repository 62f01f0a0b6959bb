"""A handle's memory: blocks that are kept from call to call.

A block is busy until a collection finds no live address in it. The host program knows at each
allocation which of its buffers are still live, so nothing counts references.
"""

from __future__ import annotations

from dataclasses import dataclass

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.native.host_runtime.language import size_of, stack_bytes
from torchkiln.native.host_runtime.libc import MADV_HUGEPAGE, calloc, free, madvise, posix_memalign

OUT_OF_MEMORY = "there is not enough memory for this call. Use smaller inputs."
_HUGE_PAGE = 2 << 20
_MOST_BYTES = 1 << 56


@dataclass
class Block:
    next: Block | None
    data: int
    capacity: int
    size_class: int  # Of the latest request that it served.
    latest_call: int
    is_busy: bool
    holds: int  # While there are any, no collection frees it.


@dataclass
class Pool:
    first: Block | None
    call: int  # Counts the calls.


def aligned(size: int) -> int:
    """Allocates from the C library. Returns null if it cannot."""
    place: list[int] = stack_bytes(8)
    if posix_memalign(place, _HUGE_PAGE if size >= _HUGE_PAGE else CACHE_LINE, size):
        return 0
    if size >= _HUGE_PAGE:
        madvise(place[0], size & -_HUGE_PAGE, MADV_HUGEPAGE)
    return place[0]


def _size_class(size: int) -> int:
    """Rounds up by at most a quarter, and always by something, so a block holds its own end."""
    step = CACHE_LINE
    while step * 8 <= size:
        step *= 2
    return (size + step) & -step


def _idle_block(pool: Pool, size_class: int) -> Block | None:
    """Finds a block of this class, or else the best fit among those that this call has not used.

    So a call leaves every class with as many blocks as it needed, and its repeat finds them.
    """
    block = pool.first
    best: Block | None = None
    while block:
        if not block.is_busy and block.size_class == size_class:
            return block
        is_spare = not block.is_busy and block.latest_call != pool.call
        if is_spare and (not best or _fits_better(block.capacity, best.capacity, size_class)):
            best = block
        block = block.next
    return best


def _fits_better(capacity: int, other: int, size: int) -> bool:
    return capacity > other if other < size else capacity >= size and capacity < other


def allocate(pool: Pool, size: int) -> int:
    """Returns null if there is not enough memory."""
    if size < 0 or size > _MOST_BYTES:
        return 0
    size = _size_class(size)
    block = _idle_block(pool, size)
    if not block:
        block = calloc(1, size_of(Block))
        if not block:
            return 0
        block.next = pool.first
        pool.first = block
    if block.capacity < size:
        free(block.data)
        block.data = aligned(size)
        block.capacity = size if block.data else 0
    block.size_class = size if block.data else 0
    block.latest_call = pool.call
    block.is_busy = block.data != 0
    return block.data


def block_at(pool: Pool, address: int) -> Block | None:
    block = pool.first
    while block and not _contains(block, address):
        block = block.next
    return block


def _contains(block: Block, address: int) -> bool:
    return address >= block.data and address < block.data + block.capacity


def hold(pool: Pool, address: int, change: int) -> None:
    """Changes the holds on the block at an address, if there is one."""
    block = block_at(pool, address)
    if block:
        block.holds += change


def collect(pool: Pool, live: list[int] | None, count: int) -> None:
    """Makes every block idle that has no hold, and contains none of the live addresses."""
    block = pool.first
    while block:
        is_live = block.holds > 0
        for i in range(count):
            is_live = is_live or (live is not None and _contains(block, live[i]))
        block.is_busy = is_live
        block = block.next


def move_held(pool: Pool, other: Pool | None) -> None:
    """Empties a pool. Blocks with holds go to the other, if any, and the rest are freed."""
    while block := pool.first:
        pool.first = block.next
        if other and block.holds:
            block.next = other.first
            other.first = block
        else:
            free(block.data)
            free(block)
