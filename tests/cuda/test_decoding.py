"""How many kernels and launches a token takes."""

import pytest
import torch
import transformers
from support import standin
from support.checkpoints import greedy, small_model

import torchkiln

LAYERS = 2


@pytest.mark.parametrize("quantize", [None, "int4-weights", "int8"])
def test_a_token_is_one_graph_with_eight_kernels_a_layer(quantize):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
    config = transformers.LlamaConfig(**sizes, **heads, vocab_size=99, initializer_range=0.2)
    model = transformers.LlamaForCausalLM(config).eval()
    options = {"target": "cuda", "quantize": quantize, "verify": not quantize, "samples": False}
    module = torchkiln.compile(model, task="generate", context=300, **options)
    # A longer text leaves stale keys in the cache, past those of the next, which has no prefill.
    assert len(module.generate(list(range(20)), 6, 0).tokens) == 6
    standin.report()
    tokens, report = module.generate([50], 9, 0).tokens, standin.report()
    if not quantize:
        assert tokens == model.generate(torch.tensor([[50]]), max_new_tokens=9)[0, 1:].tolist()
    assert report["counts"]["cuGraphLaunch"] == 9
    assert "cuLaunchKernel" not in report["counts"]
    names = [x["kernel"] for x in report["launches"]]
    first, second = [i for i, x in enumerate(names) if x.startswith("decode_attention")][:LAYERS]
    assert second - first == 8


def test_batches_and_beams_match_transformers():
    model, prompts = small_model("llama", num_hidden_layers=1), [[5, 9, 200], [7], [8] * 11, [5, 9]]
    options = {"target": "cuda", "verify": False, "samples": False}
    module = torchkiln.compile(model, task="generate", context=32, batch=3, **options)
    replies = module.generate_many(prompts, 5)
    assert [x.tokens for x in replies] == [greedy(model, x, 5) for x in prompts]
    expected = greedy(model, prompts[0], 5, num_beams=3)
    assert module.generate(prompts[0], 5, num_beams=3).tokens == expected
