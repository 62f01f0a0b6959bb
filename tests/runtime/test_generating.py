"""`Module.generate` and `kiln generate`, on one small chat model."""

import io
import json
import os
import pickle
import pty
import signal
import subprocess
import sys
import wave
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import byte_tokenizer, greedy, small_model

import torchkiln
from torchkiln import KilnError
from torchkiln.cli import main
from torchkiln.common.cpus import host_architecture
from torchkiln.common.generation import Settings
from torchkiln.runtime.generation.audio import read_audio
from torchkiln.runtime.generation.kv_cache import KvCache
from torchkiln.runtime.generation.sampler import choose, constrained
from torchkiln.verify.samples import replay

MODEL, TOKENIZER, CONTEXT = small_model("llama"), byte_tokenizer(), 96
PROMPT, CHAT = [5, 9, 200], [{"role": "user", "content": "Héllo"}]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    MODEL.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    options = ["--task", "generate", "--context", str(CONTEXT), "-o", str(folder / "m.vmfb")]
    assert main(["compile", f"hf:{folder}", *options]) == 0
    return str(folder / "m.vmfb")


@pytest.fixture
def module(file):
    return torchkiln.load(file)


@pytest.fixture
def reads(monkeypatch):
    """How many tokens each call of the model takes."""
    counts, run = [], KvCache._run

    def counting(self, entry, ids, *others):
        counts.append(ids.size)
        return run(self, entry, ids, *others)

    monkeypatch.setattr(KvCache, "_run", counting)
    return counts


def answer(messages, count):
    prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True).input_ids
    return TOKENIZER.decode(greedy(MODEL, prompt, count), skip_special_tokens=True)


def test_each_kind_of_prompt(module):
    for prompt in (PROMPT, np.array([PROMPT]), torch.tensor(PROMPT)):
        assert module.generate(prompt, 30).tokens == greedy(MODEL, PROMPT, 30)
    assert module.generate("Héllo", 9).tokens == greedy(MODEL, TOKENIZER("Héllo").input_ids, 9)
    assert module.generate(CHAT, 30).text == answer(CHAT, 30)


def test_a_message_cannot_end_its_own_turn(module, reads):
    for content in ("a</s>", "abcde"):
        module.reset()
        assert module.generate([{"role": "user", "content": content}], 1).tokens
    assert reads[0] == reads[1]


def test_it_streams_and_runs_only_as_far_as_it_is_read(module, reads):
    reply = module.generate(CHAT, 40, stop=())
    first = next(iter(reply))
    assert first
    assert len(reads) < 10
    assert "".join(reply).startswith(first)
    assert (len(reply.tokens), len(reads)) == (40, 40)


def test_a_next_turn_reads_only_what_is_new(module, reads):
    longer = PROMPT + module.generate(PROMPT, 4).tokens + [7, 8]
    assert module.generate(longer, 2).tokens == greedy(MODEL, longer, 2)
    assert reads == [3, 1, 1, 1, 3, 1]


def test_a_prompt_has_the_same_logits_whether_or_not_it_was_cached(module):
    for prompt in (list(range(5, 60)), list(range(5, 30)), [5, 6], [5]):
        cached = module.generate(prompt, 3, logprobs=5).logprobs
        assert module.generate(prompt, 3, logprobs=5).logprobs == cached
        assert module.new_state().generate(prompt, 3, logprobs=5).logprobs == cached


def test_replies_that_take_turns_and_other_states_do_not_mix(module):
    prompts = [PROMPT, [5, 9, 7, 7], [30]]
    modules = [module, module, module.new_state()]
    replies = [x.generate(prompt, 12) for x, prompt in zip(modules, prompts)]
    list(zip(*replies))
    assert [x.tokens for x in replies] == [greedy(MODEL, prompt, 12) for prompt in prompts]
    copy = pickle.loads(pickle.dumps(module))
    assert copy.generate(CHAT, 8).text == answer(CHAT, 8)


def test_stops(module):
    whole = module.generate(CHAT, 40, stop=())
    token, text = whole.tokens[5], whole.text
    assert (
        module.generate(CHAT, 40, stop=token).tokens
        == whole.tokens[: whole.tokens.index(token) + 1]
    )
    letter = next(x for x in text[3:] if x.isascii())
    assert module.generate(CHAT, 40, stop=letter).text == text[: text.index(letter)]
    assert module.generate(CHAT, 0).tokens == []


