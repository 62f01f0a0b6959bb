"""Check each module of the GPU suite, and time it beside PyTorch where that is installed.

Each step runs in a process of its own, under a time limit.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks import gpu_checks, scaling
from benchmarks.gpu_checks import Figures
from benchmarks.gpu_timing import Timer

_PEERS = {"eager": "torch", "torch.compile": "torch", "mlx": "mlx"}  # And the package of each.
_SANITIZER_SECONDS = 60
_WITH_TORCH = ("linear-f16", "state-f32")


class Step(NamedTuple):
    part: str
    name: str
    needs: float  # Seconds that it may take. It is stopped after a few times as many.


def _steps(folder: Path, peers: list[str], tune: float) -> Iterator[Step]:
    """In order of worth, since time may run out."""
    timed = json.loads((folder / "suite.json").read_text())["timed"]
    checked = [file.stem for file in sorted(folder.glob("checked/*.vmfb"))]
    yield from (Step("checks", name, 15) for name in checked)
    yield from (Step("generation", x.stem, 15) for x in sorted(folder.glob("generation/*.vmfb")))
    yield from (
        Step("torch tensors", x, 20) for x in _WITH_TORCH if x in checked and find_spec("torch")
    )
    yield Step("call", "nothing", 15)
    yield from (Step("timings", name, 30) for name in timed)
    yield from (Step("cpu", file.stem, 45) for file in sorted(folder.glob("cpu/*.vmfb")))
    compiled = list(timed) if "torch.compile" in peers else []
    models = [name for name in compiled if not (timed[name]["flops"] or timed[name]["bytes"])]
    yield from (Step("torch.compile", name, 90) for name in models)
    tools = ("memcheck", "racecheck") if shutil.which("compute-sanitizer") else ()
    yield from (Step("sanitizer", tool, _SANITIZER_SECONDS) for tool in tools)
    yield from (Step("torch.compile", name, 30) for name in compiled if name not in models)
    if tune and find_spec("torch_mlir"):
        yield from (Step("tuning", name, 30 + tune) for name in timed)


def _take(folder: Path, part: str, name: str, given: argparse.Namespace) -> Figures:
    """One step, in this process."""
    suite = json.loads((folder / "suite.json").read_text())
    match part:
        case "checks":
            return gpu_checks.on_arrays(folder / "checked" / f"{name}.vmfb")
        case "generation":
            return gpu_checks.generation(folder / part / f"{name}.vmfb")
        case "torch tensors":
            return gpu_checks.on_torch_tensors(folder / "checked" / f"{name}.vmfb")
        case "samples":
            return _all_samples(folder)
        case "sanitizer":
            return _sanitize(folder, name)
        case "cpu":
            return scaling.measure(folder / part / f"{name}.vmfb", suite["shrink"], given.seconds)
        case "call":
            return Timer(folder, given.seconds).empty_call()
        case "timings":
            return Timer(folder, given.seconds).variants(name, given.peers)
        case "tuning":
            return Timer(folder, given.seconds).tuned(name, given.tune)
    # The second mode replays CUDA graphs, as we do.
    is_model = not (suite["timed"][name]["flops"] or suite["timed"][name]["bytes"])
    return Timer(folder, given.seconds).compiled(name, "default", *["reduce-overhead"] * is_model)


def _all_samples(folder: Path) -> Figures:
    """As many as a sanitizer has time for."""
    deadline, files = time.monotonic() + _SANITIZER_SECONDS * 3 / 4, folder.glob("checked/*.vmfb")
    passed = [gpu_checks.once(x)["passed"] for x in sorted(files) if time.monotonic() < deadline]
    return {"passed": all(passed), "modules": len(passed)}


def _sanitize(folder: Path, tool: str) -> Figures:
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=99", sys.executable]
    command += [str(folder / "run.py"), "--step", "samples", "all"]
    done = subprocess.run(command, capture_output=True, text=True)
    if "not supported" in done.stdout:
        return {"skipped": "compute-sanitizer does not support this device"}
    return {"passed": done.returncode == 0, "output": done.stdout[-2000:]}


def _in_own_process(folder: Path, step: Step, given: argparse.Namespace) -> Figures:
    command = [
        sys.executable,
        str(folder / "run.py"),
        f"--seconds={given.seconds}",
        f"--tune={given.tune}",
    ]
    command += ["--step", step.part, step.name, "--peers", *given.peers]
    limit, paths = step.needs * given.patience, {"PYTHONPATH": os.pathsep.join(sys.path)}
    # A peer that fails, or a tool that is slow, says nothing of our modules.
    trouble = "skipped" if step.part in (*_PEERS, "sanitizer") else "failure"
    with subprocess.Popen(
        command,
        env=os.environ | paths,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as child:
        try:
            output, errors = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            return {trouble: f"it took over {limit:g} s"}
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    last = output.rstrip().rpartition("\n")[2]
    if not last.startswith("{"):
        return {trouble: f"it ended with status {child.returncode}: {errors.strip()[-300:]}"}
    outcome = json.loads(last)
    return outcome | {"passed": False} if child.returncode else outcome


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser("python3 run.py", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("figures.json"))
    parser.add_argument("--minutes", type=float, default=8, help="what would end later is skipped")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each timing")
    parser.add_argument("--patience", type=float, default=3, help="a factor on each step's time")
    parser.add_argument("--peers", nargs="*", default=list(_PEERS), choices=list(_PEERS))
    parser.add_argument("--tune", type=float, default=20, help="seconds for each case, or 0")
    parser.add_argument(
        "--step", nargs=2, metavar=("PART", "NAME"), help="only this, in this process"
    )
    given = parser.parse_args()
    given.peers = [name for name in given.peers if find_spec(_PEERS[name])]
    if given.step:
        outcome = _take(folder, given.step[0], given.step[1], given)
        print(json.dumps(outcome))
        return int(not outcome.get("passed", True))
    figures: dict[str, Figures] = {}
    deadline, outcomes = time.monotonic() + 60 * given.minutes, []
    for step in _steps(folder, given.peers, given.tune):
        has_time = time.monotonic() + step.needs < deadline
        outcome = _in_own_process(folder, step, given) if has_time else {"skipped": "out of time"}
        figures.setdefault(step.part, {})[step.name] = outcome
        outcomes.append(outcome)
        print(step.part, step.name, json.dumps(outcome), flush=True)
        given.output.write_text(json.dumps(figures, indent=1))  # An interrupt loses only the rest.
    failed = sum("failure" in outcome or not outcome.get("passed", True) for outcome in outcomes)
    skipped = sum("skipped" in outcome for outcome in outcomes)
    print(f"{len(outcomes)} steps: {failed} failed and {skipped} were skipped.")
    return int(failed > 0 or skipped == len(outcomes))
