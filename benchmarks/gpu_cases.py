"""Operators and small models at realistic widths, for GPUs. They need torch and nothing else."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HIDDEN, TOKENS = 1024, 64
ROWS = (TOKENS, HIDDEN)
IMAGE = (2, 64, 32, 32)


class Call(nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> object:
        return self.function(*inputs)


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def layer(inputs: int, window: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(inputs, 32, window, stride, window // 2, bias=False), nn.BatchNorm2d(32)
            )

        self.stem, self.first, self.second, self.head = (
            layer(3, 7, 2),
            layer(32, 3),
            layer(32, 3),
            nn.Linear(32, 10),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        return self.head((x + self.second(self.first(x).relu())).relu().mean((2, 3)))


class Transformer(nn.Module):
    """One BERT or Llama layer. Its inner widths are small, to keep the file small."""

    def __init__(self, llama: bool) -> None:
        super().__init__()
        self.llama, self.table = llama, nn.Embedding(32, HIDDEN)
        self.q, self.k, self.v, self.up, self.gate = (
            nn.Linear(HIDDEN, 64, not llama) for _ in range(5)
        )
        self.out, self.down = nn.Linear(64, HIDDEN), nn.Linear(64, HIDDEN)
        self.first, self.second = (
            nn.RMSNorm(HIDDEN) if llama else nn.LayerNorm(HIDDEN) for _ in range(2)
        )

    def attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (2, 32)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        if self.llama:
            angle = torch.arange(x.size(1), device=x.device)[:, None] * 0.7 ** (
                torch.arange(32, device=x.device) % 16
            )
            cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
            q, k = (y * cos + torch.cat([-y[..., 16:], y[..., :16]], -1) * sin for y in (q, k))
        return self.out(
            F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.llama)
            .transpose(1, 2)
            .flatten(2)
        )

    def forward(self, ids: Tensor) -> Tensor:
        x = self.table(ids)
        if not self.llama:
            x = self.first(x + self.attend(x, (ids > 0)[:, None, None]))
            return self.second(x + self.down(F.gelu(self.up(x))))
        x = x + self.attend(self.first(x), None)
        y = self.second(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Memory(nn.Module):
    """One buffer that each call replaces, and one that it writes in place, as it would a cache."""

    def __init__(self) -> None:
        super().__init__()
        self.mean, self.slots = nn.Buffer(torch.zeros(HIDDEN)), nn.Buffer(torch.zeros(4, HIDDEN))
        self.turn = nn.Buffer(torch.zeros(1, dtype=torch.int64), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        self.slots.index_copy_(0, self.turn.add_(1) % 4, x[:1])
        return x + self.mean.lerp_(x.mean(0), 0.5) + self.slots.sum(0)


def _rms_norm_backward(upstream: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    upstream, wide = upstream.float(), x.float()
    inverse = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    scaled, normalized = upstream * weight, wide * inverse
    change = (scaled - normalized * (scaled * normalized).mean(-1, keepdim=True)) * inverse
    return change.to(x.dtype), (upstream * normalized).sum(0).to(x.dtype)


def _wide(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Eager has no f16 distances."""
    return lambda *inputs: function(*(x.float() for x in inputs)).to(inputs[0].dtype)


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...], ...]
    dynamic: tuple[int, ...] = (
        0,
    )  # The axes that may vary, in each input of the first one's rank.

    def make(self, dtype: torch.dtype) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(zlib.crc32(repr(self.shapes).encode()))
        model = self.model().eval().requires_grad_(False)
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else tensor.uniform_(
                    -0.5, 0.5
                )
        takes_ids = isinstance(model, Transformer)
        inputs = (
            torch.randint(32, shape) if takes_ids else torch.randn(shape).to(dtype)
            for shape in self.shapes
        )
        return model.to(dtype), tuple(inputs)


def _call(
    function: Callable[..., object], *shapes: tuple[int, ...], dynamic: tuple[int, ...] = (0,)
) -> Case:
    return Case(lambda: Call(function), shapes, dynamic)


CASES = {
    "rms_norm": Case(lambda: nn.RMSNorm(HIDDEN), (ROWS,)),
    "residual_rms_norm": _call(
        lambda x, y, w: (z := x + y, F.silu(F.rms_norm(z, (HIDDEN,), w))), ROWS, ROWS, (HIDDEN,)
    ),
    "rms_norm_backward": _call(_rms_norm_backward, ROWS, ROWS, (HIDDEN,)),
    "layer_norm": Case(lambda: nn.LayerNorm(HIDDEN), (ROWS,)),
    "group_norm": Case(lambda: nn.GroupNorm(8, 64), (IMAGE,), (0, 2, 3)),
    "instance_norm": Case(lambda: nn.InstanceNorm2d(64, affine=True), (IMAGE,), (0, 2, 3)),
    "batch_norm": Case(lambda: nn.BatchNorm2d(64, track_running_stats=False), (IMAGE,)),
    "softmax": _call(lambda x: (x * 0.5).softmax(-1), ROWS, dynamic=(0, 1)),
    "log_softmax": _call(lambda x: x.log_softmax(0), ROWS),
    "renorm": _call(lambda x: x.renorm(2, 0, 1), ROWS),
    "cdist_p1": _call(_wide(lambda x, y: torch.cdist(x, y, 1)), ROWS, ROWS),
    "cdist_p2": _call(_wide(torch.cdist), ROWS, ROWS),
    "pdist": _call(_wide(lambda x: F.pdist(x, 3)), ROWS),
    "pixel_shuffle": Case(lambda: nn.PixelShuffle(2), (IMAGE,), (2, 3)),
    "pixel_unshuffle": Case(lambda: nn.PixelUnshuffle(2), (IMAGE,), (2, 3)),
    "resize": _call(lambda x: x.clone().resize_(60, HIDDEN).reshape(-1, 256), ROWS),
    "linear": Case(lambda: nn.Linear(HIDDEN, 128), (ROWS,)),
    "matvec": Case(lambda: nn.Linear(HIDDEN, 128), ((2, HIDDEN),)),
    "depthwise": Case(lambda: nn.Conv2d(64, 64, 3, padding=1, groups=64), (IMAGE,), (0, 2, 3)),
    "one_query": _call(
        lambda k, q: F.scaled_dot_product_attention(q[None, :, None], k, k, enable_gqa=True),
        (1, 2, 300, 64),
        (8, 64),
        dynamic=(2,),
    ),
    "attention": _call(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        (1, 16, TOKENS, 64),
        dynamic=(2,),
    ),
    "resnet": Case(ResNet, ((2, 3, 64, 64),)),
    "bert": Case(lambda: Transformer(llama=False), ((2, TOKENS),), (0, 1)),
    "llama": Case(lambda: Transformer(llama=True), ((2, TOKENS),), (0, 1)),
}
WITH_STATE = CASES | {"state": Case(Memory, ((8, HIDDEN),))}
DTYPES = {"f32": torch.float32, "f16": torch.float16}


def dynamic_shapes(case: Case, model: nn.Module, inputs: tuple[Tensor, ...]) -> object:
    shapes = torch.export.ShapesCollection()
    for tensor in inputs:
        if tensor.dim() == inputs[0].dim():
            shapes[tensor] = dict.fromkeys(case.dynamic, torch.export.Dim.DYNAMIC)
    return shapes.dynamic_shapes(model, inputs)
