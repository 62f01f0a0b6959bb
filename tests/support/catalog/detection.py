"""torchvision's ops. Where it is not installed, slow definitions stand in for them."""

import itertools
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


def _roi_pool(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int
) -> tuple[Tensor, Tensor]:
    def bins(start, end, count):
        edges = torch.arange(count + 1) * ((end - start + 1).clamp(min=1) / count)
        firsts, ends = ((x + start).relu().long().tolist() for x in (edges.floor(), edges.ceil()))
        return map(slice, firsts, ends[1:])

    pooled = x.new_zeros(len(regions), x.size(1), height, width)
    for i, region in enumerate(regions):
        left, top, right, bottom = (region[1:] * scale + region[1:].sign() / 2).trunc()
        places = itertools.product(
            enumerate(bins(top, bottom, height)), enumerate(bins(left, right, width))
        )
        for (row, rows), (column, columns) in places:
            if (part := x[int(region[0]), :, rows, columns]).numel():
                pooled[i, :, row, column] = part.amax((1, 2))
    return pooled, pooled.int()


def _deform_conv2d(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    gap_h: int,
    gap_w: int,
    groups: int,
    offset_groups: int,
    has_mask: bool,
) -> Tensor:
    def hats(axis, tap, stride, pad, gap, shifts):
        """The weight of each pixel along one axis, for each output."""
        starts = torch.arange(offsets.size(axis)).view(-1, *[1] * (3 - axis)) * stride - pad
        return (
            1 - ((starts + tap * gap + shifts)[..., None] - torch.arange(x.size(axis))).abs()
        ).relu()

    window, total = weight.shape[2:], bias[:, None, None]
    for i, j in itertools.product(*map(range, window)):
        down, across = offsets.unflatten(1, (offset_groups, *window, 2))[:, :, i, j].unbind(2)
        rows, columns = (
            hats(2, i, stride_h, pad_h, gap_h, down),
            hats(3, j, stride_w, pad_w, gap_w, across),
        )
        taps = torch.einsum(
            "ngpqh,ngpqw,ngchw->ngcpq", rows, columns, x.unflatten(1, (offset_groups, -1))
        )
        taps = (
            taps * mask.unflatten(1, (offset_groups, *window, 1))[:, :, i, j] if has_mask else taps
        )
        total = total + torch.conv2d(
            taps.flatten(1, 2), weight[..., i, j, None, None], groups=groups
        )
    return total


if find_spec("torchvision"):
    import torchvision  # noqa: F401
else:
    torch.library.custom_op("torchvision::nms", _nms, mutates_args=()).register_fake(
        lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().create_unbacked_symint()).long()
    )
    torch.library.custom_op("torchvision::roi_align", _roi_align, mutates_args=()).register_fake(
        lambda x, regions, _, *rest: x.new_empty(regions.size(0), x.size(1), *rest[:2])
    )
    torch.library.custom_op("torchvision::roi_pool", _roi_pool, mutates_args=()).register_fake(
        lambda x, regions, _, *sides: tuple(
            x.new_empty(regions.size(0), x.size(1), *sides, dtype=kind)
            for kind in (x.dtype, torch.int32)
        )
    )
    torch.library.custom_op(
        "torchvision::deform_conv2d", _deform_conv2d, mutates_args=()
    ).register_fake(
        lambda x, weight, offsets, *_: x.new_empty(x.size(0), weight.size(0), *offsets.shape[2:])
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


def deformed(groups, has_mask):
    weight, bias = torch.randn(6, 20 // groups, 3, 2), torch.randn(6)

    def model(x, offsets, mask):
        return ops.deform_conv2d(
            x, weight, offsets, mask, bias, 2, 1, 1, 0, 1, 2, groups, 2, has_mask
        )

    def make(count):
        return (
            torch.randn(count, 20, 9, 8),
            3 * torch.randn(count, 24, 5, 6),
            torch.rand(count, 12, 5, 6),
        )

    return at_sizes(model, make, 2, 3)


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
        "largest": at_sizes(lambda *x: ops.roi_pool(*x, 0.4, 2, 3)[0], regions, 3, 8),
        "deformed": deformed(1, True),
        "deformed in groups": deformed(2, False),
    }
