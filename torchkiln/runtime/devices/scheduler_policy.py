"""Waiting for IREE's CPU workers without getting in their way.

A caller that a worker has woken spins until that worker has finished waking it. Linux may run the
caller at once, on the worker's own core, and the spin then lasts a whole time slice of 3 to 4 ms.
A thread under SCHED_BATCH is the same in all else, but never preempts another as it wakes.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any


def _has_default_policy() -> bool:
    try:
        return os.sched_getscheduler(0) == os.SCHED_OTHER and hasattr(os, "SCHED_BATCH")
    except (AttributeError, OSError):  # Not Linux, or a sandbox.
        return False


def without_preempting(call: Callable[..., None], *arguments: Any) -> None:
    """Makes a call under SCHED_BATCH. A policy that the user chose is left alone."""
    if not _has_default_policy():
        return call(*arguments)
    usual = os.sched_param(0)
    try:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, usual)
        return call(*arguments)
    finally:
        # Python delivers an interrupt as a function starts, so no Python function may come first.
        try:  # noqa: SIM105
            os.sched_setscheduler(0, os.SCHED_OTHER, usual)
        except OSError:
            pass
