"""A checkpoint gives its own weights and its own embeddings, or is refused by name."""

import json

import peft
import pytest
import torch
import transformers
from models.test_tasks import CONFIG, IDS, MASK
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.checkpoints import byte_tokenizer, small_model
from support.helpers import assert_close
from torch import nn

import torchkiln
from torchkiln import KilnError
from torchkiln.driver.trace import trace
from torchkiln.frontend.sources.source import Source
from torchkiln.frontend.tasks import job_for

INPUTS = {"input_ids": IDS, "attention_mask": MASK}
TEXTS = ["A short one.", "A longer text, so that the other is padded."]


def outputs(model, task=None, **inputs):
    """Of the model that would be compiled, once tracing has accepted it."""
    sources = job_for(Source(model), task).sources
    trace(sources)
    with torch.no_grad():
        return sources["main"].model(**inputs or INPUTS)


def rewrite_weights(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


def rewrite_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.fixture
def classifier(tmp_path):
    model = transformers.BertForSequenceClassification(CONFIG).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_the_keys_of_a_wrapped_model(classifier, tmp_path, prefix):
    rewrite_weights(tmp_path, lambda weights: {prefix + k: x for k, x in weights.items()})
    assert_close(outputs(f"hf:{tmp_path}")["logits"], classifier(**INPUTS).logits)


def test_missing_weights_are_named_unless_the_task_leaves_them_unused(classifier, tmp_path):
    rewrite_weights(tmp_path, lambda own: {k: x for k, x in own.items() if "classifier" not in k})
    for task in (None, "classify"):
        with pytest.raises(KilnError, match=r"lacks classifier\.weight, classifier\.bias"):
            torchkiln.compile(f"hf:{tmp_path}", task=task)
    assert_close(outputs(f"hf:{tmp_path}", "features"), dict(classifier.bert(**INPUTS)))
    rewrite_weights(tmp_path, lambda weights: {f"net.{k}": x for k, x in weights.items()})
    with pytest.raises(KilnError, match=r"lacks bert\.embeddings.* and \d+ more"):
        torchkiln.compile(f"hf:{tmp_path}", task="features")


def test_a_pooler_that_was_never_trained_is_left_out(tmp_path):
    transformers.BertModel(CONFIG, add_pooling_layer=False).save_pretrained(tmp_path)
    assert list(outputs(f"hf:{tmp_path}")) == ["last_hidden_state"]


def test_adapters_are_merged(classifier, tmp_path):
    base = transformers.BertForSequenceClassification.from_pretrained(tmp_path)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    adapted = peft.get_peft_model(base, config).eval().requires_grad_(False)
    adapted.classifier.modules_to_save["default"].bias += 1
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted(**INPUTS).logits
    assert not torch.allclose(expected, classifier(**INPUTS).logits + 1, atol=1e-2)
    assert_close(torchkiln.compile(adapted, task="classify")(**INPUTS)["logits"], expected)
    assert torch.equal(adapted(**INPUTS).logits, expected)
    assert_close(outputs(f"hf:{tmp_path / 'adapter'}", "classify")["logits"], expected)
    # The adapter brings the head that this base lacks.
    classifier.bert.save_pretrained(tmp_path)
    assert_close(outputs(f"hf:{tmp_path / 'adapter'}", "classify")["logits"], expected)


@pytest.mark.parametrize("task", [None, "generate", "embed"])
def test_a_model_on_the_meta_device(task):
    with torch.device("meta"):
        model = small_model("llama")
    with pytest.raises(KilnError, match="on the meta device and has no values"):
        torchkiln.compile(model, None if task else (IDS,), task=task)


def sentence_repository(folder, *layers, pooling="mean", dtype=torch.float32, **options):
    small_model("llama").model.to(dtype).save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    parts = [modules.Transformer(str(folder / "base")), modules.Pooling(64, pooling), *layers]
    model = SentenceTransformer(modules=parts, device="cpu", **options)
    model.save(str(folder), create_model_card=False, safe_serialization=not options)
    return model


def assert_embeds_alike(folder, model, task="embed", side="right"):
    model.tokenizer.padding_side = side
    inputs = {name: model.preprocess(TEXTS)[name] for name in ("input_ids", "attention_mask")}
    found = outputs(f"hf:{folder}", task, **inputs)["sentence_embedding"]
    assert_close(found, model.encode(TEXTS, convert_to_tensor=True))


def test_residual_dense_layers_and_left_padding(tmp_path):
    layers = modules.Dense(128, 128, use_residual=True), modules.Dense(128, 9, use_residual=True)
    model = sentence_repository(tmp_path, *layers, pooling=("weightedmean", "lasttoken"))
    assert_embeds_alike(tmp_path, model, side="left")


def test_truncation_a_pickled_dense_layer_and_a_config_that_names_a_head(tmp_path):
    layers = modules.Dense(64, 32, activation_function=nn.PReLU(init=-2)), modules.Normalize()
    model = sentence_repository(tmp_path, *layers, truncate_dim=8)
    assert (tmp_path / "2_Dense/pytorch_model.bin").exists()
    rewrite_json(tmp_path / "config.json", architectures=["LlamaForCausalLM"])
    assert_embeds_alike(tmp_path, model, task=None)


def test_the_last_token_of_a_long_text_in_bf16(tmp_path):
    sentence_repository(tmp_path, pooling="lasttoken", dtype=torch.bfloat16)
    model, ids = transformers.AutoModel.from_pretrained(tmp_path), torch.randint(259, (1, 301))
    found = outputs(model, "embed", input_ids=ids, attention_mask=torch.ones_like(ids))
    assert torch.equal(found["sentence_embedding"], model(ids).last_hidden_state[:, -1])


def test_a_causal_model_without_a_pooling_gives_its_last_token(tmp_path):
    small_model("llama").save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert_embeds_alike(tmp_path, SentenceTransformer(str(tmp_path), device="cpu"))


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("1_Pooling/config.json", {"include_prompt": False}),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}),
        ("2_Dense/config.json", {"of_a_later_release": 3}),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(tmp_path, file, fields):
    sentence_repository(tmp_path, modules.Dense(64, 64))
    rewrite_json(tmp_path / file, **fields)
    with pytest.raises(KilnError, match=rf"setting {next(iter(fields))}=.* in {file}"):
        job_for(Source(f"hf:{tmp_path}"), "embed")
