"""Pretrained ResNet-50 in int8, on the photographs that scikit-image ships."""

import numpy as np
import pytest
import torch
import transformers
from skimage import color, data

import torchkiln

NAME = "microsoft/resnet-50"
PHOTOGRAPHS = [
    "astronaut",
    "brick",
    "camera",
    "chelsea",
    "clock",
    "coffee",
    "coins",
    "grass",
    "gravel",
    "moon",
    "rocket",
]


@pytest.fixture(scope="module")
def images():
    arrays = [getattr(data, name)() for name in PHOTOGRAPHS]
    arrays = [color.gray2rgb(x) if x.ndim == 2 else x for x in arrays]
    prepare = transformers.AutoImageProcessor.from_pretrained(NAME)
    return prepare(arrays, return_tensors="pt").pixel_values


@pytest.mark.parametrize("scheme", ["int8", "int8-weights"])
def test_it_keeps_its_top_class(images, scheme):
    model = transformers.AutoModelForImageClassification.from_pretrained(NAME).eval()
    # Mirrored, so that it is not tested on what it was calibrated with.
    calibration = [images.flip(-1)] if scheme == "int8" else None
    module = torchkiln.compile(model, (images[:1],), quantize=scheme, calibration=calibration)
    with torch.no_grad():
        expected = model(images).logits
    found = np.concatenate([module(x[None].numpy())["logits"] for x in images])
    print(
        module.info["quantization"],
        expected.topk(2).values,
        np.abs(found - expected.numpy()).max(1),
    )
    assert found.argmax(1).tolist() == expected.argmax(1).tolist()