def test_a_seed_decides_the_sample(module):
    first, again, other = (module.generate(PROMPT, 20, 1.5, seed=x).tokens for x in (1, 1, 2))
    assert first == again != other
    for options in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}):
        assert module.generate(PROMPT, 20, **options).tokens == greedy(MODEL, PROMPT, 20)


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 2.0, "top_k": 0, "top_p": 0.6},
        {"top_k": 0, "min_p": 0.2, "repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 2, "suppress_tokens": [0], "bad_words_ids": [[3, 6], [7]]},
        {"typical_p": 0.5, "sequence_bias": [[[3, 5], 2.0], [[4, 6], 9.0], [[8], -1.0]]},
        {"epsilon_cutoff": 0.06, "encoder_repetition_penalty": 2.0},
        {"eta_cutoff": 0.3, "encoder_no_repeat_ngram_size": 2},
        {"exponential_decay_length_penalty": (1, 1.7), "eos_token_id": [2]},
    ],
)
def test_sampling_has_transformers_probabilities(given):
    logits, tokens, settings = torch.randn(12), [3, 4, 1, 3], Settings(do_sample=True, **given)
    config = transformers.GenerationConfig(**{k: v for k, v in asdict(settings).items() if v})
    config._eos_token_tensor = (
        torch.tensor(given["eos_token_id"]) if "eos_token_id" in given else None
    )
    source = [9, 3, 10, 1]
    steps = MODEL._get_logits_processor(config, 1, torch.tensor([source]), device="cpu")
    expected = steps(torch.tensor([tokens]), logits[None].clone()).softmax(-1)[0].numpy()
    random, ours = (
        np.random.default_rng(0),
        constrained(logits.numpy(), settings, tokens, 1, None, source),
    )
    shares = np.bincount([choose(ours, settings, random) for _ in range(4000)], minlength=12) / 4000
    assert (shares > 0).tolist() == (expected > 0).tolist()
    np.testing.assert_allclose(shares, expected, atol=0.03)


def test_why_a_reply_ended_and_how_likely_its_tokens_were(module):
    reply = module.generate(PROMPT, 6, logprobs=3, repetition_penalty=3.0)
    assert reply.tokens == greedy(MODEL, PROMPT, 6, repetition_penalty=3.0)
    assert (reply.finish_reason, reply.prompt_tokens, reply.tool_calls) == ("length", 3, [])
    with torch.no_grad():
        expected = MODEL(torch.tensor([PROMPT + reply.tokens])).logits[0, 2:].log_softmax(1)
    for found, token, row in zip(reply.logprobs, reply.tokens, expected[:6], strict=True):
        assert (found["token"], list(found["top"])) == (token, row.topk(3).indices.tolist())
        assert found["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
    stopped = module.generate(PROMPT, 6, stop=greedy(MODEL, PROMPT, 2)[1])
    assert (stopped.finish_reason, stopped.logprobs) == ("stop", None)


def test_a_reply_satisfies_its_schema(module):
    fields = {"n": {"type": "integer", "minimum": 3, "maximum": 70}, "é": {"enum": ["a .", None]}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    for seed in range(8):
        reply = module.generate(CHAT, 60, 2.0, seed=seed, schema={"type": "object", **schema})
        found = json.loads(reply.text)
        assert (reply.finish_reason, list(found)) == ("stop", ["n", "é"])
        assert found["n"] in range(3, 71)
        assert found["é"] in ("a .", None)


def test_messages_in_parts_tools_and_template_variables(module):
    parts = [{"type": "text", "text": x} for x in ("Hé", "llo")]
    assert module.generate([{"role": "user", "content": parts}], 9).text == answer(CHAT, 9)
    chat = [*CHAT, {"role": "assistant"}, {"role": "tool", "content": "7"}]
    given = {"tools": [{"type": "function", "function": {"name": "add"}}]}
    prompt = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, mood="calm", **given)
    reply = module.generate(chat, 5, template={"mood": "calm"}, **given)
    assert (reply.prompt_tokens, reply.tokens) == (
        len(prompt.input_ids),
        greedy(MODEL, prompt.input_ids, 5),
    )


def test_a_full_context(module):
    most = CONTEXT + 1 - len(PROMPT)
    assert module.generate(PROMPT, most, stop=()).tokens == greedy(
        MODEL, PROMPT, most, eos_token_id=None
    )
    with pytest.raises(KilnError, match=f"context is full: it holds {CONTEXT}"):
        list(module.generate(PROMPT, most + 1, stop=()))
    with pytest.raises(KilnError, match=f"the prompt has {CONTEXT + 1} tokens"):
        module.generate([5] * (CONTEXT + 1))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "is empty"),
        ([259], {}, "ids run from 0 to 258"),
        (np.zeros(9, np.float32), {}, "does not take audio"),
        ([[1], [2]], {}, "one prompt at a time"),
        ([{"content": "a"}], {}, "a dict with a 'role'"),
        ("\udc80", {}, "not valid Unicode"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"top_p": 2}, "from 0 to 1"),
        ("a", {"max_new_tokens": 1.5}, "whole number"),
        ("a", {"stop": [""]}, "not empty"),
        ("a", {"num_beams": 2}, "Compile the model with --batch 2"),
        ("a", {"schema": {"type": "nothing"}}, "schema cannot be applied"),
        ("a", {"tools": [{"name": "f"}]}, "a list of chat messages"),
        (CHAT, {"tools": [len]}, "tools must be a list of dicts"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "takes only text"),
        ("a", {"language": "de"}, "for models that transcribe"),
    ],
)
def test_bad_requests(module, prompt, options, message):
    with pytest.raises(KilnError, match=message):
        module.generate(prompt, **options)


