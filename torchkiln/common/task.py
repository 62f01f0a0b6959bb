"""What a module that embeds or classifies says about its raw inputs and its labels."""

from dataclasses import dataclass, field

EMBED, CLASSIFY = "embed", "classify"
TOKEN_INPUTS = IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"


@dataclass(frozen=True)
class TextInput:
    most_tokens: int | None  # A longer text is truncated or refused.
    truncation_side: str = "right"
    pad_token: int | None = None  # None if padding would change the results.
    has_types: bool = False  # Whether the model reads the tokenizer's type ids.
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""


@dataclass(frozen=True)
class ImageInput:
    """An image is resized, cropped at its centre, and scaled. Sizes are a height and a width."""

    resize: tuple[int, int] | int  # One number is for the shorter side.
    resample: int  # Pillow's filter.
    crop: tuple[int, int]
    crop_rounds_to_even: bool = False  # Or down, where the margin is odd.
    is_bgr: bool = False
    # For each channel, the values that black and white become.
    black: tuple[float, ...] = (0, 0, 0)
    white: tuple[float, ...] = (1, 1, 1)


@dataclass(frozen=True)
class Task:
    name: str
    text: TextInput | None = None
    image: ImageInput | None = None
    lacks: str | None = None  # Why the module takes only tensors, if it does.
    labels: list[str] = field(default_factory=list)
    activation: str | None = None  # From logits to scores: "softmax" or "sigmoid".

    @property
    def takes(self) -> str:
        return "text" if self.text else "image" if self.image else "tensors"
