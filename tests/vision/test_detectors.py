"""torchvision's detectors, unmodified, and its ops."""

import pytest
import torch
import torchvision
from support.catalog import check_family, detection
from support.helpers import build, check
from torchvision.models import get_model

# Random weights give low scores, so the thresholds are low too.
DETECTORS = {
    "retinanet_resnet50_fpn": {"min_size": 128, "max_size": 160, "score_thresh": 0.011},
    "ssdlite320_mobilenet_v3_large": {},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"box_score_thresh": 0.005, "num_classes": 9},
}


def test_the_real_ops():
    check_family("detection", "host")


def test_batched_nms_under_any_name():
    function = torchvision.ops.batched_nms
    boxes, _, classes = detection.scored(1500)  # It does not define the order of equal scores.
    check(lambda *inputs: function(*inputs, 0.3), boxes, torch.randperm(1500).float(), classes)
    assert "torchvision" in function.__code__.co_filename


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector(name):
    model = get_model(name, weights=None, weights_backbone=None, **DETECTORS[name])
    for norm in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        norm.momentum = 1
    with torch.no_grad():
        model.backbone.train()(torch.randn(2, 3, 320, 320))
    module = build(model.eval(), [torch.rand(3, 128, 160)])
    images = [torch.rand(3, 128, 160)]
    with torch.no_grad():
        (theirs,), (ours,) = model(images), module(images)
    assert len(ours["boxes"]) == len(theirs["boxes"]) > 10
    # Scores that differ by a rounding may change places, and one at a threshold may drop out.
    rows = [
        torch.column_stack([x["boxes"] / 100, x["scores"], x["labels"]]) for x in (ours, theirs)
    ]
    assert (torch.cdist(*rows, p=1).amin(1) < 1e-3).float().mean() > 0.97
