"""Made-up inputs, and the ranges of their sizes."""

from typing import Any

import torch
from torch.export import Dim

from torchkiln.common.generation import Generation

TYPICAL_PROMPT = 64  # Kernels are scheduled for the example's sizes.


def tokens(generation: Generation, count: int, texts: int = 1) -> torch.Tensor:
    random = torch.Generator().manual_seed(count)
    return torch.randint(generation.vocabulary, (texts, count), generator=random)


def up_to(most: int, least: int = 1) -> Any:
    return Dim.DYNAMIC(min=least, max=most)
