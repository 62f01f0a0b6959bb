"""`quantize` on CUDA."""

import pytest
import torch
from support.drawn_cases import Case
from support.quantization import Gated, Quantizable, gated_cases, image_cases


def half_cases():
    return [Case(Gated(64, 96, 70).half(), (torch.randn(rows, 64).half(),)) for rows in (1, 9)]


@pytest.mark.parametrize(
    ("cases", "scheme"),
    [
        (gated_cases, "int8"),
        (gated_cases, "int4-weights"),
        (half_cases, "int4-weights"),
        (image_cases, "int8"),
        (image_cases, "int8-weights"),
    ],
)
def test_each_scheme(cases, scheme):
    is_calibrated = (cases, scheme) == (image_cases, "int8")
    Quantizable(cases(), scheme, is_calibrated=is_calibrated).check(target="cuda")
