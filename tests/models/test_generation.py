"""Greedy generation gives transformers' tokens."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import greedy, small_model
from support.helpers import assert_close

import torchkiln
from torchkiln.common import spilling
from torchkiln.runtime.generation.audio import read_audio
from torchkiln.runtime.module import generator_of

PROMPT = list(range(5, 25))
SPEECH = (
    "The train left the station early in the morning. It crossed a wide river, and then climbed "
    "slowly into the hills. Most of the people were asleep, but a small boy watched the fields go "
    "by. At noon they stopped in a village to take on water. A woman was selling bread and apples "
    "on the platform. Later the sky grew dark, and it began to rain. The driver had to slow down, "
    "because there were sheep on the line. When they reached the coast, the storm had passed. "
    "Everyone picked up their bags and walked down to the harbor. The boat was already waiting for "
    "them, and it sailed before the end of the day."
)
OTHERS = "gemma2 gemma3_text phi gpt_oss gpt2 gptj gpt_neox opt bloom falcon bart marian"


@pytest.mark.parametrize(
    "kind",
    ["qwen3", "gemma", "phi3", "mixtral", "t5"]
    + [pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS.split()],
)
def test_small_models(kind):
    model = small_model(kind)
    module = torchkiln.compile(model, task="generate")
    for prompt in (PROMPT, PROMPT[:1], PROMPT * 27):  # The last takes two chunks.
        assert module.generate(prompt, 20).tokens == greedy(model, prompt, 20)


@pytest.mark.parametrize(
    "kind",
    ["gemma2", "mixtral"]
    + [pytest.param(x, marks=pytest.mark.slow) for x in [*OTHERS.split()[1:], "t5"]],
)
def test_small_models_in_batches(kind):
    model, prompts = small_model(kind), [PROMPT, PROMPT[:1], PROMPT * 27, [*PROMPT, 3]]
    module = torchkiln.compile(model, task="generate", batch=3)
    replies = module.generate_many(prompts, 20)
    assert [x.tokens for x in replies] == [greedy(model, x, 20) for x in prompts]
    if kind == "gemma2":  # Its first layer has a window, and its second has none.
        rows = sorted({state["shape"][0] for state in module.info["state"]})
        assert rows == [1 + 3 * (8 + 1) + 512, 1 + 3 * 700]


def test_a_checkpoint_that_asks_for_beams_gets_them():
    model = small_model("bart")
    vars(model.generation_config).update(num_beams=3, no_repeat_ngram_size=3, length_penalty=2.0)
    module = torchkiln.compile(model, task="generate", context=64)
    for prompt in (PROMPT, PROMPT[:3]):
        assert module.generate(prompt, 20).tokens == greedy(model, prompt, 20)
    assert greedy(model, PROMPT, 20) != greedy(model, PROMPT, 20, num_beams=1)


def test_a_16_bit_checkpoint_stays_so_and_gives_its_results_in_f32(tmp_path, monkeypatch):
    monkeypatch.setattr(spilling, "LEAST_MODEL_BYTES", 0)
    monkeypatch.setattr(spilling, "_LEAST_ARRAY_BYTES", 4096)
    small_model("gemma").bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    module = torchkiln.compile(f"hf:{tmp_path}", task="generate", weights="w.safetensors")
    assert module.generate(PROMPT, 20).tokens == greedy(model, PROMPT, 20)
    module.save(tmp_path / "m.vmfb")
    assert (tmp_path / "w.safetensors").stat().st_size < 1.2 * 2 * model.num_parameters()


def test_each_layer_of_a_step_takes_seven_dispatches_and_weights_are_stored_once(tmp_path):
    counts = []
    for layers in (2, 4):
        model = small_model("llama", num_hidden_layers=layers)
        module = torchkiln.compile(model, task="generate", weights="w.safetensors", verify=False)
        counts.append(module.info["entry_points"]["decode"]["dispatches"])
    assert (counts[1] - counts[0]) // 2 == 7
    module.save(tmp_path / "m.vmfb")
    # Both entry points, and both uses of the tied embedding, share one copy.
    assert (tmp_path / "w.safetensors").stat().st_size < 1.1 * 4 * model.num_parameters()


def test_quantized_weights_come_with_a_cache_in_bf16():
    model = small_model("t5")
    module = torchkiln.compile(model, task="generate", quantize="int8-weights", verify=False)
    assert {state["dtype"] for state in module.info["state"]} == {"bf16"}
    source, tokens = torch.tensor([PROMPT]), [0, *PROMPT]
    logits = [generator_of(module).cache.logits(tokens[:n], source.numpy()) for n in (9, 10, 11)]
    with torch.no_grad():
        expected = model(source, decoder_input_ids=torch.tensor([tokens])).logits[0, 8:11]
    assert_close(torch.tensor(np.stack(logits)), expected, 5e-2)


def test_a_model_with_another_kind_of_cache_is_refused():
    with pytest.raises(torchkiln.KilnError, match="MambaForCausalLM to generate: its cache has"):
        torchkiln.compile(small_model("mamba"), task="generate")


def test_rotary_frequencies_that_would_change_limit_the_context():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = small_model("llama", rope_parameters=rope, max_position_embeddings=40)
    with pytest.raises(torchkiln.KilnError, match="at most 40 tokens"):
        torchkiln.compile(model, task="generate", context=41)


def test_transformers_own_export_with_a_static_cache():
    from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

    model = small_model("llama")
    expected = greedy(model, PROMPT[:1], 6)
    model.generation_config.cache_implementation = "static"
    model.generation_config.cache_config = {"batch_size": 1, "max_cache_len": 16}
    example = {"input_ids": torch.tensor([[1]]), "cache_position": torch.tensor([0])}
    with pytest.raises(torchkiln.KilnError, match="Export with strict=True"):
        exportable = TorchExportableModuleForDecoderOnlyLM(model)
        torchkiln.compile(exportable.export(**example, strict=False))
    module = torchkiln.compile(TorchExportableModuleForDecoderOnlyLM(model).export(**example))
    tokens = PROMPT[:1]
    for position in range(6):
        tokens.append(int(module(input_ids=[tokens[-1:]], cache_position=[position]).argmax()))
    assert tokens[1:] == expected


@pytest.mark.parametrize(
    "target", [pytest.param(x, marks=pytest.mark.slow) for x in ("cuda", "metal", "vulkan")]
)
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_it_compiles_for_each_gpu(kind, target):
    info = torchkiln.compile(small_model(kind), task="generate", target=target).info
    assert info["verification"].get("error", info["verification"].get("stand_in_error")) < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google/flan-t5-small"]
)
def test_pretrained_models(name):
    head = "Seq2SeqLM" if "t5" in name else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    module = torchkiln.compile(f"hf:{name}", task="generate")
    for text in ("The three primary colours are", "Translate to German: A café. " * 70):
        reply, expected = module.generate(text, 32), greedy(model, tokenizer(text).input_ids, 32)
        assert reply.tokens == expected
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.slow
def test_a_pretrained_summarizer_gets_its_beams():
    name = "facebook/bart-large-cnn"
    reply = torchkiln.compile(f"hf:{name}", task="generate").generate(SPEECH)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(SPEECH, return_tensors="pt").input_ids
    assert model.generation_config.num_beams == 4
    assert reply.tokens == model.generate(ids)[0, 1:].tolist()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("flite"), reason="it needs flite, to make speech")
def test_whisper_within_one_window_and_past_it(tmp_path):
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype="float32")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    module = torchkiln.compile(f"hf:{name}", task="generate")
    for text in (SPEECH[: SPEECH.index(".")], SPEECH):
        subprocess.run(["flite", "-voice", "slt", "-t", text, "-o", tmp_path / "a.wav"], check=True)
        samples = read_audio(tmp_path / "a.wav", 16000)
        whole = {"truncation": False, "padding": "longest"} if text == SPEECH else {}
        assert (samples.size > 30 * 16000) == bool(whole)
        heard = extractor(samples, sampling_rate=16000, return_tensors="pt", **whole)
        reply = module.generate(samples)
        expected = model.generate(heard.input_features, return_timestamps=bool(whole))
        assert reply.tokens == expected[0].tolist()
        assert text.split()[-1].strip(".") in reply.text.split()[-1]
    start = samples[: 3 * 16000]
    heard = extractor(start, sampling_rate=16000, return_tensors="pt").input_features
    expected = model.generate(heard, language="de", max_new_tokens=12)[0].tolist()
    assert module.generate(start, 12, language="German").tokens == expected
