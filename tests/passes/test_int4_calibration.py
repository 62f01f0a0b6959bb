"""4-bit weights that are rounded against a layer's inputs."""

import numpy as np
import pytest
import torch
from support.checkpoints import byte_tokenizer, small_model

import torchkiln
from torchkiln.cli import main
from torchkiln.driver import gptq, text_calibration
from torchkiln.frontend.sources.source import Source
from torchkiln.frontend.tasks import job_for
from torchkiln.passes.quantize.fitted_weights import find
from torchkiln.passes.quantize.quantizers import to_int4


def widened(integers, scales, input_scales=1):
    packed = integers.reshape(len(integers), -1, 1, 16)
    steps = np.concatenate([packed & 15, packed >> 4], 2).reshape(len(packed), -1, 32) - 8.0
    return (steps * scales.astype(np.float32)[..., None]).reshape(len(packed), -1) * input_scales


@pytest.mark.parametrize("seed", range(4))
def test_it_loses_less_than_the_nearest_rounding_on_other_inputs(seed):
    torch.manual_seed(seed)
    mixing = torch.randn(96, 96) * torch.logspace(0, -2, 96)[:, None] * torch.randn(96).exp()
    rows, (seen, unseen) = torch.randn(70, 96), torch.randn(2, 999, 96) @ mixing
    rows[3], rows[:, 5], rows[9, :32], seen[:, 7], unseen[:, 7] = 0, 0, 0, 0, 0
    fitted, shuffled = gptq.fit(rows, seen), rows[torch.randperm(70)].numpy()
    ours, nearest = (
        np.square(unseen.numpy() @ (widened(*x) - shuffled).T).mean()
        for x in (find([fitted], shuffled), to_int4(shuffled))
    )
    assert ours < nearest / 4
    shuffled[60, 0] += 1
    assert find([fitted], shuffled) is None


def test_inputs_that_say_nothing_leave_a_layer_alone():
    for value in (0, torch.nan):
        assert gptq.fit(torch.randn(64, 32), torch.full((9, 32), float(value))) is None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = small_model("llama", vocab_size=512).bfloat16()  # Its embedding is quantized too.
    model.save_pretrained(path := tmp_path_factory.mktemp("checkpoint"))
    byte_tokenizer().save_pretrained(path)
    return path


def test_every_layer_is_fitted_to_the_users_text_which_is_not_stored(folder, capsys, monkeypatch):
    seen, fit = [], text_calibration._fit_layers
    monkeypatch.setattr(text_calibration, "_fit_layers", lambda *x: seen.append(x[1]) or fit(*x))
    (folder / "A.TXT").write_bytes(("\ufeff" + "A secret.\r\n" * 30).encode())
    options = ["--quantize", "int4-weights", "--calibration", str(folder), "--task", "generate"]
    file = folder / "m.vmfb"
    assert main(["compile", f"hf:{folder}", *options, "--context", "40", "-o", str(file)]) == 0
    assert "On 80 tokens that calibration did not see: a KL" in capsys.readouterr().out
    assert byte_tokenizer().decode(seen[0][0]) == "A secret.\n" * 4
    assert b"A secret" not in file.read_bytes()
    report = torchkiln.load(file).info["quantization"]
    assert report["fitted_layers"] == report["layers"]["int4-weights"] == 8
    assert 0 < report["text"]["kl"] < 0.2


def test_a_model_writes_the_same_text_each_time_and_short_texts_are_continued(folder):
    generator = job_for(Source(f"hf:{folder}"), "generate", 16).generator
    passages = text_calibration._passages(generator, [[7, 8, 9]])
    with torch.no_grad():
        first, again = (
            text_calibration._completed(generator.oracle.model, passages.clone()) for _ in range(2)
        )
    assert torch.equal(first, again)
    assert first[2, :3].tolist() == [7, 8, 9]  # The first two are held out.
    assert first.min() >= 0
    assert len(first.unique(dim=0)) == len(first)


@pytest.mark.parametrize(
    ("kind", "scheme", "texts", "message"),
    [
        ("llama", "int4-weights", "one text", "an iterable of texts"),
        ("llama", "int8", [[5]], "is for int4-weights"),
        ("t5", "int4-weights", [[5]], "without an encoder"),
    ],
)
def test_refusals(kind, scheme, texts, message):
    with pytest.raises(torchkiln.KilnError, match=message):
        torchkiln.compile(small_model(kind), task="generate", quantize=scheme, calibration=texts)
