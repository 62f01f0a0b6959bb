"""Timing the GPU suite's large kernels and models, beside PyTorch where that is installed.

Inputs and outputs stay on the device, and each call is timed until it has finished. Rates leave out
the time of a call that does nothing. A ratio is the peer's time over ours.
"""

import itertools
import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import torchkiln
from benchmarks.gpu_checks import Arrays, Figures, thinned
from benchmarks.gpu_mlx import microseconds_in_mlx
from benchmarks.gpu_seeded import fill
from benchmarks.scaling import median_microseconds
from torchkiln.runtime.benchmark import example_inputs
from torchkiln.runtime.module import engine_of
from torchkiln.verify.tolerance import error_of, tolerance_for, tolerance_of_precision

_TORCH_DEVICES = {"cuda": "cuda", "metal": "mps"}  # PyTorch has none for Vulkan.
_MOST_COMPARED = 1 << 20


class Timer:
    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._seconds = folder / "timed", seconds
        self._suite = json.loads((folder / "suite.json").read_text())
        self._nothing = torchkiln.load(self._folder / "nothing.vmfb")

    def empty_call(self) -> Figures:
        microseconds, _, is_steady = self._time(
            self._nothing, example_inputs(self._nothing, "main")
        )
        device = engine_of(self._nothing).device_name() or self._nothing.info["target"]
        return {"device": device, "microseconds": microseconds, "passed": is_steady}

    def _time(self, module: Any, inputs: Arrays) -> tuple[float, np.ndarray, bool]:
        """Two inputs take turns, so that a call that did nothing would leave the other's result.

        Returns the time, the result, and whether the last calls gave what the first ones did.
        """
        others = [
            x + np.ones((), x.dtype) if x.dtype.kind == "i" else np.roll(x, 1) for x in inputs
        ]
        pair = [[module.to_device(x) for x in own] for own in (inputs, others)]

        def results() -> Arrays:
            return [thinned(np.asarray(module(*own)), _MOST_COMPARED) for own in pair]

        first, turns = results(), itertools.cycle(pair)
        for _ in range(3):  # Enough to be replayed, however briefly it is timed.
            results()
        microseconds = median_microseconds(lambda: module(*next(turns)), self._seconds)
        return microseconds, first[0], all(error_of(*x) == 0 for x in zip(results(), first))

    def _load(self, name: str, variant: str) -> Any:
        file, hollowed = self._folder / f"{name}-{variant}.vmfb", self._folder / f"{name}.npz"
        if not hollowed.exists():
            return torchkiln.load(file)
        with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
            fill(hollowed, Path(folder, "weights"))
            return torchkiln.load(file, weights=Path(folder, "weights"), check_weights=False)

    def variants(self, name: str, peers: Sequence[str]) -> Figures:
        """Unless its weights were drawn here, each is also compared with eager."""
        case, call_microseconds = self._suite["timed"][name], self.empty_call()["microseconds"]
        modules = {variant: self._load(name, variant) for variant in case["variants"]}
        inputs = example_inputs(modules["chosen"], "main")
        tolerance = tolerance_for(x["dtype"] for x in modules["chosen"].info["outputs"])
        eager, expected = self._peer(name, inputs) if "eager" in peers else (None, None)
        mlx = microseconds_in_mlx(name, inputs, self._seconds) if "mlx" in peers else None
        tolerance = max(tolerance, tolerance_of_precision(case["precision"]))
        figures: Figures = {"passed": True, "eager_microseconds": eager, "variants": {}}
        for variant, module in modules.items():
            microseconds, found, is_steady = self._time(module, inputs)
            net = max(microseconds - call_microseconds, 1)
            own = figures["variants"][variant] = {
                "schedule": case["variants"][variant],
                "microseconds": microseconds,
            }
            own |= {"tflops": case["flops"] / net / 1e6} if case["flops"] else {}
            own |= {"gb_per_second": case["bytes"] / net / 1e3} if case["bytes"] else {}
            own |= {"over_eager": eager / microseconds} if eager else {}
            own |= {"over_mlx": mlx / microseconds} if mlx else {}
            if expected is not None and not module.info["weights"]:
                own["error"] = error_of(found, expected)
            figures["passed"] &= is_steady and own.get("error", 0) <= tolerance
        return figures | {
            "best": min(modules, key=lambda x: figures["variants"][x]["microseconds"])
        }

    def tuned(self, name: str, seconds: float) -> Figures:
        """Compiles a case here, with and without `tune`. That needs the compiler."""
        import torch

        from benchmarks.gpu_timed import timed_cases

        case, target = timed_cases(self._suite["shrink"])[name], self._nothing.info["target"]
        inputs = example_inputs(self._load(name, "chosen"), "main")
        options = {
            "arch": self._suite["arch"],
            "quantize": case.quantize,
            "precision": case.precision,
        }
        build = partial(
            torchkiln.compile,
            case.make(),
            tuple(map(torch.from_numpy, inputs)),
            target=target,
            verify=False,
            samples=False,
            **options,
        )
        (before, _, _), (after, _, is_steady) = (
            self._time(build(tune=x), inputs) for x in (None, seconds)
        )
        return {"microseconds": after, "gain": before / after, "passed": is_steady}

    def compiled(self, name: str, *modes: str) -> Figures:
        inputs = example_inputs(module := self._load(name, "chosen"), "main")
        by_mode = {mode: self._peer(name, inputs, mode)[0] for mode in modes}
        ours = self._time(module, inputs)[0]
        return {"microseconds": by_mode, "ratio": min(by_mode.values()) / ours}

    def _peer(self, name: str, inputs: Arrays, mode: str = "") -> tuple[float, Any]:
        """With a `mode`, under `torch.compile`."""
        import torch

        from benchmarks.gpu_timed import timed_cases

        device = _TORCH_DEVICES.get(self._nothing.info["target"], "cpu")
        device = device if torch.accelerator.is_available() else "cpu"
        model = timed_cases(self._suite["shrink"])[name].make()
        model = model.to(device, memory_format=torch.channels_last)
        tensors = [torch.from_numpy(x).to(device) for x in inputs]
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision(
            "high" if self._suite["timed"][name]["precision"] else "highest"
        )
        torch.compiler.reset()
        model = torch.compile(model, mode=mode) if mode else model

        def call() -> Any:
            result = model(*tensors)
            getattr(torch, device).synchronize()
            return result

        with torch.no_grad():
            microseconds = median_microseconds(call, self._seconds)
            return microseconds, thinned(call().cpu().numpy(), _MOST_COMPARED)
