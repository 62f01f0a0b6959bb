"""It needs torchvision, which the benchmarks' environment has."""

import pytest
import skimage
import timm
import torch
import transformers
from PIL import Image
from support.helpers import assert_close

import torchkiln


@pytest.mark.parametrize(
    ("task", "outputs"),
    [(None, ["last_hidden_state", "pooler_output", "logits"]), ("classify", ["logits"])],
)
def test_a_timm_checkpoint_gives_logits(task, outputs):
    model, images = timm.create_model("resnet18.a1_in1k", True).eval(), torch.randn(3, 3, 224, 224)
    module = torchkiln.compile("hf:timm/resnet18.a1_in1k", task=task)
    found = module(pixel_values=images)
    assert list(found) == outputs
    assert_close(found["logits"], model(images).detach())
    if task:
        photo = Image.fromarray(skimage.data.chelsea()[:, :449])
        pipeline = transformers.pipeline("image-classification", "timm/resnet18.a1_in1k")
        expected = {x["label"]: x["score"] for x in pipeline(photo)}
        assert dict([*module.classify(photo).items()][:5]) == pytest.approx(expected, abs=1e-5)
