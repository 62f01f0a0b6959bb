"""Stand-ins for the few functions of torchvision that ask in Python how many boxes there are."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from torchkiln.common.errors import KilnError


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
    """Stands in for torchvision's `batched_nms`. It runs among that module's globals."""
    return torch.ops.kiln.batched_nms(boxes, scores, idxs, iou_threshold)


def _length(items: Any) -> Any:
    return items.size(0) if isinstance(items, Tensor) else len(items)


def _decode(coder: Any, codes: Tensor, boxes: list[Tensor]) -> Tensor:
    return coder.decode_single(codes.flatten(1), torch.cat(boxes)).unflatten(1, (-1, 4))


def _require(function: Callable[..., Any], *parameters: str) -> None:
    if tuple(inspect.signature(function).parameters) != parameters:
        raise KilnError(
            f"this torchvision's {function.__qualname__} is not the one that torchkiln can trace. "
            "Install torchvision 0.29."
        )


@contextlib.contextmanager
def tracing_detectors() -> Iterator[None]:
    with contextlib.ExitStack() as undoing:
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            _require(boxes.batched_nms, "boxes", "scores", "idxs", "iou_threshold")
            # Its code is swapped, since a model may hold the function under any name.
            undoing.callback(setattr, boxes.batched_nms, "__code__", boxes.batched_nms.__code__)
            boxes.batched_nms.__code__ = _batched_nms.__code__
        if poolers := sys.modules.get("torchvision.ops.poolers"):
            undoing.enter_context(mock.patch.object(poolers, "len", _length, create=True))
        if coding := sys.modules.get("torchvision.models.detection._utils"):
            _require(coding.BoxCoder.decode, "self", "rel_codes", "boxes")
            undoing.enter_context(mock.patch.object(coding.BoxCoder, "decode", _decode))
        yield
