"""A language model's rates of prefill and decoding, alone and in a batch, and its accuracy."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import torchkiln
from benchmarks import llama_cpp_peer
from benchmarks.limits import read_bandwidth
from torchkiln.common.options import QUANTIZATIONS
from torchkiln.runtime.generation.kv_cache import Context
from torchkiln.runtime.generation.sampler import log_softmax
from torchkiln.runtime.module import generator_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS, NEW_TOKENS, THREADS = (64, 512), 32, 2
TEXT = Path("/usr/share/common-licenses/GPL-3")  # On every Debian system.
_PASSAGES = 3

# It takes more tokens for each text, and gives the logits of each one's next.
Reader = Callable[[list[list[int]]], Sequence[np.ndarray]]
Starter = Callable[[], Reader]  # With an empty cache.


def eager(model: Any, _file: Path, _batch: int) -> Starter:
    def start() -> Reader:
        cache = transformers.DynamicCache()

        @torch.no_grad()
        def read(tokens: list[list[int]]) -> Sequence[np.ndarray]:
            output = model(torch.tensor(tokens), past_key_values=cache, logits_to_keep=1)
            return output.logits[:, -1].numpy()

        return read

    return start


def kiln(quantize: str | None, model: Any, file: Path, batch: int) -> Starter:
    if not (file := file.with_suffix(f".{batch}.vmfb")).exists():
        options: Any = {"quantize": quantize, "batch": batch, "verify": False, "samples": False}
        torchkiln.compile(model, task="generate", **options).save(file)
    cache = generator_of(torchkiln.load(file, threads=THREADS)).cache

    def start() -> Reader:
        texts = defaultdict[int, list[int]](list)

        def read(tokens: list[list[int]]) -> Sequence[np.ndarray]:
            for number, more in enumerate(tokens):
                texts[number] += more
            return cache.step([Context(text) for text in texts.values()])

        return read

    return start


def genai_int4(model: Any, folder: Path, batch: int) -> Starter:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    if not (settings := folder / "genai_config.json").exists():
        model.save_pretrained(source := folder.with_name("checkpoint"))
        transformers.AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained(source)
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
    parameters.set_search_options(max_length=2 * max(LENGTHS), batch_size=batch)
    generator = genai.Generator(loaded, parameters)

    def read(tokens: list[list[int]]) -> Sequence[np.ndarray]:
        generator.append_tokens(np.array(tokens, np.int32))
        return generator.get_logits()[:, -1]

    def start() -> Reader:
        generator.rewind_to(0)
        return read

    return start


ENGINES: dict[str, Callable[[Any, Path, int], Starter]] = {
    "kiln": partial(kiln, None),
    **{f"kiln-{scheme}": partial(kiln, scheme) for scheme in QUANTIZATIONS},
    "genai-int4": genai_int4,
    **{f"llama.cpp-{x}": partial(llama_cpp_peer.starter, x, THREADS) for x in llama_cpp_peer.TYPES},
    "eager": eager,
}


def report_accuracy(engines: dict[str, Starter], model: Any, text: Path) -> None:
    """Reads passages a token at a time, and compares the logits with the float model's."""
    tokenizer, length = transformers.AutoTokenizer.from_pretrained(model.name_or_path), max(LENGTHS)
    tokens = tokenizer(" ".join(text.read_text("utf-8").split())).input_ids
    passages = [tokens[first : first + length] for first in range(0, _PASSAGES * length, length)]
    with torch.no_grad():
        floats = model(torch.tensor(passages)).logits.log_softmax(2).numpy()
    for name, start in engines.items():
        divergences, agreements = [], []
        for passage, expected in zip(passages, floats):
            read = start()
            for token, theirs in zip(passage, expected):
                ours = log_softmax(read([[token]])[0])
                divergences.append(np.exp(theirs) @ (theirs - ours))
                agreements.append(ours.argmax() == theirs.argmax())
        print(f"{name:20}KL {np.mean(divergences):.3f}, same top token {np.mean(agreements):.0%}")


def step_times(read: Reader, tokens: list[list[int]]) -> list[float]:
    """Of greedy steps. The first is that of the prompts."""
    stamps = [time.perf_counter()]
    for _ in range(NEW_TOKENS + 1):
        tokens = [[int(logits.argmax())] for logits in read(tokens)]
        stamps.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(stamps)]


def report(engines: dict[tuple[str, int], Starter], rounds: int, parameters: int) -> None:
    reading, writing = (defaultdict[tuple[str, int, int], list[float]](list) for _ in range(2))
    bandwidths, firsts = [], itertools.count(100)  # No cache may hold a prompt's start.
    for _ in range(rounds):
        for ((name, batch), start), length in itertools.product(engines.items(), LENGTHS):
            time.sleep(0.3)  # A peer's threads spin for a while.
            prompts = [list(range(x, x + length)) for x in itertools.islice(firsts, batch)]
            prompt, *steps = step_times(start(), prompts)
            reading[name, batch, length].append(prompt)
            writing[name, batch, length] += steps
        bandwidths.append(read_bandwidth(THREADS))
    titles = (f"{phase} {length}" for phase in ("prefill", "decode") for length in LENGTHS)
    print(f"{'tokens a second':20}texts" + "".join(f"{title:>13}" for title in titles))
    for name, batch in engines:
        rates = [length / statistics.median(reading[name, batch, length]) for length in LENGTHS]
        rates += [1 / statistics.median(writing[name, batch, length]) for length in LENGTHS]
        print(f"{name:20}{batch:5}" + "".join(f"{batch * rate:13.1f}" for rate in rates))
    if ("kiln", 1) in engines:
        streamed = 4 * parameters / statistics.median(writing["kiln", 1, LENGTHS[0]]) / 1e9
        most = statistics.median(bandwidths)
        print(f"f32 weights stream at {streamed:.1f} GB/s: {streamed / most:.0%} of {most:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decode", description=__doc__)
    parser.add_argument("engines", nargs="*", help=f"any of {', '.join(ENGINES)}")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="numbers of texts")
    parser.add_argument("--accuracy", type=Path, nargs="?", const=TEXT, metavar="TEXT")
    parser.add_argument("--keep", type=Path, help="a folder in which built files are reused")
    options = parser.parse_args()
    for unknown in set(options.engines) - ENGINES.keys():
        parser.error(f"unknown engine: {unknown}")
    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    with tempfile.TemporaryDirectory(prefix="kiln-bench-") as temporary:
        folder, names = options.keep or Path(temporary), options.engines or ENGINES
        engines = {
            (name, batch): ENGINES[name](model, folder / name, batch)
            for name, batch in itertools.product(names, options.batch)
        }
        if options.rounds:
            report(engines, options.rounds, model.num_parameters())
        if options.accuracy:
            least = {name: engines[name, min(options.batch)] for name in names}
            report_accuracy(least, model, options.accuracy)


if __name__ == "__main__":
    main()