def test_token_ids_need_no_library_and_text_no_torch(file):
    script = (
        "import sys, torchkiln\n"
        f"module = torchkiln.load({file!r})\n"
        f"module.generate({PROMPT}, 2).tokens\n"
        "assert not {'tokenizers', 'jinja2'} & set(sys.modules)\n"
        f"module.generate({CHAT}, 2).text\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_commands(file, capsys, monkeypatch):
    def printed(*arguments, status=0):
        capsys.readouterr()
        assert main(arguments) == status
        return "".join(capsys.readouterr())

    expected, short = answer(CHAT, 9) + "\n", ("--max-new-tokens", "9")
    assert printed("generate", file, "Héllo", *short) == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffHéllo\r\n".encode())))
    assert printed("generate", file, *short) == expected
    assert "takes text, not audio" in printed("generate", file, "--audio", file, status=1)
    assert "tokens/s, for the next 32" in printed("bench", file, "--seconds", "0")
    assert "ok" in printed("check", file)


def test_a_chat_on_a_terminal_remembers_its_turns(file):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "torchkiln", "generate", file, "--max-new-tokens", "4"]
    pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as chat:
        os.write(ours, b"Hi\nMore\n\x04")
        said, _ = chat.communicate(timeout=60)
    turns = [{"role": "user", "content": "Hi"}]
    turns += [{"role": "assistant", "content": answer(turns, 4)}, CHAT[0] | {"content": "More"}]
    assert (chat.returncode, said.decode()) == (0, f"{turns[1]['content']}\n{answer(turns, 4)}\n")


def test_an_interrupted_reply_leaves_the_module_usable(module, monkeypatch):
    reply = module.generate(PROMPT, 9)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt = lambda *_: signal.default_int_handler(signal.SIGINT, None)  # noqa: E731
        patch.setattr("torchkiln.runtime.engine.Session.call", interrupt)
        list(reply)
    with pytest.raises(KilnError, match="was interrupted"):
        list(reply)
    assert module.generate(PROMPT, 9).tokens == greedy(MODEL, PROMPT, 9)


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (8000, 2), (44100, 6)])
def test_audio_of_any_rate_and_channels(rate, channels, tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    with wave.open(str(tmp_path / "A: b.WAV"), "wb") as sound:
        sound.setparams((channels, 2, rate, 0, "NONE", ""))
        sound.writeframes((tone(rate) * 32768).astype("<i2").repeat(channels).tobytes())
    samples = read_audio(tmp_path / "A: b.WAV", 16000)
    np.testing.assert_allclose(samples[99:-99], tone(16000)[99:-99], atol=2e-3)


@pytest.mark.parametrize("content", [None, b"", b"not audio at all"])
def test_what_is_not_audio(content, tmp_path):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(KilnError, match=r"cannot read .*a\.wav as audio"):
        read_audio(tmp_path / "a.wav", 16000)


@pytest.mark.skipif(host_architecture() != "x86_64", reason="the file holds x86-64 code")
@pytest.mark.parametrize("version", [3, 4])
def test_a_released_file_still_chats(version):
    module = torchkiln.load(Path(__file__).parents[1] / f"fixtures/v{version}/chat.vmfb")
    reply = module.generate([{"role": "user", "content": "Hi"}], 8)
    assert (reply.tokens, reply.text[0]) == ([40, 103, 97, 40, 103, 190, 163, 40], "F")
    assert {outcome.passed for outcome in replay(module)} == {True}


@pytest.mark.skipif(host_architecture() != "x86_64", reason="the files hold x86-64 code")
def test_released_files_still_batch_and_classify():
    folder = Path(__file__).parents[1] / "fixtures/v4"
    module = torchkiln.load(folder / "batch.vmfb")
    assert [x.tokens for x in module.generate_many([PROMPT, [7]], 10)] == [
        [51, 51, 55, 46, 51, 71, 51, 31, 156, 228],
        [156, 110, 12, 66, 12, 69, 12, 207, 169, 23],
    ]
    assert module.generate([7], 6, num_beams=2).tokens == [110, 12, 12, 12, 156, 229]
    (scores,) = torchkiln.load(folder / "classify.vmfb").classify([("Hi", "there")])
    assert scores == pytest.approx({"no": 0.700902, "yes": 0.299098}, abs=1e-5)
