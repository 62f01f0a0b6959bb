"""Keys and values in buffers of a fixed size, behind transformers' cache interface."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import cache_utils


class Slots(nn.Module):
    """One layer's keys and values, each `[1, heads, tokens, features]`."""

    def __init__(self, like: Any, capacity: int) -> None:
        """`like` is the layer of transformers' own cache, after a call."""
        super().__init__()
        for name, seen in (("keys", like.keys), ("values", like.values)):
            # One spare slot: export would give a slice of the whole buffer other strides.
            shape = (*seen.shape[:2], capacity + 1, seen.shape[3])
            self.register_buffer(name, seen.new_zeros(shape), persistent=False)


class CacheLayer(cache_utils.CacheLayerMixin):
    """One layer's cache of `length` tokens."""

    def __init__(self, slots: Any, length: int) -> None:
        super().__init__()
        self._slots, self._length, self.is_initialized = slots, length, True
        self.is_sliding = False

    def lazy_initialization(self, *_: Any) -> None:
        """Does nothing, since the buffers are there already."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        positions = torch.arange(keys.size(2)) + self._length
        self._slots.keys.index_copy_(2, positions, keys)
        self._slots.values.index_copy_(2, positions, values)
        self._length = self._length + keys.size(2)
        return self.show()

    def show(self) -> Any:
        self.keys = self._slots.keys.narrow(2, 0, self._length)
        self.values = self._slots.values.narrow(2, 0, self._length)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return -1


def cache_over(slots: Sequence[Slots], length: int, *, is_whole: bool = False) -> Any:
    """Returns a transformers cache over the slots.

    One that `is_whole` is read without an update.
    """
    layers = [CacheLayer(layer, length) for layer in slots]
    for layer in layers if is_whole else ():
        layer.show()
    return cache_utils.Cache(layers=layers)


class _StaticLayer(CacheLayer):
    """A layer's cache whose length is a tensor. It shows every slot, under a mask."""

    is_compileable = True

    def show(self) -> Any:
        self.keys, self.values = self._slots.keys, self._slots.values
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._slots.keys.size(2), 0


def static_cache_over(slots: Sequence[Slots], length: Any) -> Any:
    return cache_utils.Cache(layers=[_StaticLayer(layer, length) for layer in slots])


def takes_static_cache(model: Any) -> bool:
    """Only SDPA's mask hides a slot so wholly that a kernel need not read it."""
    is_static = getattr(model, "_can_compile_fullgraph", False)
    return is_static and model.config._attn_implementation == "sdpa"


def filled_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if layer.keys is not None and layer.keys.numel()]


def why_unfit(cache: Any) -> str | None:
    """Returns why we cannot hold the cache that a model made for itself, or None if we can."""
    if not isinstance(cache, cache_utils.Cache) or not cache.layers:
        return "it keeps no cache of keys and values through transformers' cache interface"
    if type(cache) is not cache_utils.DynamicCache:
        return f"it has a cache of its own kind, {type(cache).__name__}"
    for layer in cache.layers:
        if type(layer) not in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
            return f"its cache has a {type(layer).__name__}, which is not just keys and values"
    filled = filled_layers(cache)
    if not filled or any(layer.keys.dim() != 4 for layer in filled):
        return "its cache is not laid out by batch, head, token and feature"
    return None
