"""The server's limits, its key, its end, and many clients at once."""

import asyncio
import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from torchkiln.cli import main
from torchkiln.runtime.generation.kv_cache import KvCache
from torchkiln.runtime.generation.reply import job_of
from torchkiln.runtime.module import runner_of
from torchkiln.runtime.tasks.batching import Batcher
from torchkiln.serve import admission
from torchkiln.serve.app import app_for
from torchkiln.serve.models import Model

ENDLESS = {"model": "chat", "prompt": "A secret", "max_tokens": 690, "logit_bias": {2: -100}}
# Each worker notes every module that it unpickles.
NOTING = """
import os, torchkiln.runtime.module as module

def dask_setup(worker, own=module._unpickle):
    module._unpickle = lambda *x: print(os.getpid(), file=open("log", "a")) or own(*x)
"""


def status_of(server, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection(server.address)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection.getresponse().status


def test_bad_bodies_and_other_sites(server):
    for body in (
        b"",
        b"{",
        b"\xff",
        b"[]",
        b"[" * 99999,
        b'{"model": "chat", "prompt": "\\ud800"}',
    ):
        for path in ("/v1/completions", "/v1/audio/transcriptions", "/v2/models/counter/infer"):
            assert status_of(server, path, body) == 400
    assert status_of(server, "/v1/embeddings", b"", **{"Content-Length": 1 << 30}) == 413
    assert status_of(server, "/v1/embeddings", iter([bytes(1 << 20)] * 32 + [b" "])) == 413
    assert (status_of(server, "/v1/other"), status_of(server, "/v1/embeddings")) == (404, 405)
    assert status_of(server, "/v1/models", Host="example.org") == 403
    assert status_of(server, "/v1/models", Origin="https://example.org") == 403


def test_a_full_queue_refuses_until_clients_leave(server):
    with contextlib.ExitStack() as stack:
        for _ in range(admission.MOST_REQUESTS):
            waiting = stack.enter_context(
                contextlib.closing(http.client.HTTPConnection(server.address))
            )
            waiting.request("POST", "/v1/completions", b"{", {"Content-Length": 9})
        assert 429 in (status_of(server, "/v1/models") for _ in range(999))
        assert status_of(server, "/health") == 200
    assert 200 in (status_of(server, "/v1/models") for _ in range(999))


def test_other_hosts_need_a_key(files, capsys, monkeypatch):
    monkeypatch.setenv("KILN_API_KEY", " ")
    assert main(["serve", str(files["embed"]), "--host", "0.0.0.0"]) == 1
    assert "Add --api-key" in capsys.readouterr().err


def test_the_key_and_sigterm_and_the_log(serving):
    with serving(env=os.environ | {"KILN_API_KEY": "key"}) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client("kez").models.list()
        assert (status_of(server, "/v2"), status_of(server, "/health")) == (401, 200)
        chunks = server.client("key").completions.create(**ENDLESS, n=8, stream=True)
        server.process.send_signal(signal.SIGTERM)
        assert [x.choices[0].finish_reason for x in chunks].count("length") == 8
        assert (server.process.wait(60), server.process.stdout.read()) == (0, "")


def test_many_clients_get_their_own_replies(server, modules):
    client = server.client()

    def ask(text):
        if len(text) % 4 == 0:
            client.completions.create(**ENDLESS, stream=True).close()
        reply = client.completions.create(model="chat", prompt=text, temperature=0).choices[0]
        return reply.text, client.embeddings.create(model="embed", input=text).data[0].embedding

    texts = [f"{'ab' * (n % 5)} {'c' * n}" for n in range(96)]
    with ThreadPoolExecutor(32) as pool:
        replies, rows = zip(*pool.map(ask, texts))
    assert list(replies) == [modules["chat"].generate(x, 16).text for x in texts]
    np.testing.assert_allclose(rows, modules["embed"].embed(texts), atol=1e-5)


def test_requests_share_steps_and_batches(modules, monkeypatch):
    sizes, step, run = [], KvCache.step, Batcher.run
    monkeypatch.setattr(KvCache, "step", lambda *x: sizes.append(len(x[1])) or step(*x))
    monkeypatch.setattr(Batcher, "run", lambda *x: sizes.append(len(x[1])) or run(*x))
    chat, embed = (Model(x, modules[x].new_state()) for x in ("chat", "embed"))

    async def write():
        with chat.decoding(
            [job_of(chat.module.generate("a", 9, stop=()))], streams=False
        ) as tokens:
            return [x async for x in tokens]

    async def ask():
        await asyncio.gather(write(), write(), write())
        items = runner_of(embed.module, "embed").prepared(["a", "b"])
        faulty = [items[0] | {"input_ids": items[0]["input_ids"] + 999}]
        return await asyncio.gather(
            *map(embed.rows, (items, faulty, items)), return_exceptions=True
        )

    first, failure, last = asyncio.run(ask())
    assert sizes == [3] * 9 + [5, 2, 1, 2]
    assert "out of range" in str(failure)
    np.testing.assert_array_equal(first, last)


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_who_leaves_frees_the_place_at_once(modules, monkeypatch, streams):
    app, steps, step = app_for({"chat": modules["chat"].new_state()}, None), [], KvCache.step

    async def ask():
        loop, messages = asyncio.get_running_loop(), asyncio.Queue()
        messages.put_nowait(
            {"type": "http.request", "body": json.dumps(ENDLESS | {"stream": streams}).encode()}
        )
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
        handling = asyncio.ensure_future(app(scope, messages.get, asyncio.Queue().put))

        async def leave():
            messages.put_nowait({"type": "http.disconnect"})
            await handling

        def stepping(*arguments):
            steps.append(None)
            if len(steps) == 3:
                asyncio.run_coroutine_threadsafe(leave(), loop).result(30)
            return step(*arguments)

        monkeypatch.setattr(KvCache, "step", stepping)
        await handling
        await app.state.models["chat"].call(int)

    asyncio.run(ask())
    assert len(steps) == 3


def test_the_example_embeds_a_dataset_on_a_local_cluster(files, modules, tmp_path):
    texts = [f"Row {'x' * n}" for n in range(60)]
    (tmp_path / "in").mkdir()
    for part in range(6):
        rows = pa.table({"text": [*texts[10 * part :][:10], None]})
        pq.write_table(rows, tmp_path / f"in/{part}.parquet", row_group_size=5)
    (tmp_path / "noting.py").write_text(NOTING)
    script, cores = Path(__file__).parents[2] / "examples/embed_parquet.py", os.cpu_count() // 2
    command = [sys.executable, script, files["embed"], "in", "out", "--cores", str(cores)]
    preload = {"DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(tmp_path / "noting.py")])}
    subprocess.run(command, cwd=tmp_path, env=os.environ | preload, check=True, timeout=300)
    found = pq.read_table(tmp_path / "out")
    assert found["embedding"].is_null() == found["text"].is_null()
    rows = found["embedding"].drop_null().to_pylist()
    np.testing.assert_allclose(rows, modules["embed"].embed(texts), atol=1e-5)
    workers = (tmp_path / "log").read_text().split()
    assert len(workers) == len(set(workers)) == os.cpu_count() // cores
