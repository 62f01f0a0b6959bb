import contextlib
import subprocess
import sys
from typing import NamedTuple

import openai
import pytest
import torch
from support.checkpoints import byte_tokenizer, small_encoder, small_model, small_whisper

import torchkiln


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, shift):
        self.total += x.sum()
        return {"y": x * 2 + shift, "total": self.total.clone(), "is_large": x > 1}


class Server(NamedTuple):
    process: subprocess.Popen
    address: str

    def client(self, key="none"):
        return openai.OpenAI(base_url=f"http://{self.address}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("served"), {"verify": False, "samples": False}

    def save(name, *arguments, **more):
        torchkiln.compile(*arguments, **options, **more).save(folder / f"{name}.vmfb")

    whisper = small_whisper(forced_decoder_ids=[[1, 52], [2, 55]], max_new_tokens=6)
    whisper.generation_config.no_timestamps_token_id = 258
    whisper.generation_config.suppress_tokens = list(range(259, 1557))
    for name, model, batch in (("chat", small_model("llama"), 4), ("speech", whisper, 2)):
        model.save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
        save(name, f"hf:{folder / name}", task="generate", batch=batch)
    save("embed", small_encoder(folder / "embed"), task="embed")
    save("rank", small_encoder(folder / "rank", "ForSequenceClassification"), task="classify")
    example, shapes = (torch.ones(2, 3), torch.tensor([1])), ({0: torch.export.Dim.DYNAMIC}, None)
    save("counter", Counter(), example, None, shapes)
    return {x.stem: x for x in sorted(folder.glob("*.vmfb"))}


@pytest.fixture(scope="session")
def serving(files):
    @contextlib.contextmanager
    def start(*options, **more):
        command = [sys.executable, "-m", "torchkiln", "serve", *files.values(), "--port", "0"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([*command, *options], **pipes, **more) as process:
            try:
                yield Server(process, process.stdout.readline().strip().split("http://")[1])
            finally:
                process.kill()

    return start


@pytest.fixture(scope="session")
def server(serving):
    with serving() as started:
        yield started


@pytest.fixture(scope="session")
def modules(files):
    return {name: torchkiln.load(file) for name, file in files.items()}
