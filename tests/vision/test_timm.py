"""It needs torchvision, which the benchmarks' environment has."""

import pytest
import timm
import torch
from support.helpers import assert_close

import torchkiln


@pytest.mark.parametrize(
    ("task", "outputs"),
    [(None, ["last_hidden_state", "pooler_output", "logits"]), ("classify", ["logits"])],
)
def test_a_timm_checkpoint_gives_logits(task, outputs):
    model, images = timm.create_model("resnet18.a1_in1k", True).eval(), torch.randn(3, 3, 224, 224)
    found = torchkiln.compile("hf:timm/resnet18.a1_in1k", task=task)(pixel_values=images)
    assert list(found) == outputs
    assert_close(found["logits"], model(images).detach())
