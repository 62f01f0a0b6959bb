"""Texts a second through `embed`, beside sentence-transformers on each of its back ends.

The peers run under `--python`, an interpreter that has `sentence-transformers[onnx,openvino]`.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

MODEL, THREADS = "sentence-transformers/all-MiniLM-L6-v2", 2
TEXT = Path("/usr/share/common-licenses/GPL-3")  # On every Debian system.
BACKENDS = ("torch", "onnx", "openvino")


def mixed_texts(count: int) -> list[str]:
    """Of 3 to 200 words, with as many in each octave."""
    words, chance = TEXT.read_text("utf-8").split(), random.Random(0)
    lengths = (round(3 * (200 / 3) ** chance.random()) for _ in range(count))
    return [" ".join(words[chance.randrange(len(words) - n) :][:n]) for n in lengths]


def _be_a_peer(backend: str, model: str, count: int) -> None:
    """Embeds once for each line of input, and prints the time and some of the rows."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    encoder, texts = SentenceTransformer(model, device="cpu", backend=backend), mixed_texts(count)
    for _ in sys.stdin:
        started, rows = time.perf_counter(), encoder.encode(texts)
        print(json.dumps([time.perf_counter() - started, rows[::20].tolist()]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--file", help="the model, already compiled with --task embed")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--texts", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", choices=BACKENDS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return _be_a_peer(options.peer, options.model, options.texts)
    import torchkiln

    file, texts = options.file, mixed_texts(options.texts)
    module = (
        torchkiln.load(file) if file else torchkiln.compile(f"hf:{options.model}", task="embed")
    )
    command = [options.python, "-m", "benchmarks.embedding", *sys.argv[1:], "--peer"]
    for backend in options.backends:
        ours, theirs = [], []
        with subprocess.Popen(
            [*command, backend], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer:
            assert peer.stdin and peer.stdout
            for _ in range(options.rounds + 1):  # The first round warms up.
                print(file=peer.stdin, flush=True)
                seconds, expected = json.loads(next(x for x in peer.stdout if x.startswith("[")))
                time.sleep(0.3)  # A peer's threads spin for a while.
                started, rows = time.perf_counter(), module.embed(texts)
                ours.append(len(texts) / (time.perf_counter() - started))
                theirs.append(len(texts) / seconds)
        own, other = statistics.median(ours[1:]), statistics.median(theirs[1:])
        error = np.abs(rows[::20] - expected).max()
        print(
            f"{backend} {other:.0f} texts/s, kiln {own:.0f}: {own / other:.2f}×, error {error:.0e}"
        )


if __name__ == "__main__":
    main()
