"""`embed` and `classify` give what sentence-transformers and transformers' pipelines give."""

import itertools
import json
import pickle
import random
import string
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.checkpoints import small_encoder

import torchkiln
from torchkiln import KilnError
from torchkiln.cli import main
from torchkiln.frontend.huggingface.image_input import image_input_of
from torchkiln.frontend.sources.source import Source
from torchkiln.frontend.tasks import job_for
from torchkiln.runtime.call.entry import EntryPoint
from torchkiln.runtime.tasks.images import pixels_of, read_image
from torchkiln.runtime.tasks.runner import TaskRunner

CHANCE = random.Random(0)
TEXTS = ["".join(CHANCE.choices(string.ascii_letters + "   é", k=n % 90)) for n in range(0, 900, 7)]


def assert_scores(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert list(found) == [x["label"] for x in expected]
        assert list(found.values()) == pytest.approx([x["score"] for x in expected], abs=2e-5)


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    small_encoder(folder := tmp_path_factory.mktemp("sentences"))
    parts = [modules.Transformer(str(folder)), modules.Pooling(32), modules.Normalize()]
    prompts = {"prompts": {"query": "Q: ", "passage": "P: "}, "default_prompt_name": "passage"}
    SentenceTransformer(modules=parts, device="cpu", **prompts).save(
        str(folder), create_model_card=False
    )
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 40, "do_lower_case": true}'
    )
    torchkiln.compile(f"hf:{folder}", task="embed").save(folder / "m.vmfb")
    return folder


def test_embeddings_with_prompts_a_length_limit_and_lower_case(sentences, monkeypatch):
    theirs, module = SentenceTransformer(str(sentences)), torchkiln.load(sentences / "m.vmfb")
    masks, run = [], EntryPoint.run
    monkeypatch.setattr(EntryPoint, "run", lambda *x: masks.append(x[1][1]) or run(*x))
    for name in (None, "query", "document"):
        expected = theirs.encode(TEXTS, prompt_name=name)
        np.testing.assert_allclose(module.embed(iter(TEXTS), name), expected, atol=2e-5)
    assert len(masks) < len(TEXTS) / 3
    assert sum(x.sum() for x in masks) > 0.9 * sum(x.size for x in masks)
    copy = pickle.loads(pickle.dumps(module))
    np.testing.assert_allclose(copy.embed("One"), theirs.encode("One"), atol=2e-5)
    assert module.embed([]).shape == (0, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.embed(["a"], "qery"), "no prompt 'qery'"),
        (lambda x: x.embed(["a", None]), "must be a str, not NoneType"),
        (lambda x: x.embed(["\udc80"]), "not valid Unicode"),
        (lambda x: x.classify(["a"]), "Compile it with --task classify"),
    ],
)
def test_bad_calls(sentences, call, message):
    with pytest.raises(KilnError, match=message):
        call(torchkiln.load(sentences / "m.vmfb"))


def test_the_command_embeds_without_torch(sentences, tmp_path):
    script = (
        "import sys\nfrom torchkiln.cli import main\nassert main(sys.argv[1:]) == 0\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, "run", sentences / "m.vmfb", "--text", "Hi"]
    printed = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert main([*map(str, command[3:]), "-o", str(tmp_path / "y.npy")]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.float32([printed]))
    np.testing.assert_allclose(printed, SentenceTransformer(str(sentences)).encode("Hi"), atol=2e-5)


def test_texts_and_pairs_in_a_module_of_fixed_sizes(tmp_path, capsys):
    name = small_encoder(tmp_path, "ForSequenceClassification", id2label=dict(enumerate("xyz")))
    file = str(tmp_path / "m.vmfb")
    assert (
        main(["compile", name, "--task", "classify", "--input", "input_ids=3x64", "-o", file]) == 0
    )
    pipeline = transformers.pipeline("text-classification", tmp_path, top_k=None, truncation=True)
    module, pairs = torchkiln.load(file), [*zip(TEXTS[:20], TEXTS[21:]), ("Hi", "")]
    assert_scores(module.classify(TEXTS[:20], truncation=True), pipeline(TEXTS[:20]))
    expected = pipeline([{"text": x, "text_pair": y} for x, y in pairs])
    assert_scores(module.classify(pairs, truncation=True), expected)
    assert_scores(module.classify(["a" * 62]), pipeline(["a" * 62]))
    for item in ("a" * 63, ("a" * 31, "b" * 31)):
        with pytest.raises(KilnError, match="has 65 tokens, and the model reads at most 64"):
            module.classify([item])
    capsys.readouterr()
    assert main(["run", file, "--text", pairs[1][0], "--pair", pairs[1][1], "--truncation"]) == 0
    assert f"{expected[1][0]['score']:.4f}  {expected[1][0]['label']}" in capsys.readouterr().out


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_pair_is_cut_as_transformers_cuts_it_in_linear_space(tmp_path, side):
    name = small_encoder(tmp_path, "ForSequenceClassification")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, truncation_side=side)
    theirs.save_pretrained(tmp_path)
    raw = job_for(Source(name), "classify").raw_inputs
    runner = TaskRunner.__new__(TaskRunner)
    runner.task, runner._archive = raw.task, Mock(tokenizer_reader=lambda: raw.tokenizer.encode)
    texts = ["".join(CHANCE.choices("abcdef", k=n)) for n in (1, 30, 31, 61, 63, 64, 65, 200, 640)]
    items = [y for x in texts for y in ([x], *itertools.product([x], texts))]
    for item, found in zip(items, runner._encoded(items, truncation=True), strict=True):
        expected = theirs(*item, truncation=True)
        assert (found.ids, found.type_ids) == (expected.input_ids, expected.token_type_ids)
        assert len(found.overflowing) < 20


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({"num_labels": 1}, "sigmoid"),
        ({"problem_type": "multi_label_classification"}, "sigmoid"),
        ({"num_labels": 1, "problem_type": "regression"}, None),
    ],
)
def test_scores_follow_the_kind_of_problem(tmp_path, config, activation):
    name = small_encoder(tmp_path, "ForSequenceClassification", **config)
    assert job_for(Source(name), "classify").raw_inputs.task.activation == activation


