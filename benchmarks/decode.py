"""Greedy decoding of SmolLM2-135M beside eager, as a share of the measured memory bandwidth."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import torchkiln
from benchmarks.limits import read_bandwidth
from examples.generate import MODEL, compile_decoder, generate

PROMPT, TOKENS = list(range(100, 164)), 48


def eager_tokens(model: Any) -> Iterator[int]:
    tokens, cache = torch.tensor([PROMPT]), None
    for _ in range(TOKENS):
        with torch.no_grad():
            output = model(tokens, past_key_values=cache, logits_to_keep=1)
        tokens, cache = output.logits.argmax(-1), output.past_key_values
        yield int(tokens)


def step_times(tokens: Iterator[int]) -> list[float]:
    stamps = [time.perf_counter() for _ in tokens]
    return [after - before for before, after in itertools.pairwise(stamps)]


def main() -> None:
    from transformers import AutoModelForCausalLM

    parser = argparse.ArgumentParser("python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")

    def compiled(**options: Any) -> Callable[[], Iterator[int]]:
        module: torchkiln.Module = compile_decoder(model, **options)
        return lambda: generate(module, PROMPT, TOKENS)

    engines = {
        "kiln": compiled(),
        "kiln int8-weights": compiled(quantize="int8-weights", verify=False),
        "eager": lambda: eager_tokens(model),
    }
    assert list(engines["kiln"]()) == list(engines["eager"]()), "the tokens differ from eager's"
    times: dict[str, list[float]] = {name: [] for name in engines}
    bandwidths = []
    for _ in range(options.rounds):
        for name, engine in engines.items():
            time.sleep(0.3)  # PyTorch's threads spin for a while.
            times[name] += step_times(engine())
        bandwidths.append(read_bandwidth(torch.get_num_threads()))
    medians, bandwidth = (
        {name: statistics.median(x) for name, x in times.items()},
        statistics.median(bandwidths),
    )
    for name, seconds in medians.items():
        print(
            f"{name:20}{1 / seconds:6.1f} tokens/s  {medians['eager'] / seconds:.2f}× eager  "
            f"{medians['kiln'] / seconds:.2f}× f32"
        )
    streamed = 4 * model.num_parameters() / medians["kiln"] / 1e9
    print(
        f"f32 weights stream at {streamed:.1f} GB/s: {streamed / bandwidth:.0%} of {bandwidth:.1f} "
        "GB/s"
    )


if __name__ == "__main__":
    main()
