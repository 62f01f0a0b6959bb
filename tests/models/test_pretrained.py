"""Pretrained models, from Hugging Face."""

import pytest
import torch
from models.test_architectures import eager, resized
from support.helpers import assert_close

from torchkiln.common.options import Options
from torchkiln.driver.compile import compile_sources
from torchkiln.frontend.sources.source import Source
from torchkiln.frontend.tasks import job_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "rewrites"),
    [
        ("microsoft/resnet-50", {"fold-batch-norm": 53}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"merge-matmuls": 6}),
        ("distilbert/distilgpt2", {}),
        ("google/vit-base-patch16-224", {}),
        ("openai/whisper-tiny", {}),
        ("google-t5/t5-small", {"outline-rms-norm": 32}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"outline-rms-norm": 61}),
    ],
)
def test_matches_eager(name, rewrites):
    source = job_for(Source(f"hf:{name}")).sources["main"]
    module = compile_sources({"main": source}, Options())
    assert module.info["rewrites"].items() >= rewrites.items()
    inputs = resized(source, 3, 7)
    with torch.no_grad():
        assert_close(module(**inputs), eager(source.model, inputs), 2e-4)
