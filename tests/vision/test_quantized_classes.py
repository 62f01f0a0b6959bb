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


def test_it_keeps_its_top_class(images):
    model = transformers.AutoModelForImageClassification.from_pretrained(NAME).eval()
    module = torchkiln.compile(model, (images[:1],), quantize="int8", calibration=[images])
    with torch.no_grad():
        expected = model(images).logits
    found = np.concatenate([module(x[None].numpy())["logits"] for x in images])
    assert found.argmax(1).tolist() == expected.argmax(1).tolist()
