"""Work partitioning: dividing a kernel's pieces among the workers of the running machine.

Workers claim workgroups in order. In each round there is one for every worker, and together they
take half of what is left. So a worker mostly takes neighbours, which share cached data, and all
finish at about the same time: one that waits for over 10 µs goes to sleep.
"""

from collections.abc import Iterator

from torchkiln.ir.builder import create, parse_type, value_of
from torchkiln.ir.index import (
    Index,
    if_else,
    index_value,
    is_less,
    maximum,
    minimum,
    to_index,
)
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.kernel import Run, workgroup_count, workgroup_number

MOST_ROUNDS = 7  # With eight or more, a worker would claim eight workgroups at a time.
# For each worker. With fewer, groups are broken up, and each part fetches what its group shares.
_LEAST_GROUPS, _LEAST_SMALL_GROUPS = 6, 2
_SMALL_GROUP = 5


def workgroups_for(pieces: Index, group: int, rounds: int) -> Index:
    """Computes the number of workgroups on the host, which asks the device for its number of
    workers.
    """
    device = value_of("hal.devices.get", [index_value(0)], parse_type("!hal.device"))
    types = [parse_type("i1"), parse_type("i64")]
    query = create("hal.device.query", [device], types, category="hal.dispatch", key="concurrency")
    workers, units = maximum(to_index(query.results[1]), 1), pieces
    if group > 1:
        least = _LEAST_SMALL_GROUPS if group <= _SMALL_GROUP else _LEAST_GROUPS
        units = if_else(is_less(pieces // group, workers * least), pieces, pieces // group)
    return minimum(units, workers * rounds)


def own_partition(pieces: Index, group: int, rounds: int) -> Run:
    """Returns this workgroup's first piece and its end.

    It takes whole groups if each workgroup can.
    """
    count = workgroup_count()
    own, workers = workgroup_number(), maximum(count // rounds, 1)
    unit = if_else(is_less(pieces // group, count), 1, group) if group > 1 else 1
    units = pieces // unit

    def start(number: Index) -> Index:
        turn = minimum(number // workers, rounds - 1)
        place = number - turn * workers
        # The last round takes all that is left.
        left = workers * 2 - if_else(is_less(turn, rounds - 1), place, place * 2)
        halving = units - (units * left // (workers * 2) >> turn)
        return if_else(is_less(count, units), halving, number) * unit

    return start(own), start(own + 1)


def groups_in(run: Run, size: Index) -> Iterator[tuple[Index, Run]]:
    """Loops over the groups that a run of pieces touches: each one's number, and its part of it."""
    first, stop = run
    for group in loop(first // size, (stop - 1) // size + 1):
        start = group * size
        part = (0, 1) if size == 1 else (maximum(first - start, 0), minimum(stop - start, size))
        yield group, part


def parts_of(run: Run, most: int) -> Iterator[Run]:
    """Loops over even parts of a run, of at most this many pieces."""
    first, stop = run
    count = (stop - first + (most - 1)) // most
    for part in loop(0, count):
        yield first + (stop - first) * part // count, first + (stop - first) * (part + 1) // count
