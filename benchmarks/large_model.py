"""A 3B Llama of random bf16 weights: the compile's peak memory, and how fast it streams them."""

import argparse
import json
import mmap
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import torchkiln
from benchmarks.limits import read_bandwidth
from torchkiln.runtime.module import generator_of

THREADS = 2
SIZES = {"hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 128256}
HEADS = {"num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True}


def write_checkpoint(folder: Path, layers: int) -> None:
    """Writes a file for each weight, so that it never holds them all."""
    config = transformers.LlamaConfig(**SIZES, **HEADS, num_hidden_layers=layers, dtype="bfloat16")
    config.architectures = ["LlamaForCausalLM"]
    with torch.device("meta"):
        shapes = {k: x.shape for k, x in transformers.LlamaForCausalLM(config).named_parameters()}
    config.save_pretrained(folder)
    drawn = (torch.randn(1 << 24) / 50).bfloat16()  # Drawing them all would take minutes.
    for number, (name, shape) in enumerate(shapes.items()):
        values = drawn[number : -number or None].repeat(shape.numel() // (1 << 23) + 1)
        weight = values[: shape.numel()].view(shape) + (len(shape) == 1)
        save_file({name: weight}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _resident_bytes(pid: int) -> int:
    """Of a process and all that it started."""
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
        lists = (x.read_text() for x in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(_resident_bytes(int(x)) for x in " ".join(lists).split())
    except OSError:
        return 0


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large_model", description=__doc__)
    parser.add_argument("folder", type=Path, help="with room for 30 GB; its files are reused")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    source, file = options.folder / "checkpoint", options.folder / "model.vmfb"
    if not source.exists():
        write_checkpoint(source, options.layers)
    if not file.exists():
        command = [sys.executable, "-m", "torchkiln", "compile", f"hf:{source}", "-o", str(file)]
        command += ["--task", "generate", "--weights", str(file.with_suffix(".weights")), *flags]
        started, peak = time.perf_counter(), 0
        with subprocess.Popen(command) as compiler:
            while compiler.poll() is None:
                peak = max(peak, _resident_bytes(compiler.pid))
                time.sleep(0.1)
        size, seconds = (
            sum(x.stat().st_size for x in source.iterdir()),
            time.perf_counter() - started,
        )
        print(
            f"a checkpoint of {size / 1e9:.1f} GB: {seconds:.0f} s, a peak of {peak / 1e9:.1f} GB"
        )
    module, rates, limits = torchkiln.load(file, THREADS, check_weights=False), [], []
    cache, tokens = generator_of(module).cache, list(range(16))
    for _ in range(options.rounds):
        for _ in range(6):
            started = time.perf_counter()
            tokens.append(int(cache.logits(tokens).argmax()))
            rates.append(1 / (time.perf_counter() - started))
        limits.append(read_bandwidth(THREADS))
    rate, most = statistics.median(rates), statistics.median(limits)
    streamed = rate * module.info["weights"]["size"] / 1e9
    print(f"{rate:.2f} tokens/s: {streamed:.1f} GB/s, {streamed / most:.0%} of {most:.1f}")


if __name__ == "__main__":
    main()
