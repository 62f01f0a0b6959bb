"""Which architectures the survey takes. Rules choose them, so that taste cannot."""

import inspect
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.survey.shortening import (
    Unfit,
    settle,
    shorten_blocks,
    shorten_config,
    without_giants,
)
from benchmarks.workloads import Call, Workload

_TIMM_STEP, _TRANSFORMERS_STEP = 3, 10
_MOST_FLOPS = 100 * 10**9
_SIZE_WORDS = (
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs",
    "tiny",
    "small",
    "_s$",
    "_t$",
    "b0",
    "18",
    "",
)
_TOKENS, _SAMPLES = 128, 16000
_IMAGE, _CLIP = (3, 224, 224), (3, 16, 112, 112)


def names() -> list[str]:
    """Returns each as `library.name`."""
    return [f"{library}.{name}" for library, (listed, _) in _LIBRARIES.items() for name in listed()]


def make(name: str) -> Workload:
    """Builds one, with seeded random weights. Raises `Unfit` if even eager cannot run it."""
    library, _, own = name.partition(".")
    torch.manual_seed(0)
    try:
        model, inputs = _LIBRARIES[library][1](own)
        whole = Call(_first_output, nn.Sequential(model))
        shorten_blocks(model, lambda: whole.eval()(*inputs))
        settle(whole, inputs)
        with FlopCounterMode(display=False) as counter:
            is_finite = bool(whole(*inputs).isfinite().all())
    except Exception as error:
        raise Unfit(f"{type(error).__name__}: {error}") from None
    if not is_finite:
        raise Unfit("its random weights give no finite output")
    if counter.get_total_flops() > _MOST_FLOPS:
        raise Unfit(f"it takes over {_MOST_FLOPS:,} operations")
    return Workload(whole, inputs)


def _first_output(holder: nn.Sequential, *inputs: torch.Tensor) -> torch.Tensor:
    (model,) = holder
    if hasattr(model, "main_input_name"):
        decoded = (
            {"decoder_input_ids": torch.arange(32)[None]} if model.config.is_encoder_decoder else {}
        )
        return model(**{model.main_input_name: inputs[0]}, **decoded)[0]
    return pytree.tree_leaves(model(*inputs))[0]


def _smallest(family: list[str]) -> str:
    return next(name for word in _SIZE_WORDS for name in family if re.search(word, name))


def _torchvision_names() -> Iterator[str]:
    """One of each family. Detectors are left out, since their time depends on what they find."""
    models, families = import_module("torchvision.models"), dict[str, list[str]]()
    for name in models.list_models():
        families.setdefault(models.get_model_builder(name).__module__, []).append(name)
    for family, members in families.items():
        if not re.search("detection|quantization", family):
            yield _smallest(members)


def _torchvision(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    builder = import_module("torchvision.models").get_model_builder(name)
    kind = builder.__module__.split(".")[2]
    model = without_giants(
        lambda: builder(**{"weights_backbone": None} if kind == "segmentation" else {})
    )
    shape = _CLIP if kind == "video" else _IMAGE
    return model, tuple(torch.randn(1, *shape) for _ in range(1 + (kind == "optical_flow")))


def _timm_names() -> Iterator[str]:
    """One of every third family."""
    timm = import_module("timm")
    return (
        _smallest(timm.list_models(module=x)) for x in sorted(timm.list_modules())[::_TIMM_STEP]
    )


def _timm(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    model: Any = without_giants(lambda: import_module("timm").create_model(name))
    return model, (torch.randn(1, *model.pretrained_cfg["input_size"]),)


def _transformers_names() -> list[str]:
    """Every tenth model type."""
    return sorted(import_module("transformers.models.auto.modeling_auto").MODEL_MAPPING_NAMES)[
        ::_TRANSFORMERS_STEP
    ]


def _transformers(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    transformers = import_module("transformers")
    config = shorten_config(transformers.AutoConfig.for_model(name))
    model: Any = without_giants(
        lambda: transformers.AutoModel.from_config(config, dtype=torch.float32)
    )
    side = getattr(config, "image_size", None) or _IMAGE[-1]
    examples = {
        "input_ids": torch.randint(3, 30, (1, _TOKENS)),
        "pixel_values": torch.randn(1, 3, *[side] * 2 if isinstance(side, int) else side),
        "input_values": torch.randn(1, *[1] * hasattr(config, "codebook_size"), _SAMPLES),
        "input_features": torch.randn(1, 200, getattr(config, "num_mel_bins", 80)),
        "past_values": torch.randn(1, getattr(config, "context_length", _TOKENS), 1),
    }
    return model, (examples[model.main_input_name],)


def _required(kind: Any) -> list[str]:
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    return [
        x.name for x in parameters if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD
    ]


def _diffusers_names() -> Iterator[str]:
    """Each autoencoder and U-Net that needs only a sample, and perhaps a time step."""
    diffusers = import_module("diffusers")
    for name in sorted(dir(diffusers)):
        is_listed = re.fullmatch(r"(AutoencoderKL|Autoencoder(?!KL)\w+|UNet\w+Model|VQModel)", name)
        if is_listed and _required(getattr(diffusers, name)) in (
            ["sample"],
            ["sample", "timestep"],
        ):
            yield name


def _diffusers(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    kind = getattr(import_module("diffusers"), name)
    model: Any = without_giants(kind)
    first = next(x for x in model.modules() if isinstance(x, nn.Conv1d | nn.Conv2d | nn.Conv3d))
    space = [(_SAMPLES,), (64, 64), (5, 32, 32)][first.weight.dim() - 3]
    sample = torch.randn(1, model.config.get("in_channels") or first.in_channels, *space)
    return model, (sample, torch.tensor([9.0]))[: len(_required(kind))]


_LIBRARIES: dict[str, tuple[Callable[[], Any], Callable[[str], Any]]] = {
    "torchvision": (_torchvision_names, _torchvision),
    "timm": (_timm_names, _timm),
    "transformers": (_transformers_names, _transformers),
    "diffusers": (_diffusers_names, _diffusers),
}
