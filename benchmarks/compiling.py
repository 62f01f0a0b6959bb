"""CPU seconds and peak memory of a compile, perhaps beside another checkout's."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = ("resnet50", "swin", "densenet121", "smollm2-decoder")
_ROOT = Path(__file__).parents[1]


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def compile_one(name: str, seed: int) -> dict[str, float]:
    """From a model in memory to a verified module."""
    import torch

    import torchkiln
    from benchmarks.workloads import make

    workload = make(name.removesuffix("-decoder"), 1, seed)
    torch.manual_seed(0)
    started, wall = _cpu_seconds(), time.monotonic()
    if name.endswith("-decoder"):
        torchkiln.compile(workload.model.inner, task="generate")
    else:
        torchkiln.compile(workload.model, workload.inputs)
    return {"cpu_s": _cpu_seconds() - started, "wall_s": time.monotonic() - wall}


def _resident_mb(process: int) -> float:
    """With its descendants."""
    try:
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        lists = Path(f"/proc/{process}/task").glob("*/children")
        children = [int(child) for file in lists for child in file.read_text().split()]
    except OSError:  # It has just ended.
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6 + sum(map(_resident_mb, children))


def measure(name: str, checkout: Path, cache: str, seed: int = 0) -> dict[str, float]:
    path = os.pathsep.join([str(Path(cache, "path")), str(_ROOT)])
    if not (link := Path(cache, "path", "torchkiln")).exists():
        link.parent.mkdir()
        link.symlink_to(checkout.resolve() / "torchkiln")
    command = [sys.executable, "-P", "-m", "benchmarks.compiling", name, "--seed", str(seed)]
    variables = os.environ | {"PYTHONPATH": path, "KILN_CACHE_DIR": cache}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
        peak = 0.0
        while process.poll() is None:
            peak = max(peak, _resident_mb(process.pid))
            time.sleep(0.05)
        return json.loads(process.communicate()[0]) | {"peak_mb": peak}


def _one_round(name: str, baseline: Path | None) -> dict[str, dict[str, float]]:
    found = {}
    if baseline:
        with tempfile.TemporaryDirectory() as cache:
            found["baseline"] = measure(name, baseline, cache)
    with tempfile.TemporaryDirectory() as cache:
        found["first"] = measure(name, _ROOT, cache)
        found["new weights"] = measure(name, _ROOT, cache, seed=1)
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--baseline", type=Path, help="another checkout of torchkiln")
    parser.add_argument("--rounds", type=int, default=3, help="each row is its fastest round")
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seed is not None:
        print(json.dumps(compile_one(options.models[0], options.seed)))
        return
    for name in options.models:
        rounds, above = [_one_round(name, options.baseline) for _ in range(options.rounds)], None
        print(name)
        for label in rounds[0]:
            best = min((found[label] for found in rounds), key=lambda figures: figures["cpu_s"])
            share = f"  {best['cpu_s'] / above:.2f} of the row above" if above else ""
            print(
                f"  {label:12}{best['cpu_s']:6.1f} CPU s {best['wall_s']:6.1f} s "
                f"{best['peak_mb']:6.0f} MB{share}",
                flush=True,
            )
            above = best["cpu_s"]


if __name__ == "__main__":
    main()
