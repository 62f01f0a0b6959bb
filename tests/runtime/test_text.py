"""From tokens to text and back, and from audio files to samples, as transformers has them."""

import functools
import io
import random
import struct

import av
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support.checkpoints import TEMPLATE, small_model, small_whisper

import torchkiln
from torchkiln.common.generation import Generation, Settings, Speech
from torchkiln.frontend.huggingface.generation import checkpoint
from torchkiln.frontend.huggingface.tokenizer import tokenizer_json
from torchkiln.frontend.sources.source import Source
from torchkiln.frontend.tasks import job_for
from torchkiln.runtime.generation.audio import read_audio
from torchkiln.runtime.generation.chat import Chat
from torchkiln.runtime.generation.decode_loop import Token
from torchkiln.runtime.generation.generate import until_stopped
from torchkiln.runtime.generation.reply import Reply
from torchkiln.runtime.generation.scheduler import Job, Scheduler
from torchkiln.runtime.generation.speech import in_language
from torchkiln.runtime.generation.text import Text
from torchkiln.runtime.generation.tools import calls_in, text_before_calls
from torchkiln.runtime.generation.transcript import Transcript

WORDS = ["▁list", "▁next", "▁harbour", "▁railings", "▁", ".", "▁'", "▁n", "'", "t", "s", "▁user"]


def tokenizer_of_pieces(**options):
    """Of SentencePiece's kind: a word starts with ▁, and anything unknown is spelt in bytes."""
    words = ["<unk>", "<s>", "</s>", "<|end|>", *WORDS, *(f"<0x{x:02X}>" for x in range(256))]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in words], 0, True))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    made.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    made.add_special_tokens(words[:4])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, chat_template=TEMPLATE, **options
    )


def text_for(tokenizer):
    generation = Generation(99, 99, 999, Settings(), **checkpoint.tokenizer_fields(tokenizer))
    return Text(tokenizer_json(tokenizer).encode, generation)


TOKENIZER = tokenizer_of_pieces()


def reply_of(tokens, text, stop=(), prompt=()):
    transcript = functools.partial(Transcript, text, prompt, stop)
    job = Job(until_stopped((Token(x) for x in tokens), transcript), 1)
    job.advance(None)
    job.finish_reason = "stop"
    return Reply(job, Scheduler(None), transcript, len(prompt))


def reply(tokens, stop=(), prompt=""):
    ids = (TOKENIZER.convert_tokens_to_ids(x.split()) for x in (tokens, prompt))
    return reply_of(next(ids), text_for(TOKENIZER), stop, next(ids))


def test_a_stray_byte():
    assert reply("▁list <0x0A> <0xC3> ▁next").text == "list\ufffd\ufffd next"


@pytest.mark.parametrize("cleans", [False, True])
def test_any_tokens_stream_as_transformers_decodes_them(cleans):
    tokenizer, chance = tokenizer_of_pieces(clean_up_tokenization_spaces=cleans), random.Random(0)
    text, bytes = text_for(tokenizer), ["<0x0A>", "<0xC3>", "<0xA9>", "<0x20>"]
    choices = tokenizer.convert_tokens_to_ids([*WORDS, *bytes, "<s>"])
    for _ in range(2000):
        tokens = chance.choices(choices, k=8)
        assert reply_of(tokens, text).text == tokenizer.decode(tokens, True)


@pytest.mark.parametrize(
    ("tokens", "stop", "text", "count"),
    [
        ("▁list <|end|> ▁next", "<|end|>", "list", 2),
        ("▁list . <s> ▁user ▁next", ".<s> user", "list", 4),
        ("▁harbour ▁next", " harbour", "", 1),
        ("▁list <0x0A> ▁next", "\n", "list", 2),
    ],
)
def test_stops(tokens, stop, text, count):
    stopped = reply(tokens, [stop])
    assert (stopped.text, len(stopped.tokens)) == (text, count)


def test_a_plain_prompt_and_its_reply_join():
    assert reply("▁harbour s", prompt="<s> ▁next").text == " harbours"
    assert reply("s ▁harbour", prompt="▁list").text == "s harbour"


def test_a_message_that_spells_a_special_token_changes_nothing_else():
    def encoded(content):
        return text_for(TOKENIZER).encode_chat(Chat([{"role": "user", "content": content}]))

    spelt, usual = encoded("list <s> next"), encoded("list <x> next")
    spelt, usual = (" ".join(TOKENIZER.convert_ids_to_tokens(x)) for x in (spelt, usual))
    assert spelt == usual.replace("<0x78>", "s")


