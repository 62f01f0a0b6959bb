"""How a checkpoint's processor makes pixel values from an image."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.task import ImageInput
from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.frontend.huggingface.checkpoint import beside
from torchkiln.runtime.extra import library
from torchkiln.runtime.tasks.images import pixels_of

_TRIAL_SIZES = ((301, 470), (523, 97), (222, 224), (40, 43))  # Odd margins too, on either side.
_TOLERANCE = 1e-5
_UNCROPPED_SIDE = 384  # From this size, a processor with a `crop_pct` does not apply it.


def image_input_of(model: Any) -> ImageInput:
    """Reads the processor's settings, and holds our result to the processor's own."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    pillow, random = library("PIL.Image", "carrying an image processor"), np.random.default_rng(0)
    options = {"backend": "pil", "trust_remote_code": False}
    with quiet_torch():
        processor = beside(model, lambda x: AutoImageProcessor.from_pretrained(x, **options))
    if processor is None:
        raise KilnError("its checkpoint has no image processor that can be loaded")

    def theirs(image: Any) -> np.ndarray:
        return processor(images=image, return_tensors="pt")["pixel_values"][0].float().numpy()

    refusal = KilnError(f"what its {type(processor).__name__} does to an image is not supported")
    try:
        black, white = (theirs(pillow.new("RGB", (64, 64), x)) for x in ("black", "white"))
        read = _of_timm if hasattr(processor, "data_config") else _of_transformers
        found = read(processor, black.shape[1:], pillow)
        middle = slice(None), black.shape[1] // 2, black.shape[2] // 2
        found = replace(
            found, black=tuple(black[middle].tolist()), white=tuple(white[middle].tolist())
        )
        for size in _TRIAL_SIZES:
            image = pillow.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8))
            ours, expected = pixels_of(image, found), theirs(image)
            if np.abs(ours - expected).max() > _TOLERANCE * np.abs(white - black).max():
                raise refusal
    except (AttributeError, LookupError, TypeError, ValueError):
        raise refusal from None
    return found


def _of_timm(processor: Any, crop: tuple[int, int], pillow: Any) -> ImageInput:
    config = processor.data_config
    height, width = (math.floor(side / config["crop_pct"]) for side in crop)
    resize = (height, width) if config["crop_mode"] == "squash" else height
    resample = pillow.Resampling[config["interpolation"].upper()]
    return ImageInput(resize, int(resample), crop, crop_rounds_to_even=True)


def _of_transformers(processor: Any, crop: tuple[int, int], _pillow: Any) -> ImageInput:
    size, share = processor.size, getattr(processor, "crop_pct", None)
    resize = size.get("shortest_edge") or (size["height"], size["width"])
    if share and isinstance(resize, int):
        resize = int(resize / share) if resize < _UNCROPPED_SIDE else (resize, resize)
    is_bgr = bool(getattr(processor, "do_flip_channel_order", False))
    return ImageInput(resize, int(processor.resample), crop, is_bgr=is_bgr)
