"""Check each module in this folder, and time it beside PyTorch where that is installed.

Inputs and outputs stay on the device, and each call is timed until it has finished.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torchkiln
from torchkiln.runtime.samples import replay
from torchkiln.runtime.timing import example_inputs

# PyTorch has no Vulkan device, so that target is timed beside PyTorch on the CPU.
_TORCH_DEVICES = {"cuda": "cuda", "metal": "mps", "vulkan": "cpu", "cpu": "cpu"}


def median_microseconds(call: Callable[[], Any], seconds: float) -> float:
    call()
    times, deadline = list[float](), time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def time_torch(stem: str, device: str, compiled: bool, seconds: float) -> float:
    import torch

    cases, (name, dtype) = import_module("gpu_cases"), stem.split("-")
    model, inputs = cases.CASES[name].make(cases.DTYPES[dtype])
    model, inputs = model.to(device), [x.to(device) for x in inputs]
    torch.compiler.reset()
    model = torch.compile(model) if compiled else model
    with torch.no_grad():
        return median_microseconds(
            lambda: (model(*inputs), getattr(torch, device).synchronize()), seconds
        )


def report(file: Path, peers: list[str], seconds: float) -> bool:
    try:
        module = torchkiln.load(file)
        outcomes = list(replay(module))
        inputs = [module.to_device(x) for x in example_inputs(module, "main")]
        ours = median_microseconds(lambda: module(*inputs), seconds)
    except torchkiln.KilnError as error:
        print(f"{file.stem:24}FAILED: {error}")
        return False
    passed = bool(outcomes) and all(outcome.passed for outcome in outcomes)
    error_text = f"{max((outcome.error for outcome in outcomes), default=0):.0e}"
    line = f"{file.stem:24}{'ok' if passed else 'MISMATCH':9}{error_text:>6}{ours:10.1f} µs"
    device = _TORCH_DEVICES[module.info["target"]]
    for peer in peers:
        try:
            line += (
                f"   {peer} on {device} "
                f"{time_torch(file.stem, device, peer != 'eager', seconds) / ours:5.2f}×"
            )
        except Exception as error:
            line += f"   {peer} failed ({type(error).__name__})"
    print(line, flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing")
    parser.add_argument(
        "--peers", nargs="*", default=["eager", "torch.compile"], choices=["eager", "torch.compile"]
    )
    options = parser.parse_args()
    peers = options.peers if find_spec("torch") else []
    results = [
        report(file, peers, options.seconds)
        for file in sorted(Path(__file__).parent.glob("*.vmfb"))
    ]
    print(
        f"{sum(results)} of {len(results)} modules match eager. "
        "A ratio is the peer's time over ours."
    )
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
