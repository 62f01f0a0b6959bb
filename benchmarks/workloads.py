"""What is timed. Weights are seeded, so that every engine's process builds the same model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import generating, networks


@dataclass
class Workload:
    model: nn.Module
    inputs: tuple[torch.Tensor, ...]
    # For each input, the axes that the `kiln-dynamic` engine leaves dynamic.
    dynamic: tuple[tuple[int, ...], ...] = field(default=((0,),))


class Call(nn.Module):
    def __init__(
        self, function: Callable[..., torch.Tensor], inner: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs) if self.inner is None else self.function(self.inner, *inputs)


def _transformers(model: str, config: str, **settings: Any) -> nn.Module:
    """Random weights time as trained ones do, and need no download."""
    import transformers

    return _settled(getattr(transformers, model)(getattr(transformers, config)(**settings)))


def _settled(made: nn.Module, side: int = 96) -> nn.Module:
    norms = [layer for layer in made.modules() if isinstance(layer, nn.BatchNorm2d)]
    if norms:  # Statistics that fit the weights keep activations away from zero and infinity.
        for norm in norms:
            norm.momentum = None
        with torch.no_grad():
            made.train()(torch.randn(4, 3, side, side))
    return made


def _classifier(
    family: str, batch: int, side: int = 224, axes: tuple[int, ...] = (0, 2, 3), **settings: Any
) -> Workload:
    inner = _transformers(
        f"{family}ForImageClassification", f"{family}Config", num_labels=1000, **settings
    )
    return Workload(
        Call(lambda model, x: model(x).logits, inner), (torch.randn(batch, 3, side, side),), (axes,)
    )


def _images(model: nn.Module, batch: int, side: int = 224) -> Workload:
    return Workload(_settled(model, side), (torch.randn(batch, 3, side, side),))


def _torchvision(name: str, side: int = 224, **settings: Any) -> Callable[[int], Workload]:
    def make(batch: int) -> Workload:
        return _images(import_module("torchvision.models").get_model(name, **settings), batch, side)

    return make


def _timm(name: str, side: int = 224) -> Callable[[int], Workload]:
    return lambda batch: _images(import_module("timm").create_model(name), batch, side)


def _deeplab(batch: int) -> Workload:
    inner = import_module("torchvision.models").get_model(
        "deeplabv3_mobilenet_v3_large", weights_backbone=None
    )
    return _images(Call(lambda model, x: model(x)["out"], inner), batch, 320)


def _r3d(batch: int) -> Workload:
    model = import_module("torchvision.models").get_model("r3d_18")
    return Workload(model, (torch.randn(batch, 3, 8, 64, 64),))


def _vae(widths: tuple[int, ...] = (64, 128, 128)) -> Any:
    return import_module("diffusers").AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        block_out_channels=widths,
    )


def _vae_decoder(batch: int) -> Workload:
    model = Call(lambda model, z: model.decode(z).sample, _vae())
    return Workload(model, (torch.randn(batch, 4, 32, 32),), ((0, 2, 3),))


def _vae_encoder(batch: int) -> Workload:
    return Workload(_vae((96, 192)).encoder, (torch.randn(batch, 3, 80, 80),), ((0, 2, 3),))


def _diffusion_unet(batch: int) -> Workload:
    inner = import_module("diffusers").UNet2DModel(
        block_out_channels=(64, 128, 192, 256), layers_per_block=1
    )
    model = Call(lambda model, x, step: model(x, step).sample, inner)
    return Workload(model, (torch.randn(batch, 3, 48, 48), torch.full([batch], 9.0)), ((0,), (0,)))


def _whisper_encoder(batch: int) -> Workload:
    inner = _transformers("WhisperModel", "WhisperConfig").encoder  # The default size is tiny's.
    model = Call(lambda model, x: model(x).last_hidden_state, inner)
    return Workload(model, (torch.randn(batch, 80, 3000),))


def _wav2vec2(batch: int) -> Workload:
    inner = _transformers("Wav2Vec2Model", "Wav2Vec2Config", num_hidden_layers=4)
    model = Call(lambda model, x: model(x).last_hidden_state, inner)
    return Workload(model, (torch.randn(batch, 32000),))


def _mlp(batch: int) -> Workload:
    layers = [nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)]
    return Workload(nn.Sequential(*layers), (torch.randn(batch, 64),))


def _resnet(batch: int, depths: list[int], side: int = 224) -> Workload:
    return _classifier(
        "ResNet", batch, side, layer_type="basic", depths=depths, hidden_sizes=[64, 128, 256, 512]
    )


def _espcn(batch: int) -> Workload:
    layers = [nn.Conv2d(1, 64, 5, padding=2), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()]
    layers += [nn.Conv2d(64, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 9, 3, padding=1)]
    return Workload(
        nn.Sequential(*layers, nn.PixelShuffle(3)), (torch.rand(batch, 1, 224, 224),), ((0, 2, 3),)
    )


def _encoder(batch: int, tokens: int, **settings: Any) -> Workload:
    inner = _transformers("BertModel", "BertConfig", **settings)
    ids, mask = torch.randint(30000, (batch, tokens)), torch.ones(batch, tokens, dtype=torch.int64)
    model = Call(lambda model, ids, mask: model(ids, mask).last_hidden_state, inner)
    return Workload(model, (ids, mask), ((0, 1), (0, 1)))


def _smollm2(batch: int) -> Workload:
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "vocab_size": 49152,
    }
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    inner = _transformers("LlamaForCausalLM", "LlamaConfig", **sizes, **heads)
    model = Call(lambda model, ids: model(ids, use_cache=False).logits, inner)
    return Workload(model, (torch.randint(49152, (batch, 64)),), ((0, 1),))


def _operator(model: Any, *shapes: tuple[int, ...]) -> Callable[[int], Workload]:
    def make(scale: int) -> Workload:
        inputs = tuple(torch.randn(shape[0] * scale, *shape[1:]) for shape in shapes)
        made = model() if isinstance(model, functools.partial) else Call(model)
        for parameter in made.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
        return Workload(made, inputs, ((0,),) * len(inputs))

    return make


def _recurrent(kind: Callable[..., nn.Module]) -> Callable[[int], Workload]:
    def make(batch: int) -> Workload:
        model = Call(lambda layers, x: layers(x)[0], kind(128, 256, 2))
        return Workload(model, (torch.randn(50, batch, 128),), ((0, 1),))

    return make


def _spectrogram(x: torch.Tensor) -> torch.Tensor:
    return torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs() ** 2


def _generation(prepare: Callable[[str], Any], name: str) -> Callable[[int], Workload]:
    def make(_batch: int) -> Workload:
        function, model, inputs = prepare(name)
        return Workload(Call(function, model), inputs)

    return make


_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}

MODELS: dict[str, Callable[[int], Workload]] = {
    "resnet18": lambda batch: _resnet(batch, [2, 2, 2, 2]),
    "espcn": _espcn,
    "resnet50": lambda batch: _classifier("ResNet", batch),
    "minilm": lambda batch: _encoder(batch, 128, **_MINILM),
    "mobilenetv2": lambda batch: _classifier("MobileNetV2", batch, axes=(0,), tf_padding=False),
    "convnext": lambda batch: _classifier("ConvNext", batch, layer_scale_init_value=0.5),
    "vit": lambda batch: _classifier("ViT", batch, axes=(0,)),
    "smollm2": _smollm2,
    "swin": _torchvision("swin_t"),
    "densenet121": _torchvision("densenet121"),
    "unet": lambda batch: _images(networks.UNet(), batch, 256),
    "vae-decoder": _vae_decoder,
    "efficientnet-b0": _torchvision("efficientnet_b0"),
    "mobilenetv3": _torchvision("mobilenet_v3_large"),
    "whisper-encoder": _whisper_encoder,
    "mlp": _mlp,
    "deeplabv3": _deeplab,
    "r3d18": _r3d,
}
# To check that gains carry. Only RegNet has led to a change: Winograd for grouped convolutions.
UNTUNED: dict[str, Callable[[int], Workload]] = {
    "resnet34-299": lambda batch: _resnet(batch, [3, 4, 6, 3], 299),
    "regnet": lambda batch: _classifier("RegNet", batch),
    "bert-base-77": lambda batch: _encoder(batch, 77),
    "swin-hf": lambda batch: _classifier("Swin", batch, axes=(0,)),
    "googlenet": _torchvision("googlenet", aux_logits=False, init_weights=False),
    "shufflenet": _torchvision("shufflenet_v2_x1_0"),
    "efficientnetv2": _timm("efficientnetv2_rw_t"),
    "rexnet": _timm("rexnet_100"),
    "vae-encoder": _vae_encoder,
    "diffusion-unet": _diffusion_unet,
    "wav2vec2": _wav2vec2,
}
OPERATORS: dict[str, Callable[[int], Workload]] = {
    "rms_norm": _operator(functools.partial(nn.RMSNorm, 4096, 1e-6), (512, 4096)),
    "layer_norm": _operator(functools.partial(nn.LayerNorm, 4096), (512, 4096)),
    "group_norm": _operator(functools.partial(nn.GroupNorm, 32, 320), (1, 320, 64, 64)),
    "softmax": _operator(lambda x: x.softmax(-1), (2048, 1024)),
    "renorm": _operator(lambda x: x.renorm(2, 0, 1), (2048, 1024)),
    "pixel_shuffle": _operator(lambda x: F.pixel_shuffle(x, 2), (1, 64, 180, 180)),
    "cdist_p2": _operator(lambda x, y: torch.cdist(x, y), (1024, 128), (1024, 128)),
    "cdist_p1": _operator(lambda x, y: torch.cdist(x, y, 1), (1024, 128), (1024, 128)),
    "pdist": _operator(lambda x: F.pdist(x), (1024, 128)),
    "trivial": _operator(lambda x: x + 1, (4,)),
}


def _layer(make: Callable[[], nn.Module], *shape: int) -> Callable[[int], Workload]:
    return _operator(functools.partial(make), shape)


def _bags(_batch: int) -> Workload:
    return Workload(nn.EmbeddingBag(10_000, 128), (torch.randint(10_000, (512, 32)),))


def _sampled(image: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    return F.grid_sample(image, grid, align_corners=False)


# Layers that need a rewrite or a kernel of their own to keep up with eager.
LAYERS: dict[str, Callable[[int], Workload]] = {
    "dilated": _layer(lambda: nn.Conv2d(256, 256, 3, padding=12, dilation=12), 1, 256, 32, 32),
    "dilated-1d": _layer(lambda: nn.Conv1d(256, 256, 3, padding=512, dilation=512), 1, 256, 4096),
    "transposed": _layer(lambda: nn.ConvTranspose2d(128, 64, 4, 2, 1), 1, 128, 64, 64),
    "transposed-depthwise": _layer(
        lambda: nn.ConvTranspose1d(256, 256, 12, 2, groups=256), 1, 256, 2048
    ),
    "depthwise-31": _layer(lambda: nn.Conv2d(128, 128, 31, padding=15, groups=128), 1, 128, 56, 56),
    "bilinear": _layer(lambda: nn.Upsample(512, mode="bilinear"), 1, 21, 64, 64),
    "trilinear": _layer(lambda: nn.Upsample(64, mode="trilinear"), 1, 16, 32, 32, 32),
    "grid_sample": _operator(_sampled, (1, 64, 96, 96), (1, 96, 96, 2)),
    "grid_sample-rgb": _operator(_sampled, (1, 3, 256, 256), (1, 256, 256, 2)),
    "topk-rows": _operator(lambda x: x.topk(8).values, (4096, 128)),
    "embedding_bag": _bags,
    "fold": _layer(lambda: nn.Fold((64, 64), 3, padding=1), 1, 576, 4096),
    "rfft2": _operator(lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2), (96, 64, 64)),
    "linear-f64": lambda _: Workload(
        nn.Linear(512, 512).double(), (torch.randn(256, 512).double(),)
    ),
}

LOOPS: dict[str, Callable[[int], Workload]] = {
    "lstm": _recurrent(nn.LSTM),
    "gru": _recurrent(nn.GRU),
    "spectrogram": _operator(_spectrogram, (1, 480_000)),
    **{
        name: _operator(function, (100_000,))
        for name, function in {
            "cumsum": lambda x: x.cumsum(0),
            "cumprod": lambda x: x.sign().cumprod(0),
            "cummax": lambda x: x.cummax(0).indices,
            "logcumsumexp": lambda x: x.logcumsumexp(0),
            "masked_scatter": lambda x: x.masked_scatter(x > 0, x),
            "masked_select": lambda x: x[x > 0],
            "sort": lambda x: x.sort().values,
            "topk": lambda x: x.topk(5).values,
            "kthvalue": lambda x: x.kthvalue(999).values,
            "median": lambda x: x.median(0).values,
            "searchsorted": lambda x: torch.searchsorted(torch.arange(50_000) / 9999, x),
            "unique": lambda x: (x * 999).round().unique(),
        }.items()
    },
}
GENERATION = {
    "whisper-tiny": _generation(generating.speech_to_text, "openai/whisper-tiny"),
    "flan-t5-small": _generation(generating.text_to_text, "google/flan-t5-small"),
}
WORKLOADS = MODELS | UNTUNED | OPERATORS | LAYERS | LOOPS | GENERATION
GROUPS = {"models": MODELS, "untuned": UNTUNED, "operators": OPERATORS, "generation": GENERATION}
GROUPS |= {"layers": LAYERS, "loops": LOOPS}


def make(name: str, batch: int, seed: int = 0) -> Workload:
    torch.manual_seed(seed)
    workload = WORKLOADS[name](batch)
    workload.model.eval().requires_grad_(False)
    return workload
