"""SmolLM2-135M's rates of reading and writing tokens, after a short prompt and a long one."""

import argparse
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import torchkiln
from benchmarks.limits import read_bandwidth
from torchkiln.runtime.module import conversation_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS, NEW_TOKENS, THREADS = (64, 512), 32, 2

Writer = Callable[[list[int]], Iterator[int]]  # Greedy tokens without end, from an empty cache.


def eager(model: Any, _file: Path) -> Writer:
    def write(prompt: list[int]) -> Iterator[int]:
        tokens, cache = torch.tensor([prompt]), None
        while True:
            with torch.no_grad():
                output = model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            yield int(tokens)

    return write


def kiln(quantize: str | None) -> Callable[[Any, Path], Writer]:
    def load(model: Any, file: Path) -> Writer:
        if not file.exists():
            torchkiln.compile(model, task="generate", quantize=quantize, verify=False).save(file)
        conversation = conversation_of(torchkiln.load(file, threads=THREADS))

        def write(prompt: list[int]) -> Iterator[int]:
            tokens = list(prompt)
            while True:
                tokens.append(int(conversation.logits(tokens).argmax()))
                yield tokens[-1]

        return write

    return load


ENGINES = {"kiln": kiln(None), "kiln-int8-weights": kiln("int8-weights"), "eager": eager}


def step_times(tokens: Iterator[int]) -> list[float]:
    """The first is that of the prompt."""
    stamps = [time.perf_counter()]
    stamps += [time.perf_counter() for _ in itertools.islice(tokens, NEW_TOKENS + 1)]
    return [after - before for before, after in itertools.pairwise(stamps)]


def report(writers: dict[str, Writer], rounds: int, parameters: int) -> None:
    reading, writing = (defaultdict[tuple[str, int], list[float]](list) for _ in range(2))
    bandwidths = []
    for turn in range(rounds):
        for (name, write), length in itertools.product(writers.items(), LENGTHS):
            time.sleep(0.3)  # A peer's threads spin for a while.
            first = 100 + turn + length  # So that no cache holds the prompt's start.
            prompt, *steps = step_times(write(list(range(first, first + length))))
            reading[name, length].append(prompt)
            writing[name, length] += steps
        bandwidths.append(read_bandwidth(THREADS))
    titles = (f"{phase} {length}" for phase in ("prefill", "decode") for length in LENGTHS)
    print(f"{'tokens a second':20}" + "".join(f"{title:>13}" for title in titles))
    for name in writers:
        rates = [length / statistics.median(reading[name, length]) for length in LENGTHS]
        rates += [1 / statistics.median(writing[name, length]) for length in LENGTHS]
        print(f"{name:20}" + "".join(f"{rate:13.1f}" for rate in rates))
    if "kiln" in writers:
        streamed = 4 * parameters / statistics.median(writing["kiln", LENGTHS[0]]) / 1e9
        most = statistics.median(bandwidths)
        print(f"f32 weights stream at {streamed:.1f} GB/s: {streamed / most:.0%} of {most:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decode", description=__doc__)
    parser.add_argument("engines", nargs="*", help=f"any of {', '.join(ENGINES)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder in which built files are reused")
    options = parser.parse_args()
    for unknown in set(options.engines) - ENGINES.keys():
        parser.error(f"unknown engine: {unknown}")
    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    with tempfile.TemporaryDirectory(prefix="kiln-bench-") as temporary:
        folder = options.keep or Path(temporary)
        writers = {name: ENGINES[name](model, folder / name) for name in options.engines or ENGINES}
        report(writers, options.rounds, model.num_parameters())


if __name__ == "__main__":
    main()
