"""CPU modules at 1, 2, 4 … threads, beside ONNX Runtime where that and torch are installed."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import torchkiln
from benchmarks.gpu_seeded import fill
from torchkiln.common.cores import usable_cores
from torchkiln.runtime.benchmark import example_inputs
from torchkiln.runtime.devices.hal import MOST_THREADS


def median_microseconds(call: Callable[[], Any], seconds: float) -> float:
    call()
    times, deadline = list[float](), time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def thread_counts() -> list[int]:
    most = min(usable_cores(), MOST_THREADS)
    return sorted({*(1 << power for power in range(most.bit_length())), most})


def _exported(name: str, shrink: int, inputs: list[np.ndarray], file: Path) -> Path | None:
    if not all(map(find_spec, ("torch", "onnxscript", "onnxruntime"))):
        return None
    import torch

    from benchmarks.gpu_timed import timed_cases

    model, tensors = timed_cases(shrink)[name].make().float(), tuple(map(torch.from_numpy, inputs))
    torch.onnx.export(model, tensors, file, verbose=False, opset_version=20)
    return file


def _peer_microseconds(file: Path, inputs: list[np.ndarray], threads: int, seconds: float) -> float:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    feed = {spec.name: x for spec, x in zip(session.get_inputs(), inputs)}
    return median_microseconds(partial(session.run, None, feed), seconds)


def measure(file: Path, shrink: int, seconds: float) -> dict[str, Any]:
    """By the number of threads. A ratio is ONNX Runtime's time over ours."""
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
        fill(file.with_suffix(".npz"), weights := Path(folder, "weights"), np.float32)
        load = partial(torchkiln.load, file, weights=weights, check_weights=False)
        inputs = example_inputs(load(), "main")
        peer = _exported(file.stem, shrink, inputs, Path(folder, "model.onnx"))
        for threads in thread_counts():
            ours = median_microseconds(partial(load(threads), *inputs), seconds)
            own = figures[str(threads)] = {"microseconds": ours}
            own["speed_up"] = figures["1"]["microseconds"] / ours
            if peer:
                own["ratio"] = _peer_microseconds(peer, inputs, threads, seconds) / ours
    return figures
