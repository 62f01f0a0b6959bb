"""Bags, resizes, histograms and the like."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from support.catalog import at_sizes


def bags(count):
    offsets = torch.randint(count + 1, (count // 2,)).sort().values
    offsets[0] = 0
    return torch.randint(9, (count,)), offsets


def images(side):
    return torch.randn(2, 3, side, side + 3)


def volumes(side):
    return torch.randn(2, 3, side, 4, 5), torch.randn(2, 3, side, 2, 3)


def sampled(x, grid):
    ways = (
        ("bilinear", "zeros", False),
        ("nearest", "border", True),
        ("bilinear", "reflection", True),
    )
    return [F.grid_sample(x, grid, *way) for way in ways]


def strided(x):
    y = x[:4] * 2
    written = torch.as_strided_scatter(y, x[:2, :2], (2, 2), (7, 2), 1)
    return y[1:, 2:].as_strided((2, 3), (1, 4)), y.T.as_strided((3,), (5,), 2), written


def counts(x):
    x = x.round()
    edges = torch.tensor([-1.0, 0, 0.5, 2])
    return x.histc(5), x.histc(4, -1, 1), x.histogram(edges, density=True), x.histogram(7)


def floats(x):
    x = torch.cat([x.flatten(), torch.tensor([0, 1, -1, 1e-30, 0.9999999])])
    return x.tanh().erfinv(), x.erfinv(), x.frexp(), ((x + 9).nextafter(x * 9) - (x + 9)).sign()


def cases():
    def rows(count):
        return torch.randn(count, 6)

    smooth = partial(F.interpolate, antialias=True)
    resizes = {
        "shrunk": partial(smooth, size=(5, 7), mode="bilinear"),
        "cubic": partial(smooth, size=(9, 30), mode="bicubic", align_corners=True),
        "by factor": partial(smooth, scale_factor=0.375, mode="bicubic"),
    }
    models = {
        "diagonal": lambda x: x.diagonal_scatter(x[0, :3] * 2, 3),
        "strided": strided,
        "mode": lambda x: (x.round().mode(0).values, x.round().mode(1, True).values),
        "floats": floats,
    }
    return {
        **{
            x: at_sizes(nn.EmbeddingBag(9, 20, mode=x, padding_idx=2), bags, 8, 50)
            for x in ("sum", "mean", "max")
        },
        "weighted": at_sizes(
            lambda x: F.embedding_bag((x > 0).long(), x[:2], mode="sum", per_sample_weights=x),
            rows,
            5,
            11,
        ),
        "short rows": at_sizes(nn.Embedding(9, 20, max_norm=4.5), lambda n: bags(n)[0], 4, 30),
        **{name: at_sizes(resize, images, 20, 9, 41) for name, resize in resizes.items()},
        "folded": at_sizes(
            nn.Fold((5, 7), (2, 3), 1, 1, 2), lambda n: torch.randn(n, 12, 12), 2, 3
        ),
        "counts": at_sizes(counts, rows, 7, 7),
        "static": at_sizes(resizes["shrunk"], images, 12),
        "volume": at_sizes(sampled, volumes, 3, 6),
        **{name: at_sizes(model, rows, 5, 40) for name, model in models.items()},
    }
