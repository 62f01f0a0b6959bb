"""The outputs of the tasks classify, embed and features."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from models.test_generation import SPEECH
from support.helpers import assert_close

import torchkiln
from torchkiln.cli import main
from torchkiln.frontend.huggingface.sentence_head import SentenceHead
from torchkiln.frontend.sources.source import Source
from torchkiln.frontend.tasks import job_for

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 99}
CONFIG = transformers.BertConfig(**SIZES, num_hidden_layers=1, initializer_range=0.3)
IDS = torch.arange(15).view(3, 5)
MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 1, 1, 0]])


def mean_direction(tokens):
    return F.normalize(torch.stack([x[mask > 0].mean(0) for x, mask in zip(tokens, MASK)]))


def outputs_of(name, task):
    source = job_for(Source(name), task).sources["main"]
    return list(source.model(**source.kwargs))


@pytest.fixture
def encoder(tmp_path):
    model = transformers.BertModel(CONFIG).eval()
    model.save_pretrained(tmp_path)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"path": paths[x], "type": f"sentence_transformers.models.{x}"} for x in paths]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return model.requires_grad_(False)


def test_a_sentence_embedding_comes_after_the_models_own_outputs(encoder, tmp_path, capsys):
    assert main(["compile", f"hf:{tmp_path}", "-o", str(tmp_path / "m.vmfb")]) == 0
    said = "BertModel, with outputs: last_hidden_state, pooler_output, sentence_embedding."
    assert said in capsys.readouterr().out
    module = torchkiln.load(tmp_path / "m.vmfb")
    found = module(input_ids=IDS, attention_mask=MASK)["sentence_embedding"]
    assert_close(found, mean_direction(encoder(IDS, MASK).last_hidden_state))
    with pytest.raises(torchkiln.KilnError, match="attention_mask"):
        module(input_ids=IDS[:2], attention_mask=MASK)


@pytest.mark.usefixtures("encoder")
def test_what_each_task_keeps(tmp_path):
    assert outputs_of(f"hf:{tmp_path}", "embed") == ["sentence_embedding"]
    assert outputs_of(f"hf:{tmp_path}", "features") == ["last_hidden_state", "pooler_output"]
    with pytest.raises(torchkiln.KilnError, match="no head that classifies"):
        outputs_of(f"hf:{tmp_path}", "classify")
    (tmp_path / "modules.json").write_text("[")
    with pytest.raises(torchkiln.KilnError, match="malformed"):
        outputs_of(f"hf:{tmp_path}", "embed")
    classifier = transformers.BertForSequenceClassification(CONFIG)
    assert outputs_of(classifier, "classify") == ["logits"]
    assert outputs_of(classifier, "features")[0] == "last_hidden_state"


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ("cls", lambda x, _: x[0]),
        ("lasttoken", lambda x, _: x[-1]),
        ("max", lambda x, _: x.amax(0)),
        ("mean_sqrt_len_tokens", lambda x, _: x.sum(0) / len(x) ** 0.5),
        ("weightedmean", lambda x, places: (own := places - places[0] + 1) @ x / own.sum()),
    ],
)
def test_each_pooling_leaves_out_the_padding(pooling, pool):
    tokens = torch.randn(3, 5, 4)
    rows = [pool(x[mask], torch.arange(1.0, 6)[mask]) for x, mask in zip(tokens, MASK > 0)]
    assert_close(SentenceHead([pooling], [], {})(tokens, MASK), torch.stack(rows))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "embd"}, "embed"),
        ({"context": 9}, "needs the task generate"),
        ({"task": "classify"}, "needs a transformers model, not a ReLU"),
    ],
)
def test_bad_tasks(options, message):
    with pytest.raises(torchkiln.KilnError, match=message):
        torchkiln.compile(torch.nn.ReLU(), (torch.ones(1),), **options)


@pytest.mark.slow
def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = transformers.AutoModel.from_pretrained(name)(IDS, MASK).last_hidden_state.detach()
    found = torchkiln.compile(f"hf:{name}", task="embed")(input_ids=IDS, attention_mask=MASK)
    assert_close(found, {"sentence_embedding": mean_direction(tokens)})


@pytest.mark.slow
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_minilm_in_int8(is_calibrated, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, sentences = transformers.AutoTokenizer.from_pretrained(name), SPEECH.split(". ")
    seen, other = (tokenizer(sentences[i::2], padding=True, return_tensors="pt") for i in (0, 1))
    calibration = [dict(seen)] if is_calibrated else None
    module = torchkiln.compile(f"hf:{name}", task="embed", quantize="int8", calibration=calibration)
    tokens = transformers.AutoModel.from_pretrained(name)(**other).last_hidden_state
    sums = (tokens * other.attention_mask[..., None]).sum(1)
    assert F.cosine_similarity(module(**other)["sentence_embedding"], sums).min() > 0.99
    module.save(tmp_path / "m.vmfb")
    assert (tmp_path / "m.vmfb").stat().st_size < 28e6
