"""`kiln serve` under load: its share of the throughput of Python calls, and a soak test."""

import argparse
import base64
import contextlib
import http.client
import json
import mmap
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import torchkiln
from benchmarks.embedding import mixed_texts

NEW_TOKENS, TEXTS_PER_REQUEST = 48, 16
_GREEDY = {"temperature": 0, "max_tokens": NEW_TOKENS}


@contextlib.contextmanager
def _serving(files: list[Path]) -> Iterator[tuple[int, int]]:
    """Yields the port on this machine, and the process's id."""
    command = [sys.executable, "-m", "torchkiln", "serve", *map(str, files), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield int(process.stdout.readline().rpartition(":")[2]), process.pid
        finally:
            process.terminate()


def _post(port: int, path: str, fields: Any, hangs_up: bool = False) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        link.request("POST", f"/v1/{path}", json.dumps(fields))
        if hangs_up:
            time.sleep(random.random())
            return 0, b""
        response = link.getresponse()
        return response.status, response.read()


def _completion(port: int, file: Path, streams: bool, prompt: str) -> str:
    fields = {"model": file.stem, "prompt": prompt, "stream": streams, **_GREEDY}
    parts = re.findall(rb"^(?:data: )?({.*)", _post(port, "completions", fields)[1], re.MULTILINE)
    return "".join(json.loads(x)["choices"][0]["text"] for x in parts)


def _embeddings(port: int, file: Path, texts: list[str]) -> np.ndarray:
    fields = {"model": file.stem, "input": texts, "encoding_format": "base64"}
    rows = json.loads(_post(port, "embeddings", fields)[1])["data"]
    return np.stack([np.frombuffer(base64.b64decode(x["embedding"]), "<f4") for x in rows])


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def throughput(port: int, chat: Path, embedder: Path, rounds: int) -> None:
    writer, encoder = torchkiln.load(chat), torchkiln.load(embedder)
    texts, batch = mixed_texts(256), writer.info["generation"]["batch"]
    requests = [texts[x : x + TEXTS_PER_REQUEST] for x in range(0, len(texts), TEXTS_PER_REQUEST)]

    def over_http(ask: Callable[[Any], Any], items: list[Any]) -> None:
        with ThreadPoolExecutor(len(items)) as pool:
            list(pool.map(ask, items))

    def written(prompts: list[str]) -> list[str]:
        return [x.text for x in writer.generate_many(prompts, NEW_TOKENS, 0)]

    shares: dict[str, list[float]] = {"whole": [], "streamed": [], "embeddings": []}
    for turn in range(rounds + 1):  # The first round warms up.
        for name, streams in (("whole", False), ("streamed", True)):
            prompts = [f"{turn}{name}{x}. {texts[x][:60]}" for x in range(2 * batch)]
            served = partial(over_http, partial(_completion, port, chat, streams), prompts)
            shares[name].append(_seconds(partial(written, prompts)) / _seconds(served))
        served = partial(over_http, partial(_embeddings, port, embedder), requests)
        shares["embeddings"].append(_seconds(partial(encoder.embed, texts)) / _seconds(served))
    for name, found in shares.items():
        print(f"{name}: {statistics.median(found[1:]):.0%} of the throughput of Python calls")


def soak(port: int, pid: int, chat: Path, embedder: Path, clients: int, seconds: float) -> None:
    texts = mixed_texts(48)
    prompts = [x[:80] for x in texts]
    replies = [x.text for x in torchkiln.load(chat).generate_many(prompts, NEW_TOKENS, 0)]
    rows, end = torchkiln.load(embedder).embed(texts), time.monotonic() + seconds
    bad: list[Any] = [
        [],
        {"prompt": 7},
        {"prompt": "a", "max_tokens": 1 << 30},
        {"prompt": "a", "x": 1},
    ]

    def request(kind: str, n: int) -> bool:
        if kind == "embeddings":
            return np.allclose(
                _embeddings(port, embedder, texts[n : n + 3]), rows[n : n + 3], 0, 1e-5
            )
        if kind == "bad":
            fields = bad[n % len(bad)]
            return _post(port, "completions", fields and {"model": chat.stem, **fields})[0] == 400
        if kind == "hung up":
            fields = {"model": chat.stem, "prompt": prompts[n], "max_tokens": 400, "stream": n < 24}
            return _post(port, "completions", fields, hangs_up=True)[0] == 0
        return _completion(port, chat, kind == "streamed", prompts[n]) == replies[n]

    def client(seed: int) -> Counter[tuple[str, bool]]:
        chance, counts = random.Random(seed), Counter[tuple[str, bool]]()
        while time.monotonic() < end:
            kind = chance.choice(["whole", "streamed", "embeddings", "hung up", "bad"])
            counts[kind, request(kind, chance.randrange(len(texts)))] += 1
        return counts

    with ThreadPoolExecutor(clients) as pool:
        results, sizes = pool.map(client, range(clients)), []
        for _ in range(10):
            time.sleep(seconds / 10)
            sizes.append(
                int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20
            )
        total = sum(results, Counter[tuple[str, bool]]())
    print("resident MiB, after each tenth:", *sizes)
    for (kind, is_right), count in sorted(total.items()):
        print(f"{kind}: {count} {'right' if is_right else 'WRONG'}")
    sys.exit(not all(is_right for _, is_right in total))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("chat", type=Path, help="compiled with --task generate --batch 8")
    parser.add_argument("embedder", type=Path, help="compiled with --task embed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=float, metavar="SECONDS")
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    with _serving(files := [options.chat, options.embedder]) as (port, pid):
        if options.soak:
            soak(port, pid, files[0], files[1], options.clients, options.soak)
        throughput(port, files[0], files[1], options.rounds)


if __name__ == "__main__":
    main()
