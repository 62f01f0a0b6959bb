"""Building and timing one architecture. Each step runs in a process of its own."""

import contextlib
import dataclasses
import json
import logging.handlers
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchkiln
from benchmarks.engines import ENGINES, Job
from benchmarks.survey import architectures
from benchmarks.survey.shortening import Unfit
from benchmarks.workers import call_times
from torchkiln.runtime import benchmark

Report = dict[str, Any]
PEERS = ("eager", "onnxruntime")
_PRELOADED = [__name__, "torchkiln.driver.compile", "timm", "transformers.modeling_utils", "onnx"]
_MOST_SECONDS, _ROUNDS, _SECONDS = 600, 3, 0.1


class SurveyJob(Job):
    def make(self) -> Any:
        return architectures.make(self.workload)


def build(job: Job) -> Report:
    torch.set_num_threads(1)
    try:
        workload = job.make()
    except Unfit as error:
        return {"unfit": str(error)}
    np.savez(job.folder / "inputs.npz", *(x.numpy() for x in workload.inputs))
    start, notices = time.monotonic(), logging.handlers.BufferingHandler(1000)
    logging.getLogger("torchkiln").addHandler(notices)
    try:
        torchkiln.compile(workload.model, workload.inputs, samples=False).save(
            job.folder / "kiln.vmfb"
        )
    except torchkiln.KilnError as error:
        return {"refused": str(error)}
    report = {
        "compile_s": time.monotonic() - start,
        "notices": [x.getMessage() for x in notices.buffer],
    }
    # The exporter that traces takes a fraction of the other's time, but fails more often.
    for dynamo in (False, True):
        with contextlib.suppress(Exception):
            if not (path := job.folder / "model.onnx").exists():
                torch.onnx.export(
                    workload.model, workload.inputs, path, opset_version=20, dynamo=dynamo
                )
    return report


def measure(job: Job) -> Report:
    runners, inputs = {}, job.inputs
    for name in ("kiln", *PEERS):
        with contextlib.suppress(Exception) if name == "onnxruntime" else contextlib.nullcontext():
            run = ENGINES[name].load(job, job.folder / (ENGINES[name].file or ""))
            run(*inputs)
            runners[name] = run
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(_ROUNDS):
        for name, run in runners.items():
            times[name] += call_times(run, inputs, _SECONDS)
    ms = {name: 1e3 * statistics.median(taken) for name, taken in times.items()}
    module: Any = runners["kiln"]
    kernels = benchmark.profile(module, "main", inputs, 5 * ms["kiln"] / 1e3)
    return {"ms": ms, "kernels": [dataclasses.asdict(row) for row in kernels]}


def _in_child(step: Callable[[Job], Report], job: Job, result: Path) -> None:
    warnings.simplefilter("ignore")
    with (job.folder / f"{step.__name__}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    result.write_text(json.dumps(step(job)))


def once(step: Callable[[Job], Report], job: Job) -> Report:
    """Runs a step, unless the job's folder already has its report."""
    if not (result := job.folder / f"{step.__name__}.json").exists():
        job.folder.mkdir(parents=True, exist_ok=True)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        process = context.Process(target=_in_child, args=(step, job, result))
        process.start()
        process.join(_MOST_SECONDS)
        process.kill()
    if not result.exists():
        return {
            "refused": f"the step '{step.__name__}' crashed or hung. See its log in {job.folder}"
        }
    return json.loads(result.read_text())
