"""Timing a module: whole calls in this process, and each dispatch by a profiler."""

import json
import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from torchkiln.common.dtypes import BY_NAME, dtype_of
from torchkiln.common.errors import KilnError
from torchkiln.common.expressions import evaluate
from torchkiln.common.files import temporary_folder
from torchkiln.common.shape_options import InputShape
from torchkiln.common.shapes import bind_symbols
from torchkiln.runtime.devices.cuda.device import CudaDevice
from torchkiln.runtime.devices.cuda.profiler import has_kernel_names
from torchkiln.runtime.devices.hal import MPI_VARIABLES, THREADED_CPU, task_flags, thread_count
from torchkiln.runtime.format import weights as weights_file
from torchkiln.runtime.memory.caching_allocator import as_compiled
from torchkiln.runtime.module import Module, engine_of, entry_of

_MOST_PROFILED_CALLS = 50
_OTHER_PROFILERS = {"cuda": "Nsight Systems (`nsys profile`)", "metal": "Xcode's Instruments"}
_MOST_CUDA_CALLS = 5  # A card's clock is steady, and each timed launch is slow for the host.


def example_inputs(
    module: Module, entry: str, shapes: Sequence[InputShape] = ()
) -> list[np.ndarray]:
    """Returns the stored sample, or else made-up values. `shapes` sets dynamic sizes."""
    archive, signature = engine_of(module).archive, entry_of(module, entry).signature
    given = {wanted.name: wanted.shape for wanted in shapes}
    for name in given.keys() - {spec.name for spec in signature.inputs}:
        raise KilnError(f"the module has no input '{name}'.")
    sizes = {}
    for symbol in signature.symbols:
        shape = given.get(signature.inputs[symbol.input].name, ())
        known = symbol.axis < len(shape)
        sizes[symbol.name] = (
            (shape[symbol.axis] - symbol.offset) // symbol.scale if known else symbol.example
        )
    sample = next((x for x in archive.metadata.samples if x.entry_point == entry), None)
    inputs = []
    for position, spec in enumerate(signature.inputs):
        dtype = BY_NAME[spec.dtype]
        shape = given.get(
            spec.name, tuple(evaluate(str(size), sizes.__getitem__) for size in spec.shape)
        )
        made_up = np.random.default_rng(0).standard_normal(4099) if dtype.is_float else np.ones(1)
        values = archive.fetch(sample.inputs[position]) if sample else made_up.astype(dtype.numpy)
        inputs.append(np.resize(values, shape))
    return inputs


def latencies(
    module: Module, entry: str, inputs: Sequence[np.ndarray], seconds: float, least_calls: int = 10
) -> list[float]:
    function, times = entry_of(module, entry), list[float]()
    function.run(inputs)
    deadline = time.perf_counter() + seconds
    while len(times) < least_calls or time.perf_counter() < deadline:
        if function.signature.changed_state and not function.signature.overwritten_state:
            module.reset()
        start = time.perf_counter()
        try:
            function.run(inputs)
            times.append(time.perf_counter() - start)
        except KilnError:
            if not (times and function.signature.changed_state):
                raise
            module.reset()  # A cache has filled up.
    return times


@dataclass(frozen=True)
class Profiled:
    """One kernel, over all of its dispatches in a call."""

    kernel: str
    op: str
    source: str | None
    dispatches: int
    seconds: float
    share: float
    gflops: float | None
    gigabytes_per_second: float | None


