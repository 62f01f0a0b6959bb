"""Checking one module of the GPU suite against the results that were stored beside it.

Each shape comes often enough to be replayed as a CUDA graph, and each time with other values.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import torchkiln
from torchkiln.common.dtypes import BY_NAME
from torchkiln.runtime.module import engine_of, entry_of
from torchkiln.verify.samples import replay
from torchkiln.verify.tolerance import error_of

Arrays = list[np.ndarray]
Figures = dict[str, Any]

CALLS_AT_A_SHAPE = 6
IDS = 32  # Integer inputs are below this.
_MOST_STORED = 1024  # Elements of one result.
_THREADS = 4
_DELAY_CYCLES = 2_000_000


def calls_at(shapes: Sequence[Sequence[Sequence[int]]], dtypes: Sequence[str]) -> Iterator[Arrays]:
    """The inputs of each call. NumPy draws the same ones on any machine."""
    random = np.random.default_rng(0)
    for own in shapes:
        for _ in range(CALLS_AT_A_SHAPE):
            yield [
                (
                    random.normal(size=shape) if x.is_float else random.integers(IDS, size=shape)
                ).astype(x.numpy)
                for shape, x in zip(own, map(BY_NAME.__getitem__, dtypes))
            ]


def thinned(array: np.ndarray, most: int = _MOST_STORED) -> np.ndarray:
    return array.reshape(-1)[:: array.size // most | 1]


def _outcome(shares: Sequence[float]) -> Figures:
    """From each error as a share of its limit."""
    return {"passed": max(shares) <= 1, "share_of_limit": max(shares)}


def _compared(file: Path, module: Any, call: Callable[[Arrays], Sequence[Any]]) -> list[float]:
    """`call` may give anything that `np.asarray` takes. All calls are made before any is read."""
    plan, stored = (
        json.loads(file.with_suffix(".json").read_text()),
        np.load(file.with_suffix(".npz")),
    )
    dtypes = [spec["dtype"] for spec in module.info["inputs"]]
    results = [call(inputs) for inputs in calls_at(plan["shapes"], dtypes)]
    return [
        error_of(thinned(np.asarray(found)), stored[f"{number}.{position}"]) / max(limit, 1e-30)
        for number, own in enumerate(results)
        for position, (found, limit) in enumerate(zip(own, plan["limits"], strict=True))
    ]


def _on_arrays(file: Path, module: Any, *, stays: bool) -> list[float]:
    entry = entry_of(module.new_state(), "main")

    def call(inputs: Arrays) -> Arrays:
        given = [module.to_device(x) for x in inputs] if stays else inputs
        return [np.asarray(x) for x in entry.run(given)[0]]

    return _compared(file, module, call)


def _replays(module: Any) -> int:
    return getattr(engine_of(module).session().device, "replayed_calls", 0)


def once(file: Path) -> Figures:
    """The module's own sample, for a sanitizer."""
    return _outcome([x.error / max(x.tolerance, 1e-30) for x in replay(torchkiln.load(file))])


def on_arrays(file: Path) -> Figures:
    """With host arrays, with arrays on the device, and then from several threads."""
    module = torchkiln.load(file)
    shares = [share for stays in (False, True) for share in _on_arrays(file, module, stays=stays)]
    with ThreadPoolExecutor(_THREADS) as pool:
        for outcomes in pool.map(lambda _: list(replay(module)), range(_THREADS)):
            shares += (x.error / max(x.tolerance, 1e-30) for x in outcomes)
    return _outcome(shares) | {"replayed_calls": _replays(module)}


def on_torch_tensors(file: Path) -> Figures:
    """On each card. torch is still working on the inputs at a call, and on the outputs after it."""
    import torch

    shares, cards = [], torch.cuda.device_count()
    is_cuda = torchkiln.load(file).info["target"] == "cuda" and cards
    for device in [f"cuda:{number}" for number in range(cards)] if is_cuda else [None]:
        module = torchkiln.load(file, device=device)

        def delayed(tensor: Any) -> Any:
            if tensor.is_cuda:
                with torch.cuda.device(tensor.device):
                    torch.cuda._sleep(_DELAY_CYCLES)
            return tensor.clone()

        def call(inputs: Arrays, module: Any = module, device: str | None = device) -> list[Any]:
            stream = (
                torch.cuda.stream(torch.cuda.Stream(device)) if device else contextlib.nullcontext()
            )
            with stream:
                given = [delayed(torch.from_numpy(x).to(device or "cpu")) for x in inputs]
                return [_Later(delayed(x)) for x in torch.utils._pytree.tree_leaves(module(*given))]

        shares += _compared(file, module, call)
    return _outcome(shares) | {"cards": cards if is_cuda else 0}


class _Later:
    """A tensor that is brought to the host only when it is read."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        if self._tensor.is_cuda:
            import torch

            torch.cuda.synchronize(self._tensor.device)
        return self._tensor.cpu().numpy()


def generation(file: Path) -> Figures:
    """Greedy tokens against the stored ones. Texts of one length replay the same steps."""
    module, texts = torchkiln.load(file), json.loads(file.with_suffix(".json").read_text())
    equal = [
        module.generate(prompt, len(tokens), 0, stop=()).tokens == tokens
        for prompt, tokens in texts
    ]
    outcome = once(file)
    return outcome | {
        "passed": outcome["passed"] and all(equal),
        "replayed_calls": _replays(module),
    }
