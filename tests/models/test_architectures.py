"""Small random configurations of real architectures, unmodified, at several sizes."""

import pytest
import torch
import transformers
from support.helpers import assert_close, assert_matches, check, randomized, slow
from torch.export import Dim

from torchkiln.common.options import Options
from torchkiln.driver.compile import compile_sources
from torchkiln.frontend.huggingface.examples import source_for

LAYERS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT = {**LAYERS, "vocab_size": 99}
DECODER = {**TEXT, "num_key_value_heads": 2}
IMAGE = {**LAYERS, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
SEQ2SEQ = {"d_model": 32} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
SPECIAL_TOKENS = dict.fromkeys(
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1
)
BACKBONE = transformers.ResNetConfig(embedding_size=8, out_features=["stage2"], **STAGES)

QUICK = {
    "BertModel": TEXT,
    "ResNetForImageClassification": {"embedding_size": 8, "image_size": 32, **STAGES},
}
OTHERS = {
    "LlamaForCausalLM": DECODER,
    "ConvNextForImageClassification": {"num_stages": 2, "image_size": 32, **STAGES},
    "T5ForConditionalGeneration": {
        "vocab_size": 99,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 1,
        "num_heads": 4,
    },
    "GPT2LMHeadModel": {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "Qwen3ForCausalLM": {**DECODER, "head_dim": 8},
    "ViTForImageClassification": IMAGE,
    "Dinov2Model": IMAGE,
    "MobileNetV2ForImageClassification": {
        "depth_multiplier": 0.25,
        "image_size": 64,
        "initializer_range": 0.3,
    },
    "Swin2SRForImageSuperResolution": {
        "image_size": 16,
        "embed_dim": 16,
        "depths": [2],
        "num_heads": [2],
        "window_size": 4,
    },
    "WhisperForConditionalGeneration": {
        "vocab_size": 99,
        "max_source_positions": 20,
        **SEQ2SEQ,
        **SPECIAL_TOKENS,
    },
    "Wav2Vec2ForCTC": {
        **LAYERS,
        "conv_dim": [16] * 7,
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 2,
    },
    "DetrForObjectDetection": {
        "backbone_config": BACKBONE,
        "num_queries": 5,
        "image_size": 32,
        **SEQ2SEQ,
    },
    # Relatives that nothing was written for.
    "RobertaModel": TEXT,
    "DistilBertModel": {"vocab_size": 99, "dim": 32, "n_layers": 1, "n_heads": 4, "hidden_dim": 48},
    "MistralForCausalLM": DECODER,
    "Gemma2ForCausalLM": {**DECODER, "head_dim": 8},
    "BartModel": {"vocab_size": 99, **SEQ2SEQ},
    "SwinModel": {
        "image_size": 32,
        "embed_dim": 16,
        "depths": [2, 1],
        "num_heads": [2, 2],
        "window_size": 4,
    },
    "SegformerForSemanticSegmentation": {"image_size": 64, "depths": [1] * 4},
    "EfficientNetModel": {
        "image_size": 64,
        "width_coefficient": 0.25,
        "depth_coefficient": 0.3,
        "hidden_dim": 320,
    },
}


def small(name):
    kind = getattr(transformers, name)
    return randomized(kind(kind.config_class(**(QUICK | OTHERS)[name])))


def eager(model, inputs):
    outputs = model(**inputs).items()
    return {name: value for name, value in outputs if not isinstance(value, transformers.Cache)}


def resized(source, batch, longer):
    def fit(name, tensor):
        length = tensor.shape[1] + longer if 1 in source.dynamic_shapes[name] else tensor.shape[1]
        return tensor[torch.arange(batch) % len(tensor)][:, torch.arange(length) % tensor.shape[1]]

    return {name: fit(name, tensor) for name, tensor in source.kwargs.items()}


@pytest.mark.parametrize("name", [*QUICK, *map(slow, OTHERS)])
def test_architecture(name):
    source = source_for(small(name))
    module = compile_sources({"main": source}, Options())
    for batch, longer in ((1, -5), (2, 0), (5, 411 if "Wav" in name else 43)):
        inputs = resized(source, batch, longer)
        with torch.no_grad():
            assert_close(module(**inputs), eager(source.model, inputs))
    if "input_ids" in source.kwargs:
        inputs = {name: tensor[:1, :1] for name, tensor in source.kwargs.items()}
        with torch.no_grad():
            assert_close(module(**inputs), eager(source.model, inputs))
    assert module.info["verification"]["calls"] >= 4  # Two draws, and smaller and larger sizes.


@pytest.mark.slow
def test_lstm():
    model = torch.nn.LSTM(6, 20, num_layers=2, bidirectional=True, batch_first=True)
    module = check(model, torch.randn(2, 7, 6), dynamic=({0: Dim("batch")},))
    for batch in (1, 9):
        assert_matches(module, model, torch.randn(batch, 7, 6))