def _run_tool(name: str, arguments: Sequence[str], folder: str) -> str:
    package = find_spec("iree._runtime_libs")
    assert package and package.origin
    done = subprocess.run(
        [Path(package.origin).parent / name, *arguments],
        cwd=folder,
        env={key: value for key, value in os.environ.items() if key not in MPI_VARIABLES},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise KilnError(f"IREE cannot profile this module: {done.stderr.strip().splitlines()[-1:]}")
    return done.stdout


def _record(module: Module, entry: str, inputs: Sequence[np.ndarray], calls: int) -> list[dict]:
    engine = engine_of(module)
    state = [engine.archive.metadata.state[i] for i in entry_of(module, entry).signature.state]
    arguments = ["--module=module.vmfb", f"--function={entry}", f"--benchmark_min_time={calls}x"]
    if engine.on_cpu:
        arguments += [f"--device={THREADED_CPU}", *task_flags(thread_count(engine.threads))]
    else:
        arguments.append(f"--device={engine.uri}")
    events = "host-execution" if engine.on_cpu else "dispatch-events"
    arguments += [
        f"--device_profiling_mode={events},executable-metadata",
        "--device_profiling_output=profile",
    ]
    with temporary_folder() as folder:
        with Path(folder, "module.vmfb").open("wb") as file:
            file.writelines(as_compiled(engine.level.image))
        if engine.parameters:
            content, _ = weights_file.pack(dict(engine.parameters.entries))
            Path(folder, "weights.safetensors").write_bytes(content.data)
            arguments.append("--parameters=kiln=weights.safetensors")
        for number, array in enumerate([*inputs, *map(engine.archive.fetch, state)]):
            Path(folder, f"{number}.bin").write_bytes(array.tobytes())
            type = "x".join([*map(str, array.shape), dtype_of(array).mlir])
            arguments.append(f"--input={type}=@{number}.bin")
        _run_tool("iree-benchmark-module", arguments, folder)
        report = _run_tool(
            "iree-profile", ["dispatch", "--format=jsonl", "--dispatch_events", "profile"], folder
        )
    return [event for event in map(json.loads, report.splitlines()) if "duration_ns" in event]


def can_profile(module: Module) -> bool:
    if (target := module.info["target"]) == "cuda":
        device = engine_of(module).session().device
        return isinstance(device, CudaDevice) and bool(device.interceptor) and has_kernel_names()
    return target not in _OTHER_PROFILERS


def _durations(
    module: Module, entry: str, inputs: Sequence[np.ndarray], calls: int
) -> list[tuple[str, float]]:
    """Returns the kernel and the seconds of each dispatch in so many calls."""
    device = engine_of(module).session().device if module.info["target"] == "cuda" else None
    if not isinstance(device, CudaDevice):
        return [(x["key"], x["duration_ns"] / 1e9) for x in _record(module, entry, inputs, calls)]
    with device.timing_kernels() as timer:
        for _ in range(calls):
            entry_of(module.new_state(), entry).run(inputs)
    return timer.durations


def profile(
    module: Module, entry: str, inputs: Sequence[np.ndarray], latency: float
) -> list[Profiled]:
    if module.info["library"]:
        raise KilnError("a library cannot time single kernels. Profile the model's .vmfb.")
    if not can_profile(module):
        raise KilnError(
            f"the driver for {(target := module.info['target'])} cannot time single kernels here. "
            f"Run `kiln bench` without --profile under {_OTHER_PROFILERS[target]}."
        )
    most = _MOST_CUDA_CALLS if module.info["target"] == "cuda" else _MOST_PROFILED_CALLS
    calls, durations = max(3, min(most, int(1 / latency))), defaultdict[str, list[float]](list)
    for name, seconds in _durations(module, entry, inputs, calls):
        durations[name].append(seconds)
    sizes = bind_symbols(entry_of(module, entry).signature, [array.shape for array in inputs])
    medians = {name: statistics.median(times) for name, times in durations.items()}
    counts = {name: max(1, round(len(times) / calls)) for name, times in durations.items()}
    total = sum(medians[name] * counts[name] for name in medians)
    rows = []
    for name, each in medians.items():
        known = engine_of(module).level.description.kernels.get(name, {})
        flops, traffic = (
            evaluate(known.get(key, "0"), sizes.__getitem__) / each / 1e9 or None
            for key in ("flops", "bytes")
        )
        op = known.get("op") or "IREE " + name.partition("_dispatch_")[2].partition("_")[2]
        seconds = each * counts[name]
        rows.append(
            Profiled(
                name,
                op,
                known.get("source"),
                counts[name],
                seconds,
                seconds / total,
                flops,
                traffic,
            )
        )
    return sorted(rows, key=lambda row: -row.seconds)