def test_a_model_that_padding_would_change_is_never_padded(tmp_path):
    name = small_encoder(tmp_path)
    assert job_for(Source(name), "embed").raw_inputs.task.text.pad_token == 0
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 120}
    transformers.FNetModel(transformers.FNetConfig(**sizes)).save_pretrained(tmp_path)
    assert job_for(Source(name), "embed").raw_inputs.task.text.pad_token is None


def image_checkpoint(folder, processor):
    labels = dict(enumerate(["cat", "crane", "dog", "crane"]))
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=labels
    )
    config.image_size = 48
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return transformers.AutoModelForImageClassification.from_pretrained(folder)


def test_images_of_each_kind(tmp_path, capsys):
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": 48, "crop_pct": 0.875}
    image_checkpoint(tmp_path, processor)
    torchkiln.compile(f"hf:{tmp_path}", task="classify").save(file := tmp_path / "m.vmfb")
    colours = torch.randint(256, (9, 14, 4), dtype=torch.uint8).numpy()
    image, rotation = Image.fromarray(colours).resize((131, 70)), Image.Exif()
    rotation[0x0112] = 6
    files = [str(tmp_path / x) for x in ("a.PNG", "b.png", "c.gif", "d.jpg", "e.jpg")]
    for path, mode in zip(files, ("RGBA", "L", "P", "CMYK", "RGB")):
        image.convert(mode).save(path, **{"exif": rotation} if mode == "RGB" else {})
    module = torchkiln.load(file)
    expected = transformers.pipeline("image-classification", tmp_path)(files)
    for scores in expected:
        [x for x in scores if x["label"] == "crane"][1]["label"] = "crane_2"
    assert_scores(module.classify(files), expected)
    others = [image, np.asarray(image), (tmp_path / "a.PNG").read_bytes()]
    assert_scores(map(module.classify, others), expected[:1] * 3)
    assert main(["run", str(file), "--image", files[0]]) == 0
    assert f"{expected[0][0]['score']:.4f}  {expected[0][0]['label']}" in capsys.readouterr().out
    refused = {
        "No such file": "missing.png",
        "no image format": b"%!PS-Adobe-3.0 EPSF-3.0\n",
        "truncated": (tmp_path / "a.PNG").read_bytes()[:300],
        "too thin": Image.new("L", (1, 99999)),
        "more than 8 bits": Image.new("I;16", (9, 9), 4000),
        "call the module": np.zeros((3, 48, 48), np.float32),
    }
    for message, item in refused.items():
        with pytest.raises(KilnError, match=message):
            module.classify([item])


@pytest.mark.parametrize(
    "kind", ["ViT", "DeiT", "Bit", "Beit", "MobileNetV2", "MobileViT", "EfficientNet", "PoolFormer"]
)
def test_other_processors(kind, tmp_path):
    model = image_checkpoint(tmp_path, {"image_processor_type": f"{kind}ImageProcessor"})
    image = read_image(torch.randint(256, (333, 250, 3), dtype=torch.uint8).numpy())
    expected = getattr(transformers, f"{kind}ImageProcessorPil")()(image).pixel_values[0]
    np.testing.assert_allclose(pixels_of(image, image_input_of(model)), expected, atol=1e-5)


def test_a_processor_that_does_something_else_leaves_only_tensors(tmp_path):
    image_checkpoint(tmp_path, {"image_processor_type": "DonutImageProcessor", "size": [48, 48]})
    task = job_for(Source(f"hf:{tmp_path}"), "classify").raw_inputs.task
    assert task.image is None
    assert "DonutImageProcessor" in task.lacks


SENTENCES = ["A dull, overlong film.", "Café owners in Zürich loved it!", "It is fine. " * 200]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"]
)
def test_pretrained_embedders(name):
    found = torchkiln.compile(f"hf:{name}", task="embed").embed(SENTENCES)
    np.testing.assert_allclose(found, SentenceTransformer(name).encode(SENTENCES), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "items"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", SENTENCES),
        (
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            [{"text": "Was the film good?", "text_pair": x} for x in SENTENCES],
        ),
    ],
)
def test_pretrained_text_classifiers(name, items):
    pipeline = transformers.pipeline("text-classification", name, top_k=None, truncation=True)
    module = torchkiln.compile(f"hf:{name}", task="classify")
    assert_scores(module.classify(items, truncation=True), pipeline(items))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_pretrained_image_classifiers(name):
    fractal = Image.effect_mandelbrot((501, 333), (-2, -1, 1, 1), 100)
    images = [fractal, Image.merge("RGB", [fractal, fractal.rotate(40), fractal.rotate(90)])]
    pipeline = transformers.pipeline("image-classification", name)
    found = torchkiln.compile(f"hf:{name}", task="classify").classify(images)
    assert_scores([dict([*x.items()][:5]) for x in found], pipeline(images))
