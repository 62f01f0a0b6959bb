"""SmolLM2-135M's rates of reading and writing tokens, after a short prompt and a long one."""

import argparse
import gzip
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import torchkiln
from benchmarks.limits import read_bandwidth
from torchkiln.common.options import QUANTIZATIONS
from torchkiln.runtime.module import conversation_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS, NEW_TOKENS, THREADS = (64, 512), 32, 2
TEXT = Path("/usr/share/state/us-constitution.gz")  # In Debian's package miscfiles.
_PASSAGES = 8

Reader = Callable[[list[int]], np.ndarray]  # Takes more tokens, and gives the next one's logits.
Starter = Callable[[], Reader]  # With an empty cache.


def eager(model: Any, _file: Path) -> Starter:
    def start() -> Reader:
        cache = transformers.DynamicCache()

        @torch.no_grad()
        def read(tokens: list[int]) -> np.ndarray:
            output = model(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1)
            return output.logits[0, -1].numpy()

        return read

    return start


def kiln(quantize: str | None, model: Any, file: Path) -> Starter:
    if not file.exists():
        torchkiln.compile(model, task="generate", quantize=quantize, verify=False).save(file)
    conversation = conversation_of(torchkiln.load(file, threads=THREADS))

    def start() -> Reader:
        text: list[int] = []

        def read(tokens: list[int]) -> np.ndarray:
            text.extend(tokens)
            return conversation.logits(text)

        return read

    return start


def genai_int4(model: Any, folder: Path) -> Starter:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    if not (settings := folder / "genai_config.json").exists():
        model.save_pretrained(source := folder.with_name("checkpoint"))
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(source)
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", str(source)]
        options = ["-o", str(folder), "-p", "int4", "-e", "cpu", "--extra_options"]
        # The head would otherwise run on every token of the prompt.
        options += ["hf_token=false", "int4_accuracy_level=4", "prune_lm_head=true"]
        subprocess.run(builder + options, check=True, capture_output=True, cwd=folder.parent)
        config = json.loads(settings.read_text("utf-8"))
        config["model"]["decoder"]["session_options"]["intra_op_num_threads"] = THREADS
        settings.write_text(json.dumps(config), "utf-8")
    loaded = genai.Model(str(folder))
    parameters = genai.GeneratorParams(loaded)
    parameters.set_search_options(max_length=2 * max(LENGTHS))
    generator = genai.Generator(loaded, parameters)

    def read(tokens: list[int]) -> np.ndarray:
        generator.append_tokens(tokens)
        return generator.get_logits().ravel()

    def start() -> Reader:
        generator.rewind_to(0)
        return read

    return start


ENGINES: dict[str, Callable[[Any, Path], Starter]] = {
    "kiln": partial(kiln, None),
    **{f"kiln-{scheme}": partial(kiln, scheme) for scheme in QUANTIZATIONS},
    "genai-int4": genai_int4,
    "eager": eager,
}


def perplexity(start: Starter, tokens: list[int]) -> float:
    """A token at a time, over passages as long as the longer prompt."""
    surprises, length = [], max(LENGTHS)
    for first in range(0, _PASSAGES * length, length):
        read = start()
        for given, wanted in itertools.pairwise(tokens[first : first + length]):
            logits = read([given]).astype(np.float64)
            surprises.append(np.log(np.exp(logits - logits[wanted]).sum()))
    return math.exp(statistics.mean(surprises))


def step_times(read: Reader, tokens: list[int]) -> list[float]:
    """Of greedy steps. The first is that of the prompt."""
    stamps = [time.perf_counter()]
    for _ in range(NEW_TOKENS + 1):
        tokens = [int(read(tokens).argmax())]
        stamps.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(stamps)]


def report(engines: dict[str, Starter], rounds: int, parameters: int) -> None:
    reading, writing = (defaultdict[tuple[str, int], list[float]](list) for _ in range(2))
    bandwidths = []
    for turn in range(rounds):
        for (name, start), length in itertools.product(engines.items(), LENGTHS):
            time.sleep(0.3)  # A peer's threads spin for a while.
            first = 100 + turn + length  # So that no cache holds the prompt's start.
            prompt, *steps = step_times(start(), list(range(first, first + length)))
            reading[name, length].append(prompt)
            writing[name, length] += steps
        bandwidths.append(read_bandwidth(THREADS))
    titles = (f"{phase} {length}" for phase in ("prefill", "decode") for length in LENGTHS)
    print(f"{'tokens a second':20}" + "".join(f"{title:>13}" for title in titles))
    for name in engines:
        rates = [length / statistics.median(reading[name, length]) for length in LENGTHS]
        rates += [1 / statistics.median(writing[name, length]) for length in LENGTHS]
        print(f"{name:20}" + "".join(f"{rate:13.1f}" for rate in rates))
    if "kiln" in engines:
        streamed = 4 * parameters / statistics.median(writing["kiln", LENGTHS[0]]) / 1e9
        most = statistics.median(bandwidths)
        print(f"f32 weights stream at {streamed:.1f} GB/s: {streamed / most:.0%} of {most:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decode", description=__doc__)
    parser.add_argument("engines", nargs="*", help=f"any of {', '.join(ENGINES)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--perplexity", action="store_true", help=f"also measure it, on {TEXT}")
    parser.add_argument("--keep", type=Path, help="a folder in which built files are reused")
    options = parser.parse_args()
    for unknown in set(options.engines) - ENGINES.keys():
        parser.error(f"unknown engine: {unknown}")
    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    with tempfile.TemporaryDirectory(prefix="kiln-bench-") as temporary:
        folder = options.keep or Path(temporary)
        engines = {name: ENGINES[name](model, folder / name) for name in options.engines or ENGINES}
        report(engines, options.rounds, model.num_parameters())
        if options.perplexity:
            text = " ".join(gzip.decompress(TEXT.read_bytes()).decode().split())
            tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids
            for name, start in engines.items():
                print(f"{name:20}perplexity {perplexity(start, tokens):.2f}")


if __name__ == "__main__":
    main()
