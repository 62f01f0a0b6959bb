"""`hf:MODEL`: a transformers model, with example inputs built from its config."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

from torchkiln.common.errors import KilnError
from torchkiln.common.shape_options import DynamicAxis, InputShape
from torchkiln.frontend.sources import shapes as shaping
from torchkiln.frontend.sources.source import Source

_FILLS = {"attention_mask": 1, "token_type_ids": 0}


@dataclass(eq=False)
class _InputAxis:
    """One size, which several inputs may share."""

    size: int
    dimension: Any = None  # Static if None.


def _axes_of(model: Any, task: str | None) -> dict[str, list[_InputAxis]]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    text = config.get_text_config()

    def first(*names: str, within: Any = config) -> Any:
        return next((getattr(within, name) for name in names if getattr(within, name, None)), None)

    def length(size: int, limit: int | None) -> _InputAxis:
        return _InputAxis(min(size, limit - 1) if limit else size, Dim.DYNAMIC(min=1, max=limit))

    batch = _InputAxis(2, Dim.DYNAMIC(min=1))
    positions = first("max_target_positions", "max_position_embeddings", within=text)
    main = model.main_input_name
    inputs: dict[str, list[_InputAxis]] = {}
    if main == "input_ids":
        tokens = [batch, length(32, positions)]
        optional = ["attention_mask"] + ["token_type_ids"] * (
            getattr(text, "type_vocab_size", 0) > 1
        )
        inputs = {main: tokens} | {name: tokens for name in optional if name in accepted}
    if main == "pixel_values" or ("pixel_values" in accepted and first("logit_scale_init_value")):
        vision = first("vision_config", "encoder") or config
        side = first("image_size", within=vision) or 224
        sides = side if isinstance(side, list | tuple) else (side, side)
        image = (first("num_channels", within=vision) or 3, *sides)
        timm = first("pretrained_cfg") or {}
        if task or timm.get("fixed_input_size"):  # Otherwise as released, whatever timm prefers.
            image = timm.get("input_size", image)
        inputs["pixel_values"] = [batch, *map(_InputAxis, image)]
    elif main == "input_features" and first("num_mel_bins") and first("max_source_positions"):
        inputs[main] = [
            batch,
            _InputAxis(config.num_mel_bins),
            _InputAxis(2 * config.max_source_positions),
        ]
    elif main == "input_values":
        inputs[main] = [batch, _InputAxis(16000, Dim.DYNAMIC)]
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = [batch, length(8, positions)]
    return inputs


def source_for(
    model: Any,
    shapes: Sequence[InputShape] = (),
    axes: Sequence[DynamicAxis] = (),
    task: str | None = None,
) -> Source:
    """Builds example inputs for a model.

    Batch and sequence length are dynamic, unless `shapes` sets them and `axes` does not.
    """
    inputs, accepted = _axes_of(model, task), inspect.signature(model.forward).parameters
    for wanted in shapes:
        shaping.require_input(wanted.name, accepted)
        if len(inputs.get(wanted.name, [])) != len(wanted.shape):
            inputs[wanted.name] = [_InputAxis(size) for size in wanted.shape]
        for axis, size in zip(inputs[wanted.name], wanted.shape):
            axis.size, axis.dimension = size, None
    if model.main_input_name not in inputs:
        raise KilnError(
            "the config does not give the input's shape. "
            f"Add --input {model.main_input_name}=SHAPE:DTYPE."
        )
    for asked in axes:
        shaping.require_input(asked.name, inputs)
        shaping.require_axis(asked, len(inputs[asked.name]))
        axis = inputs[asked.name][asked.axis]
        axis.size, axis.dimension = shaping.example_size(axis.size, asked), shaping.dimension(asked)

    dtypes = {wanted.name: wanted.dtype for wanted in shapes if wanted.dtype}
    examples = {
        name: _example(model, name, [axis.size for axis in own]) for name, own in inputs.items()
    }
    for name, dtype in dtypes.items():
        examples[name] = shaping.example_for(
            InputShape(name, tuple(examples[name].shape), dtype), examples[name]
        )
    dynamic = {
        name: {i: axis.dimension for i, axis in enumerate(own) if axis.dimension}
        for name, own in inputs.items()
    }
    return Source(
        model.eval(),
        (),
        examples,
        dynamic,
        {name: _FILLS[name] for name in inputs if name in _FILLS},
        is_made_up=True,
    )


def _example(model: Any, name: str, shape: list[int]) -> torch.Tensor:
    random = torch.Generator().manual_seed(0)
    if name.endswith("input_ids"):
        return torch.randint(model.config.get_text_config().vocab_size, shape, generator=random)
    if name.endswith("_ids"):
        return torch.zeros(shape, dtype=torch.int64)
    if name.endswith("mask"):
        mask = torch.ones(shape, dtype=torch.int64)
        mask[1:, ..., 1 + shape[-1] // 2 :] = 0  # So that verification sees padding.
        return mask
    return torch.randn(shape, generator=random).to(model.dtype)
