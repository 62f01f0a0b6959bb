"""Making an architecture small enough to survey, with every kind of layer that it has."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_MOST_PARAMETERS = 300_000_000
_BLOCKS = 2  # Of each run of like blocks. Two, since neighbours often take turns, as Swin's do.
_WIDEST, _HEADS = 512, 8
_DEPTHS = (
    "num_hidden_layers",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
)
_LIMITS = dict.fromkeys(_DEPTHS, _BLOCKS)
_LIMITS |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "ffn_dim"), 3 * _WIDEST)
_LIMITS |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8)
_LIMITS |= {
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": 4096,
    "pad_token_id": 0,
}


class Unfit(Exception):
    """The architecture cannot be built or run by the survey's rules, even in eager."""


def without_giants(build: Callable[[], nn.Module]) -> nn.Module:
    """Builds a model, and gives up as soon as it has too many parameters."""
    total = 0

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        nonlocal total
        total += 0 if parameter is None else parameter.numel()
        if total > _MOST_PARAMETERS:
            raise Unfit(f"it has over {_MOST_PARAMETERS:,} parameters")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        return build()


def shorten_config(config: Any) -> Any:
    """Cuts a transformers configuration's depth, width, vocabulary and experts."""
    limits = dict(_LIMITS)
    width = getattr(config, "hidden_size", None)
    if isinstance(width, int) and width > 2 * _WIDEST:
        limits |= {"hidden_size": _WIDEST, "head_dim": _WIDEST // _HEADS}
        limits |= {"num_attention_heads": _HEADS, "num_key_value_heads": _HEADS}
    for name, value in config.to_dict().items():
        aliases = [name, *(usual for usual, own in config.attribute_map.items() if own == name)]
        if type(value) is int:
            setattr(config, name, min(value, *(limits.get(alias, value) for alias in aliases)))
        elif name.endswith("layer_types") and value and name in vars(config):
            setattr(config, name, (list(dict.fromkeys(value)) * _BLOCKS)[:_BLOCKS])
        elif name in config.sub_configs and value:
            shorten_config(getattr(config, name))
    if getattr(config, "num_key_value_heads", 0) is None:
        config.num_key_value_heads = config.num_attention_heads
    config.use_cache = False
    return config


def shorten_blocks(model: nn.Module, run_model: Callable[[], object]) -> None:
    """Keeps the first few of each run of blocks whose parameters have the same shapes.

    A model that then fails, as one that concatenates its blocks' outputs does, is left whole.
    """

    def kind(item: tuple[str, nn.Module]) -> object:
        shapes = [x.shape for x in item[1].parameters()]
        return (type(item[1]), shapes) if len(shapes) > 2 else item[0]

    holders = {x: dict(x._modules) for x in model.modules() if isinstance(x, nn.Sequential)}
    for holder in holders:
        for _, run in itertools.groupby(list(holder.named_children()), kind):
            for name, _ in list(run)[_BLOCKS:]:
                delattr(holder, name)
    try:
        with torch.no_grad():
            run_model()
    except RuntimeError:
        for holder, blocks in holders.items():
            holder._modules = blocks


def settle(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """Makes the weights like trained ones: none is uniform, and batch norms fit their inputs."""
    model.eval().requires_grad_(False)
    for parameter in model.parameters():
        if (
            parameter.is_floating_point()
            and parameter.numel()
            and parameter.min() == parameter.max()
        ):
            parameter += 0.02 * torch.randn_like(parameter)
    norms = [x for x in model.modules() if isinstance(x, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 0.9
    if norms:
        model(*(torch.cat([x, -x]) for x in inputs))
    model.eval()
