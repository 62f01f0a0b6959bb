"""Sharing decoding steps among the replies of one module.

There is no thread of its own. A reader who needs a token runs a step, and takes along the other
replies that fit. Their tokens wait until they are read.
"""

import math
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.runtime.generation.decode_loop import Steps, Token
from torchkiln.runtime.generation.kv_cache import Context, KvCache

_MOST_UNREAD = 32  # Tokens of a reply that was taken along.


class Job:
    """The work on one reply."""

    def __init__(self, steps: Steps, width: int) -> None:
        """`width` is the most texts that it needs in one step."""
        self.width, self._steps = width, steps
        self.tokens: list[Token] = []
        self.read = 0  # How many of them its reader has had.
        self.most_unread: float = 0
        self.waiting_readers = 0
        self.wanted: Sequence[Context] = ()
        self.finish_reason: str | None = None
        self.failure: KilnError | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.failure)

    @property
    def is_runnable(self) -> bool:
        return len(self.tokens) - self.read < max(self.most_unread, bool(self.waiting_readers))

    def interrupt(self) -> None:
        if not self.has_ended:
            self.failure = KilnError("this reply was interrupted. Call generate again.")

    def advance(self, logits: list[np.ndarray] | None) -> None:
        """Runs until it wants logits again, or ends."""
        try:
            while isinstance(found := self._steps.send(logits), Token):
                self.tokens.append(found)
                logits = None
            self.wanted = found
        except StopIteration as end:
            self.finish_reason = end.value
        except KilnError as error:
            self.failure = error
        except BaseException:
            self.interrupt()
            raise


class Scheduler:
    def __init__(self, cache: KvCache) -> None:
        self.cache, self._changed, self._is_stepping = cache, threading.Condition(), False
        # In the order of joining. A reply that nothing refers to leaves by itself.
        self._jobs = weakref.WeakKeyDictionary[Job, None]()

    def join(self, job: Job, *, to_the_end: bool = False) -> None:
        """Lets steps take the job along: a little ahead of its reader, or `to_the_end`."""
        with self._changed:
            if job not in self._jobs:
                usual = _MOST_UNREAD if self.cache.generation.batch > 1 else 0
                self._jobs[job], job.most_unread = None, math.inf if to_the_end else usual

    def wait(self, job: Job, count: int) -> None:
        """Returns when the job has more than `count` tokens, or has ended."""
        job.read = max(job.read, count)
        if len(job.tokens) > count or job.has_ended:
            return
        self.join(job)
        with self._changed:
            job.waiting_readers += 1
        try:
            while len(job.tokens) <= count and not job.has_ended:
                self.step(job, count)
        except BaseException:
            job.interrupt()
            raise
        finally:
            with self._changed:
                job.waiting_readers -= 1

    def step(self, awaited: Job | None = None, count: int = 0) -> list[Job]:
        """Runs a step and returns its jobs, or waits for the one that another thread runs."""
        chosen: list[Job] = []
        try:
            with self._changed:
                if awaited and (len(awaited.tokens) > count or awaited.has_ended):
                    return []
                if self._is_stepping:
                    self._changed.wait()
                    return []
                self._is_stepping = bool(chosen := self._choose())
            self._run(chosen)
            return chosen
        finally:
            if chosen:
                with self._changed:
                    self._is_stepping = False
                    self._changed.notify_all()

    def _choose(self) -> list[Job]:
        chosen, room = [], self.cache.generation.batch
        for job in list(self._jobs):
            if job.has_ended:
                del self._jobs[job]
            elif job.is_runnable and (room := room - job.width) >= 0:
                chosen.append(job)
        return chosen

    def _run(self, jobs: list[Job]) -> None:
        for job in jobs:
            if not job.wanted:
                job.advance(None)
        jobs = [job for job in jobs if not job.has_ended]
        try:
            logits = iter(self.cache.step([x for job in jobs for x in job.wanted]) if jobs else ())
        except KilnError as error:
            for job in jobs:
                job.failure = error
            return
        for job in jobs:
            job.advance([next(logits) for _ in job.wanted])