@pytest.mark.parametrize(
    "text",
    [
        'Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": {"name": 1}}}\n</tool_call>',
        'Sure. [TOOL_CALLS] [{"name": "add", "arguments": {"a": {"name": 1}}}]',
        'Sure.{"name": "add", "parameters": {"a": {"name": 1}}} {"name": "other", "arguments": {}}',
    ],
)
def test_tool_calls_as_several_models_spell_them(text):
    function = {"name": "add", "arguments": {"a": {"name": 1}}}
    assert calls_in(text, ["add"]) == [{"type": "function", "function": function}]
    assert text_before_calls(text, ["add"]) == "Sure."
    assert calls_in(text[: text.index("1")], ["add"]) == []


def test_a_language_by_its_code_or_its_name():
    tokenizer = tokenizer_of_pieces()
    tokenizer.add_tokens(names := ["<|en|>", "<|de|>", "<|transcribe|>"], special_tokens=True)
    english, german, task = tokenizer.convert_tokens_to_ids(names)
    speech = Speech(16000, 160, 3000, 2, [1, None], [english, german], 300, None, {"german": "de"})
    for name in ("de", "German", "<|de|>"):
        assert in_language(speech, name, text_for(tokenizer)).opening == [1, german, task]
    with pytest.raises(torchkiln.KilnError, match="does not know the language 'germn'"):
        in_language(speech, "germn", text_for(tokenizer))


def test_a_tokenizer_that_is_written_in_python_gets_a_notice(tmp_path, caplog):
    small_model("t5").save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert job_for(Source(f"hf:{tmp_path}"), "generate").generator.tokenizer is None
    assert "tokenizer is written in Python" in caplog.text


def test_a_setting_that_is_not_applied_is_refused():
    model = small_model("llama")
    model.generation_config.guidance_scale = 2.0
    with pytest.raises(torchkiln.KilnError, match="cannot apply the checkpoint's guidance_scale"):
        torchkiln.compile(model, task="generate")


def test_a_whisper_fine_tune_with_only_forced_tokens_and_a_limit_for_each_window(tmp_path):
    model = small_whisper(forced_decoder_ids=[[1, 52], [2, 53], [3, 55]], max_new_tokens=6)
    model.save_pretrained(tmp_path)
    module, extractor = (
        torchkiln.compile(f"hf:{tmp_path}", task="generate"),
        transformers.WhisperFeatureExtractor(),
    )
    samples = np.random.default_rng(0).normal(0, 0.1, 70 * 16000).astype(np.float32)
    whole = {"truncation": False, "padding": "longest", "return_tensors": "pt"}
    heard = extractor(samples, sampling_rate=16000, **whole).input_features
    model.generation_config.no_timestamps_token_id = 55
    with torch.no_grad():
        (expected,) = model.generate(heard, return_timestamps=True).tolist()
    assert module.generate(samples).tokens == expected
    assert len(expected) > 6


def mp3(rate):
    """A second of a tone."""
    tone = (np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2).astype(np.float32)
    with av.open(file := io.BytesIO(), "w", "mp3") as media:
        stream = media.add_stream("mp3", rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone[None], "fltp", "mono")
        frame.sample_rate = rate
        media.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def wav_with_a_latin_1_title():
    def chunk(name, content):
        return name + struct.pack("<I", len(content)) + content

    tone = (np.sin(2 * np.pi * 440 * np.arange(16000) / 16000) * 9999).astype("<i2").tobytes()
    form = chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, 16000, 32000, 2, 16))
    title = chunk(b"LIST", b"INFO" + chunk(b"INAM", "Cafés\0".encode("latin-1")))
    return chunk(b"RIFF", b"WAVE" + form + title + chunk(b"data", tone))


@pytest.mark.parametrize(
    ("make", "seconds"),
    [
        (lambda: mp3(16000) + mp3(48000), 2),
        (lambda: mp3(16000) + random.Random(0).randbytes(300), 1),
        (wav_with_a_latin_1_title, 1),
    ],
    ids=["two rates", "junk", "title"],
)
def test_audio_as_people_have_it(make, seconds, tmp_path):
    (tmp_path / "a").write_bytes(make())
    samples = read_audio(tmp_path / "a", 16000)
    assert samples.size / 16000 == pytest.approx(seconds, abs=0.25)
    for part in (samples[4000:12000], samples[-12000:-4000]):
        assert 2 * np.abs(np.fft.rfft(part)).argmax() == 440
