"""Kernels and whole models at sizes that fill a GPU. They need torch and nothing else."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Apply(nn.Module):
    def __init__(self, function: Callable[..., Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*self.layers, *inputs)


def _channels_last(layer: nn.Module) -> nn.Module:
    return Apply(lambda layer, x: layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), layer)


def _resnet50(width: int) -> nn.Module:
    def layer(inputs: int, outputs: int, window: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

    layers, inputs = [layer(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            inner, stride = width << stage, 2 if stage and not block else 1
            first, second = layer(inputs, inner, 1), layer(inner, inner, 3, stride)
            path = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), layer(inner, 4 * inner, 1))
            shortcut = nn.Identity() if block else layer(inputs, 4 * inner, 1, stride)
            layers.append(Apply(lambda a, b, x: (a(x) + b(x)).relu(), path, shortcut))
            inputs = 4 * inner
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class _BertLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (f(x).unflatten(-1, (12, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first(x + self.out(attended))
        return self.second(x + self.down(F.gelu(self.up(x))))


def _bert_base(width: int) -> nn.Module:
    def embed(words: nn.Module, places: nn.Embedding, ids: Tensor) -> Tensor:
        return words(ids) + places.weight[: ids.size(1)]

    embedding = Apply(embed, nn.Embedding(30522, width), nn.Embedding(512, width))
    return nn.Sequential(embedding, nn.LayerNorm(width), *(_BertLayer(width) for _ in range(12)))


@dataclass(frozen=True)
class Timed:
    model: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...], ...]
    flops: int = 0
    bytes: int = 0
    dtype: torch.dtype = torch.float16
    takes_ids: bool = False
    # Its weights are too large to carry, so they are drawn on arrival. Then it is only timed.
    is_seeded: bool = False
    quantize: str | None = None
    precision: str | None = None

    def make(self) -> nn.Module:
        model, random = self.model().eval().requires_grad_(False), np.random.default_rng(0)
        for tensor in () if self.is_seeded else model.parameters():
            # NumPy's numbers are the same under every release of torch.
            tensor.copy_(torch.from_numpy(random.normal(0, 0.05, tensor.shape)))
        return model.to(self.dtype)


def timed_cases(shrink: int = 1) -> dict[str, Timed]:
    """`shrink` divides their sizes, for a trial where there is no GPU."""
    n, side, channels = 4096 // shrink, 56 // shrink, 256 // shrink
    square, long_rows, heads = (n, n), (16 * n, n), (4, 32 // shrink, n, 64)
    image, planes = (64, side, side, channels), (64, channels, 2 * side, 2 * side)
    pixels = 64 * side * side * channels

    def call(function: Callable[..., Tensor]) -> Callable[[], nn.Module]:
        return lambda: Apply(function)

    def convolution(groups: int) -> Callable[[], nn.Module]:
        return lambda: _channels_last(nn.Conv2d(channels, channels, 3, padding=1, groups=groups))

    def streaming(function: Callable[..., Tensor], shape: tuple[int, ...]) -> Timed:
        return Timed(call(function), (shape,), bytes=4 * int(np.prod(shape)))

    def quantized(scheme: str, rows: int, **work: int) -> Timed:
        linear = partial(nn.Linear, 4 * n, 4 * n, bias=False)
        return Timed(linear, ((rows, 4 * n),), is_seeded=True, quantize=scheme, **work)  # type: ignore[arg-type]

    def in_f32(function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Timed:
        return Timed(
            call(function), shapes, bytes=4 * sum(map(math.prod, shapes)), dtype=torch.float32
        )

    def places(x: Tensor, count: int) -> Tensor:
        """Inputs are drawn as floats, so indices are made from those."""
        return (x * 1e4).long().remainder(count)

    def stem() -> nn.Module:
        return nn.Conv2d(3, 64, 7, 2, 3)

    edges, in_tf32 = 50 * n, {"dtype": torch.float32, "precision": "tf32"}
    attend, cache = F.scaled_dot_product_attention, (8, 8, 8 * n, 128)
    cases = {
        "matmul": Timed(call(F.linear), (square, square), flops=2 * n**3),
        "matmul_f32": Timed(call(F.linear), (square,) * 2, flops=2 * n**3, dtype=torch.float32),
        "convolution": Timed(convolution(1), (image,), flops=18 * pixels * channels),
        "attention": Timed(call(attend), (heads,) * 3, flops=4 * int(np.prod(heads)) * n),
        "attention_one_query": Timed(
            call(lambda q, k, v: attend(q, k, v, enable_gqa=True)),
            ((8, 32, 1, 128), cache, cache),
            bytes=4 * int(np.prod(cache)),
        ),
        "matvec": Timed(call(F.linear), ((1, 4 * n), (8 * n, 4 * n)), bytes=64 * n * n),
        "matvec_int8": quantized("int8-weights", 1, bytes=16 * n * n),
        "matvec_int4": quantized("int4-weights", 1, bytes=9 * n * n),
        "matmul_int4": quantized("int4-weights", 64, flops=2048 * n * n),
        "scatter_add": in_f32(
            lambda x, at, new: x.index_add(0, places(at, n), new), (n, 64), (edges,), (edges, 64)
        ),
        "histogram": in_f32(lambda x: x.histc(256, -4, 4), (n * n // 16,)),
        "embedding_bag": in_f32(
            lambda table, at: F.embedding_bag(places(at, edges), table), (edges, 128), (n, 32)
        ),
        "long_rows": in_f32(lambda x: x.softmax(-1), (4, n * n // 4)),
        "stem": Timed(stem, ((32, 3, 4 * side, 4 * side),), flops=32 * 8 * side * side * 64 * 147),
        "rms_norm": streaming(lambda x: F.rms_norm(x, (n,), eps=1e-6), long_rows),
        "layer_norm": streaming(lambda x: F.layer_norm(x, (n,)), long_rows),
        "softmax": streaming(lambda x: x.softmax(-1), long_rows),
        "depthwise": Timed(convolution(channels), (image,), bytes=4 * pixels),
        "pixel_shuffle": Timed(call(nn.PixelShuffle(2).forward), (planes,), bytes=16 * pixels),
        "cdist": Timed(
            call(lambda x, y: torch.cdist(x, y, 1)),
            ((n, channels),) * 2,
            flops=2 * n * n * channels,
            dtype=torch.float32,
        ),
        "resnet50": Timed(
            lambda: _resnet50(64 // shrink), ((1, 3, 4 * side, 4 * side),), is_seeded=True
        ),
        "bert_base": Timed(
            lambda: _bert_base(768 // shrink), ((1, 128 // shrink),), takes_ids=True, is_seeded=True
        ),
    }
    for name in ("matmul", "convolution", "attention"):
        cases[f"{name}_tf32"] = replace(cases[name], **in_tf32)
    return cases
