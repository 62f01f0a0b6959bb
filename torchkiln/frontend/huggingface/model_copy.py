"""A model to change freely, while the user's stays as it was."""

import copy
import itertools
from typing import Any


def for_inference(model: Any) -> Any:
    """Returns a copy in eval mode. It shares the weights, so it takes almost no memory."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors}).eval()
