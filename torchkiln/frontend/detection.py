"""torchvision's `batched_nms` as one op. Its Python branches on the number of boxes."""

import contextlib
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@torch.library.custom_op("kiln::batched_nms", mutates_args=())
def _by_class(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    for own in ((classes == x).nonzero()[:, 0] for x in classes.unique()):
        is_kept[own[torch.ops.torchvision.nms(boxes[own], scores[own], threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[is_kept[order]]


@_by_class.register_fake
def _(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """It runs among torchvision's globals."""
    return torch.ops.kiln.batched_nms(boxes, scores, idxs, iou_threshold)


def keeping_batched_nms() -> contextlib.AbstractContextManager[Any]:
    """The function's code is swapped, since a model may hold the function under any name."""
    if not (boxes := sys.modules.get("torchvision.ops.boxes")):
        return contextlib.nullcontext()
    return mock.patch.object(boxes.batched_nms, "__code__", _batched_nms.__code__)
