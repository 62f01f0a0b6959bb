"""Spreading workgroups evenly over IREE's CPU workers.

Given eight or more workgroups for each worker, a worker claims eight at a time. So two workers
split 24 of them 16 to 8. Leaving the end of each claim empty gives it any smaller size.
"""

CLAIM = 8
_WORKER_WEIGHTS = {2: 4, 4: 2, 8: 1}  # The thread count is not known until run time.


def _longest_share(count: int, filled: int, workers: int) -> int:
    claims, rest = divmod(count, filled)
    if claims < workers and not (rest and claims + 1 == workers and filled < CLAIM):
        return -(-count // workers)  # They are claimed one by one.
    return -(-claims // workers) * filled + (0 if claims % workers else rest)


def _cost(count: int, filled: int) -> float:
    """Long claims are better where all else is equal: neighbours share cached data."""
    shares = (
        weight * workers * _longest_share(count, filled, workers)
        for workers, weight in _WORKER_WEIGHTS.items()
    )
    unevenness = sum(shares) / count / sum(_WORKER_WEIGHTS.values())
    return unevenness + 0.15 / filled + 0.04 * (filled < CLAIM)


def filled_per_claim(count: int) -> int:
    if count < 2 * CLAIM:
        return CLAIM
    return min(range(CLAIM, 0, -1), key=lambda filled: _cost(count, filled))


def slowdown(count: int) -> float:
    """The time of `count` equal workgroups, over that of a perfect split."""
    return _cost(count, filled_per_claim(count))
