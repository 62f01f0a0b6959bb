"""From an image to a model's pixel values."""

import io
import os
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.task import ImageInput
from torchkiln.runtime.extra import library

_MOST_RESIZED_PIXELS = 1 << 26


def read_image(item: Any) -> Any:
    """Returns it upright and in RGB, as transformers' pipelines do."""
    pillow, operations = (library(f"PIL.{x}", "an image") for x in ("Image", "ImageOps"))
    is_path = isinstance(item, str | os.PathLike)
    if (
        isinstance(item, np.ndarray)
        and item.dtype == np.uint8
        and item.shape[2:] in ((), (3,), (4,))
    ):
        item = pillow.fromarray(item)
    elif isinstance(item, bytes):
        item = io.BytesIO(item)
    elif not (is_path or isinstance(item, pillow.Image) or hasattr(item, "read")):
        raise KilnError(
            "an image is a path, a file's bytes, a Pillow image or a uint8 array of height × "
            "width × 3. For pixel values that are ready, call the module."
        )
    name = os.fspath(item) if is_path else "an image"
    # Pillow would hand PostScript to another program.
    pillow.init()
    formats = [x for x in pillow.ID if x != "EPS"]
    try:
        image = item if isinstance(item, pillow.Image) else pillow.open(item, formats=formats)
        image = operations.exif_transpose(image)
        is_deep = image.mode[0] in "IF" and np.asarray(image).max(initial=0) > 255
        image = image.convert("RGB")
    except pillow.UnidentifiedImageError:
        raise KilnError(
            f"cannot read {name}: it is in no image format that Pillow knows."
        ) from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or summarize(error)
        raise KilnError(f"cannot read {name}: {reason.rstrip('.')}.") from None
    if is_deep:
        raise KilnError(f"{name} has more than 8 bits a pixel, which would be clipped. Convert it.")
    return image


def pixels_of(image: Any, settings: ImageInput) -> np.ndarray:
    """Returns `[channels, height, width]` in f32."""
    if isinstance(side := settings.resize, int):
        shorter = max(min(image.size), 1)
        width, height = (int(side * length / shorter) for length in image.size)
    else:
        height, width = side
    if not 0 < min(image.size) * width * height <= min(image.size) * _MOST_RESIZED_PIXELS:
        raise KilnError(f"an image of {image.width}×{image.height} is too thin. Crop it first.")
    margins = (height - settings.crop[0], width - settings.crop[1])
    top, left = (round(x / 2) if settings.crop_rounds_to_even else x // 2 for x in margins)
    box = left, top, left + settings.crop[1], top + settings.crop[0]
    channels = np.asarray(image.resize((width, height), settings.resample).crop(box))
    channels = channels.transpose(2, 0, 1)[:: -1 if settings.is_bgr else 1]
    black, white = np.array([settings.black, settings.white], np.float32)[..., None, None]
    return np.ascontiguousarray(channels * ((white - black) / 255) + black)
