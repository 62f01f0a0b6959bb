"""An engine in a process of its own, which is frozen while the others are timed."""

import logging
import multiprocessing
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES, Job

_WARM_UP_SECONDS = 0.1


def _hush() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _build(job: Job, names: list[str], connection: Connection) -> None:
    _hush()
    workload, failures = job.make(), {}
    np.savez(job.folder / "inputs.npz", *(x.numpy() for x in workload.inputs))
    np.save(job.folder / "expected.npy", workload.model(*workload.inputs).numpy())
    for name in names:
        engine = ENGINES[name]
        try:
            if engine.file and engine.build and not (job.folder / engine.file).exists():
                engine.build(workload, job.folder / engine.file)
        except Exception as error:
            failures[name] = f"does not build: {str(error).strip()[:100]!r}"
    connection.send(failures)


def _peak_megabytes() -> float | None:
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) / 1024 if found else None


def _serve(job: Job, name: str, connection: Connection) -> None:
    _hush()
    engine, inputs, start = ENGINES[name], job.inputs, time.perf_counter()
    try:
        run = engine.load(job, job.folder / (engine.file or ""))
        result = np.array(run(*inputs))
    except Exception as error:
        connection.send({"failure": f"does not run: {str(error).strip()[:100]!r}"})
        return
    report: dict[str, Any] = {"load_s": time.perf_counter() - start, "peak_mb": _peak_megabytes()}
    if engine.file:
        files = [*job.folder.glob(f"{engine.file}*"), *job.folder.glob(f"{engine.file}/*")]
        report["file_mb"] = sum(x.stat().st_size for x in files) / 1e6
    expected = np.load(job.folder / "expected.npy")
    if result.squeeze().shape == expected.squeeze().shape:  # ncnn has no batch axis.
        result = result.reshape(expected.shape)
        report["error"] = float(np.abs(result - expected).max() / np.abs(expected).max())
    connection.send(report)
    while True:
        connection.send(call_times(run, inputs, connection.recv()))


def call_times(
    run: Callable[..., Any],
    inputs: list[np.ndarray],
    seconds: float,
    warm_up: float = _WARM_UP_SECONDS,
) -> list[float]:
    """Times calls for so long, after some that warm the caches up."""
    for duration in (warm_up, seconds):
        deadline, times = time.perf_counter() + duration, list[float]()
        while not times or time.perf_counter() < deadline:
            start = time.perf_counter()
            run(*inputs)
            times.append(time.perf_counter() - start)
    return times


class Worker:
    def __init__(self, task: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=task, args=(*arguments, theirs))
        self._process.start()
        theirs.close()
        try:
            self.report = self._connection.recv()
        except EOFError:
            self.report = {"failure": "crashed"}
        self._signal("SIGSTOP")

    def _signal(self, name: str) -> None:
        # Some engines spin for a while after a call, which would slow the next one down.
        if hasattr(signal, name) and self._process.is_alive() and self._process.pid:
            os.kill(self._process.pid, getattr(signal, name))

    def time(self, seconds: float) -> list[float]:
        self._signal("SIGCONT")
        self._connection.send(seconds)
        times = self._connection.recv()
        self._signal("SIGSTOP")
        return times

    def close(self, patience: float = 0) -> None:
        """One that ends by itself within `patience` seconds leaves nothing behind."""
        self._signal("SIGCONT")
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def build(job: Job, names: list[str]) -> dict[str, str]:
    """Returns why each engine that failed did."""
    worker = Worker(_build, job, names)
    worker.close(patience=10)
    return worker.report


def start(job: Job, name: str) -> Worker:
    return Worker(_serve, job, name)
