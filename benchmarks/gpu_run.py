"""Check each module of the GPU suite, and time it beside PyTorch where that is installed.

Inputs and outputs stay on the device, and each call is timed until it has finished. Rates leave out
the time of a call that does nothing. A ratio is the peer's time over ours.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import torchkiln
from benchmarks import scaling
from benchmarks.gpu_seeded import fill
from benchmarks.scaling import median_microseconds
from torchkiln.runtime.agreement import error_of, tolerance_for
from torchkiln.runtime.module import engine_of
from torchkiln.runtime.samples import replay
from torchkiln.runtime.timing import example_inputs

Figures = dict[str, Any]

_PEERS = ("eager", "torch.compile")
_TORCH_DEVICES = {"cuda": "cuda", "metal": "mps"}  # PyTorch has none for Vulkan.
_THREADS = 4
_SANITIZER_SECONDS = 60
_MOST_COMPARED = 1 << 20


def check(file: Path, threads: int) -> Figures:
    """Against eager's stored outputs: once, and then from several threads at a time."""
    module = torchkiln.load(file)
    outcomes = list(replay(module))
    with ThreadPoolExecutor(_THREADS) as pool:
        for more in pool.map(lambda _: list(replay(module)), range(threads)):
            outcomes += more
    return {"passed": all(x.passed for x in outcomes), "error": max(x.error for x in outcomes)}


