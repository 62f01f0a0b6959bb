import pytest
import torch
import transformers

import torchkiln
from examples.generate import MODEL, compile_decoder, generate


def eager_tokens(model, prompt, count):
    settings = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    return model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()


def test_a_small_decoder_until_its_cache_is_full(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 512}
    config = transformers.LlamaConfig(
        **sizes,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.3,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    compile_decoder(model, 24, weights="w.safetensors").save(tmp_path / "m.vmfb")
    module, prompt = torchkiln.load(tmp_path / "m.vmfb"), [5, 9, 300]
    assert list(generate(module, prompt, 22)) == eager_tokens(model, prompt, 22)
    with pytest.raises(torchkiln.KilnError, match="size 25; expected from 1 to 24"):
        list(generate(module, prompt, 23))
    # Both entry points, and both uses of the tied embedding, share one copy.
    assert (tmp_path / "w.safetensors").stat().st_size < 1.1 * 4 * model.num_parameters()


@pytest.mark.slow
def test_smollm2_generates_eagers_tokens():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)(
        "The three primary colours are"
    ).input_ids
    assert list(generate(compile_decoder(model), prompt, 32)) == eager_tokens(model, prompt, 32)
