"""torchvision's ops. Where it is not installed, slow definitions stand in for them."""

import math
from importlib.util import find_spec

import torch
from torch import Tensor

import torchkiln.frontend.compat.detectors  # noqa: F401  It defines kiln::batched_nms.
from support.catalog import at_sizes


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if not boxes.is_floating_point():
        raise NotImplementedError(f"nms is not implemented for {boxes.dtype}")
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in scores.argsort(descending=True, stable=True).tolist():
        sides = boxes[kept, 2:].minimum(boxes[i, 2:]) - boxes[kept, :2].maximum(boxes[i, :2])
        both = sides.relu().prod(1)
        if not ((both / (areas[kept] + areas[i] - both)).double() > threshold).any():
            kept.append(i)
    return torch.tensor(kept, dtype=torch.int64)


def _roi_align(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int, samples: int, aligns: bool
) -> Tensor:
    def along(start, end, bins, size):
        """A matrix from pixels to bins."""
        extent = end - start if aligns else max(end - start, 1)
        count = samples if samples > 0 else max(math.ceil(extent / bins), 1)
        at = start + (torch.arange(bins * count) + 0.5) * extent / (bins * count)
        hats = (1 - (at.clamp(0, size - 1)[:, None] - torch.arange(size)).abs()).relu()
        return (hats * ((at >= -1) & (at <= size))[:, None]).view(bins, count, size).mean(1)

    pooled = x.new_zeros(len(regions), x.size(1), height, width)
    for i, (image, *corners) in enumerate(regions.tolist()):
        left, top, right, bottom = (corner * scale - aligns / 2 for corner in corners)
        rows, columns = along(top, bottom, height, x.size(2)), along(left, right, width, x.size(3))
        pooled[i] = rows @ x[int(image)] @ columns.T
    return pooled


if find_spec("torchvision"):
    import torchvision  # noqa: F401
else:
    torch.library.custom_op("torchvision::nms", _nms, mutates_args=()).register_fake(
        lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().create_unbacked_symint()).long()
    )
    torch.library.custom_op("torchvision::roi_align", _roi_align, mutates_args=()).register_fake(
        lambda x, regions, _, *rest: x.new_empty(regions.size(0), x.size(1), *rest[:2])
    )

ops = torch.ops.torchvision


def boxes(count):
    corners = torch.rand(count, 2) * 30 - 4
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * 20], 1)


def scored(count):
    """With ties."""
    return boxes(count), torch.randint(20, (count,)) / 20, torch.randint(-1, 3, (count,))


def regions(count):
    return torch.randn(2, 20, 9 + count, 11), torch.cat(
        [torch.randint(2, (count, 1)), boxes(count)], 1
    )


def confident(boxes, scores, _):
    chosen = scores > 0.93
    return boxes[chosen][ops.nms(boxes[chosen], scores[chosen], 0.3)[:3]]


def cases():
    return {
        "nms": at_sizes(lambda x, scores, _: ops.nms(x, scores, 0.4), scored, 20, 300, 1),
        "by class": at_sizes(lambda *x: torch.ops.kiln.batched_nms(*x, 0.2), scored, 20, 300, 2),
        "confident": at_sizes(confident, scored, 90, 200, 2),
        "fixed": at_sizes(lambda *x: ops.roi_align(*x, 0.5, 3, 2, 2, False), regions, 3, 8),
        "adaptive": at_sizes(lambda *x: ops.roi_align(*x, 0.4, 2, 3, -1, True), regions, 3, 8),
    }