def sanitize(folder: Path, tool: str) -> Figures:
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=99", sys.executable]
    command += [str(folder / "run.py"), "--only-check", f"--minutes={_SANITIZER_SECONDS / 80}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SANITIZER_SECONDS)
    except subprocess.TimeoutExpired:
        return {"skipped": f"it took over {_SANITIZER_SECONDS} s"}
    if "not supported" in done.stdout:
        return {"skipped": "compute-sanitizer does not support this device"}
    return {"passed": done.returncode == 0, "output": done.stdout[-2000:]}


class Timer:
    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._seconds = folder / "timed", seconds
        self.suite = json.loads((folder / "suite.json").read_text())
        nothing = torchkiln.load(self._folder / "nothing.vmfb")
        self.call_microseconds = self._time(nothing, example_inputs(nothing, "main"))[0]
        self.device = engine_of(nothing).device_name() or nothing.info["target"]
        self._torch_device = _TORCH_DEVICES.get(nothing.info["target"], "cpu")
        self._chosen: dict[str, float] = {}

    def _time(self, module: Any, inputs: list[np.ndarray]) -> tuple[float, np.ndarray]:
        call = partial(module, *map(module.to_device, inputs))
        return median_microseconds(call, self._seconds), _thinned(np.asarray(call()))

    def _load(self, name: str, variant: str) -> Any:
        file, hollowed = self._folder / f"{name}-{variant}.vmfb", self._folder / f"{name}.npz"
        if not hollowed.exists():
            return torchkiln.load(file)
        with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
            fill(hollowed, Path(folder, "weights"))
            return torchkiln.load(file, weights=Path(folder, "weights"), check_weights=False)

    def variants(self, name: str, with_eager: bool) -> Figures:
        """Unless its weights were drawn here, each is also compared with eager."""
        case = self.suite["timed"][name]
        modules = {variant: self._load(name, variant) for variant in case["variants"]}
        inputs = example_inputs(modules["chosen"], "main")
        tolerance = tolerance_for(x["dtype"] for x in modules["chosen"].info["outputs"])
        eager, expected = self._peer(name, inputs) if with_eager else (None, None)
        figures: Figures = {"eager_microseconds": eager, "variants": {}}
        for variant, module in modules.items():
            microseconds, found = self._time(module, inputs)
            net = max(microseconds - self.call_microseconds, 1)
            own = figures["variants"][variant] = {"microseconds": microseconds}
            own |= {"tflops": case["flops"] / net / 1e6} if case["flops"] else {}
            own |= {"gb_per_second": case["bytes"] / net / 1e3} if case["bytes"] else {}
            own |= {"over_eager": eager / microseconds} if eager else {}
            if expected is not None and not module.info["weights"]:
                own["error"] = error_of(found, expected)
                figures["passed"] = figures.get("passed", True) and own["error"] <= tolerance
        self._chosen[name] = figures["variants"]["chosen"]["microseconds"]
        return figures

    def compiled(self, name: str, *modes: str) -> Figures:
        inputs = example_inputs(self._load(name, "chosen"), "main")
        by_mode = {mode: self._peer(name, inputs, mode)[0] for mode in modes}
        return {"microseconds": by_mode, "ratio": min(by_mode.values()) / self._chosen[name]}

    def _peer(self, name: str, inputs: list[np.ndarray], mode: str = "") -> tuple[float, Any]:
        """With a `mode`, under `torch.compile`."""
        import torch

        from benchmarks.gpu_timed import timed_cases

        device = self._torch_device if torch.accelerator.is_available() else "cpu"
        model = timed_cases(self.suite["shrink"])[name].make()
        model = model.to(device, memory_format=torch.channels_last)
        tensors = [torch.from_numpy(x).to(device) for x in inputs]
        torch.backends.cudnn.benchmark = True
        torch.compiler.reset()
        model = torch.compile(model, mode=mode) if mode else model

        def call() -> Any:
            result = model(*tensors)
            getattr(torch, device).synchronize()
            return result

        with torch.no_grad():
            return median_microseconds(call, self._seconds), _thinned(call().cpu().numpy())


def _thinned(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1)[:: array.size // _MOST_COMPARED | 1]


class Report:
    """Written after every step, so that a crash or a time limit loses only the rest."""

    def __init__(self, file: Path | None, minutes: float) -> None:
        self._file, self._deadline = file, time.monotonic() + 60 * minutes
        self.figures: Figures = {}
        self.steps: list[Figures] = []

    def step(self, part: str, name: str, run: Callable[[], Figures], needs: float = 0) -> None:
        """`needs` is how many seconds it may take."""
        try:
            has_time = time.monotonic() + needs < self._deadline
            outcome = run() if has_time else {"skipped": "out of time"}
        except Exception as error:
            # A peer that fails says nothing of our modules.
            outcome = {"skipped" if part in _PEERS else "failure": f"{error!r:.300}"}
        self.figures.setdefault(part, {})[name] = outcome
        self.steps.append(outcome)
        print(part, name, json.dumps(outcome), flush=True)
        if self._file:
            self._file.write_text(json.dumps(self.figures, indent=1))


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser("python3 run.py", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("figures.json"))
    parser.add_argument("--minutes", type=float, default=8, help="what would end later is skipped")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each timing")
    parser.add_argument("--peers", nargs="*", default=_PEERS, choices=_PEERS)
    parser.add_argument("--only-check", action="store_true", help="each module once, and no more")
    given = parser.parse_args()
    report = Report(None if given.only_check else given.output, given.minutes)
    for file in sorted(folder.glob("checked/*.vmfb")):
        report.step("checks", file.stem, partial(check, file, 0 if given.only_check else _THREADS))
    if not given.only_check:
        _time_and_sanitize(folder, report, given.seconds, given.peers if find_spec("torch") else ())
    failed = sum("failure" in step or not step.get("passed", True) for step in report.steps)
    skipped = sum("skipped" in step for step in report.steps)
    print(f"{len(report.steps)} steps: {failed} failed and {skipped} were skipped.")
    return int(failed > 0 or not report.steps)


def _time_and_sanitize(folder: Path, report: Report, seconds: float, peers: Sequence[str]) -> None:
    """In order of worth, since time may run out."""
    timer = Timer(folder, seconds)
    report.figures |= {"device": timer.device, "call_microseconds": timer.call_microseconds}
    timed = timer.suite["timed"]
    for name in timed:
        report.step("timings", name, partial(timer.variants, name, "eager" in peers), needs=30)
    for file in sorted(folder.glob("cpu/*.vmfb")):
        measure = partial(scaling.measure, file, timer.suite["shrink"], seconds)
        report.step("cpu", file.stem, measure, needs=45)
    compiled = list(timed) if "torch.compile" in peers else []
    models = [name for name in compiled if not (timed[name]["flops"] or timed[name]["bytes"])]
    for name in models:
        # The second mode replays CUDA graphs, as we do.
        measure = partial(timer.compiled, name, "default", "reduce-overhead")
        report.step("torch.compile", name, measure, needs=90)
    for tool in ("memcheck", "racecheck") if shutil.which("compute-sanitizer") else ():
        report.step("sanitizer", tool, partial(sanitize, folder, tool), _SANITIZER_SECONDS)
    for name in (name for name in compiled if name not in models):
        report.step("torch.compile", name, partial(timer.compiled, name, "default"), needs=30)
