"""Many calls with changing shapes, and many loads, must leave memory flat. Linux only."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.export import Dim

import torchkiln

ALLOWED_GROWTH_MB = 8


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def stays_flat(name: str, step: Callable[[], object], count: int) -> bool:
    """From the end of the first fifth on, when pools and caches have filled."""
    readings = []
    for _ in range(5):
        for _ in range(count // 5):
            step()
        readings.append(resident_megabytes())
    print(
        f"{count} {name}: " + ", ".join(f"{reading:.1f}" for reading in readings) + " MB",
        flush=True,
    )
    return readings[-1] - readings[0] < ALLOWED_GROWTH_MB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--loads", type=int, default=1000)
    options = parser.parse_args()
    layers = (
        torch.nn.Embedding(99, 64),
        torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True),
    )
    shapes = ({0: Dim("batch", max=8), 1: Dim("length", max=128)},)
    random = np.random.default_rng(0)

    def call(module: torchkiln.Module) -> None:
        ids = random.integers(99, size=(random.integers(1, 9), random.integers(1, 129)))
        ids[0, 0] += 99 * (random.random() < 0.01)  # Refused calls must not leak either.
        try:
            module(ids)
        except torchkiln.KilnError:
            assert ids[0, 0] >= 99

    with tempfile.TemporaryDirectory() as folder:
        path, example = Path(folder, "soak.vmfb"), (torch.randint(99, (2, 32)),)
        torchkiln.compile(torch.nn.Sequential(*layers).eval(), example, None, shapes).save(path)
        module = torchkiln.load(path)
        calls = stays_flat("calls", lambda: call(module), options.calls)
        loads = stays_flat("loads", lambda: call(torchkiln.load(path)), options.loads)
    print("Memory stays flat." if calls and loads else "Memory grows.")
    return 0 if calls and loads else 1


if __name__ == "__main__":
    sys.exit(main())
