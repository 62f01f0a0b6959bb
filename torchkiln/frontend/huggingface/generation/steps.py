"""The entry points of a model whose cache holds one text."""

import inspect
import math
from typing import Any

import torch
from torch import nn
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from torchkiln.frontend.huggingface.generation.caches import (
    Slots,
    cache_over,
    filled_layers,
    static_cache_over,
)


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _slots(cache: Any, capacity: int) -> nn.ModuleList:
    return nn.ModuleList(Slots(layer, capacity) for layer in filled_layers(cache))


def keep_last_logits(model: Any) -> None:
    model.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0][:, -1:])


def encode(model: Any, source: torch.Tensor) -> torch.Tensor:
    source = source.to(model.dtype) if source.is_floating_point() else source
    return model.get_encoder()(source, return_dict=True).last_hidden_state


class Decoder(nn.Module):
    """Reads tokens into the cache, and gives the logits of the next."""

    def __init__(self, model: Any, like: Any, context: int) -> None:
        super().__init__()
        self.model, self.cache, self._keyword = model, _slots(like, context), cache_keyword(model)
        keep_last_logits(model)

    def forward(self, input_ids: torch.Tensor, seen: torch.Tensor) -> dict[str, torch.Tensor]:
        """`seen` is as long as the text so far, which ends with `input_ids`."""
        return self._logits(self._own_cache(input_ids, seen), input_ids=input_ids)

    def _own_cache(self, input_ids: torch.Tensor, seen: torch.Tensor) -> Any:
        torch._check(input_ids.size(1) <= seen.size(0))
        return cache_over(self.cache, seen.size(0) - input_ids.size(1))

    def _logits(self, cache: Any, **inputs: Any) -> dict[str, torch.Tensor]:
        output = self.model(**inputs, **{self._keyword: cache}, use_cache=True, return_dict=True)
        return {"logits": output.logits[0, -1].float()}


class StaticDecoder(nn.Module):
    """Reads one token with no dynamic size, so that one CUDA graph serves every position."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, input_ids: torch.Tensor, position: torch.Tensor) -> dict[str, torch.Tensor]:
        cache = static_cache_over(self.decoder.cache, position)
        return self.decoder._logits(cache, input_ids=input_ids)


class CrossDecoder(Decoder):
    """A decoder that also attends to the keys and values that `Encoder` left."""

    def __init__(self, model: Any, like: Any, context: int, encoded: torch.Tensor) -> None:
        super().__init__(model, like.self_attention_cache, context)
        self._length, self._width = encoded.shape[1:]
        self._dtype = encoded.dtype
        capacity = context if model.main_input_name == "input_ids" else self._length
        self.cross_cache = _slots(like.cross_attention_cache, capacity)

    def forward(
        self, input_ids: torch.Tensor, seen: torch.Tensor, source: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        """`source` is as long as the encoder's input, unless that has a fixed length."""
        length = self._length if source is None else source.size(0)
        cross = cache_over(self.cross_cache, length, is_whole=True)
        cache = cache_utils.EncoderDecoderCache(self._own_cache(input_ids, seen), cross)
        # Only its shape is read. A model that read more could not go unnoticed.
        encoded = torch.full((1, length, self._width), math.nan, dtype=self._dtype)
        return self._logits(
            cache, decoder_input_ids=input_ids, encoder_outputs=BaseModelOutput(encoded)
        )

    def remember(self, encoded: torch.Tensor) -> None:
        """Fills the cross-attention cache by one step.

        The rest of that step is unused, and not compiled.
        """
        cross = cache_over(self.cross_cache, 0)
        cache = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cross)
        start = torch.zeros(1, 1, dtype=torch.int64)
        self._logits(cache, decoder_input_ids=start, encoder_outputs=BaseModelOutput(encoded))


class Encoder(nn.Module):
    def __init__(self, decoder: CrossDecoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, source: torch.Tensor) -> dict[str, torch.Tensor]:
        encoded = encode(self.decoder.model, source)
        self.decoder.remember(encoded)
        return {"encoder_last_hidden_state": encoded}
