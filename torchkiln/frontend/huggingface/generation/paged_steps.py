"""The entry points of a model whose cache several texts share.

Each pool has a row for each token. A call gets a table of rows for each pool, and the model sees
its texts as a batch that is padded on the left.
"""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from torchkiln.common.generation import PLACES, SOURCE_PLACES, WINDOW_PLACES
from torchkiln.frontend.huggingface.generation.caches import CacheLayer, filled_layers
from torchkiln.frontend.huggingface.generation.steps import cache_keyword, encode, keep_last_logits


class Pool(nn.Module):
    """One layer's keys and values, each `[rows, heads × features]`."""

    def __init__(self, like: Any, table: str, rows: int) -> None:
        super().__init__()
        self.table, self.heads = table, like.keys.size(1)
        for name, seen in (("keys", like.keys), ("values", like.values)):
            zeros = seen.new_zeros(rows, seen.size(1) * seen.size(3))
            self.register_buffer(name, zeros, persistent=False)


class _PagedLayer(CacheLayer):
    def __init__(
        self, pool: Pool, places: torch.Tensor, new: torch.Tensor | None, length: int
    ) -> None:
        """`new` has the rows to write. The texts are `length` long without those, with padding."""
        super().__init__(pool, length)
        self._places, self._new, self.is_sliding = places, new, pool.table == WINDOW_PLACES

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        for pool, states in ((self._slots.keys, keys), (self._slots.values, values)):
            pool.index_copy_(0, self._new, states.transpose(1, 2).reshape(-1, pool.size(1)))
        self._length = self._length + keys.size(2)
        return self.show()

    def show(self) -> Any:
        self.keys, self.values = (
            functional.embedding(self._places, x)
            .unflatten(2, (self._slots.heads, -1))
            .transpose(1, 2)
            for x in (self._slots.keys, self._slots.values)
        )
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._places.size(1), self._length + query_length - self._places.size(1)


def sliding_window_of(cache: Any, context: int) -> int | None:
    """Returns the longest window of any layer, if it is shorter than the context."""
    window = max(getattr(x, "sliding_window", 0) for x in filled_layers(cache))
    return window if 0 < window < context else None


class PagedDecoder(nn.Module):
    """Reads as many tokens of each text into the cache, and gives the logits of each one's next."""

    def __init__(self, model: Any, output: Any, rows: Mapping[str, int]) -> None:
        """`output` is that of a first call. `rows` has the size of each pool."""
        super().__init__()
        self.model, self._keyword = model, cache_keyword(model)
        cache = getattr(output, self._keyword)
        layers = filled_layers(getattr(cache, "self_attention_cache", cache))
        tables = [
            WINDOW_PLACES if x.is_sliding and WINDOW_PLACES in rows else PLACES for x in layers
        ]
        self.pools = nn.ModuleList(Pool(x, name, rows[name]) for x, name in zip(layers, tables))
        crossed = filled_layers(cache.cross_attention_cache) if SOURCE_PLACES in rows else []
        self.source_pools = nn.ModuleList(
            Pool(x, SOURCE_PLACES, rows[SOURCE_PLACES]) for x in crossed
        )
        self._width = output.encoder_last_hidden_state.size(2) if crossed else 0
        keep_last_logits(model)

    def forward(
        self,
        input_ids: torch.Tensor,
        places: torch.Tensor,
        window_places: torch.Tensor | None = None,
        source_places: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        count, length, is_token = input_ids.size(1), places.size(1), places != 0
        tables = {PLACES: places} | (
            {} if window_places is None else {WINDOW_PLACES: window_places}
        )
        for table in tables.values():
            torch._check(count <= table.size(1))
            torch._check(table.size(1) <= length)
        news = {name: x.narrow(1, x.size(1) - count, count).flatten() for name, x in tables.items()}
        layers = [
            _PagedLayer(x, tables[x.table], news[x.table], length - count) for x in self.pools
        ]
        cache = cache_utils.Cache(layers=layers)
        # transformers branches on whether the mask is longer than a window. Now it always is.
        mask = is_token.long() if window_places is None else functional.pad(is_token.long(), (0, 1))
        inputs: dict[str, Any] = {"input_ids": input_ids, "attention_mask": mask}
        if source_places is not None:
            inputs = {f"decoder_{name}": x for name, x in inputs.items()} | self._encoded(
                source_places
            )
            cache = cache_utils.EncoderDecoderCache(cache, self._source_cache(source_places, None))
        with self._at(
            (is_token.sum(1, keepdim=True) - count + torch.arange(count)).clamp(min=0)
        ) as more:
            output = self.model(
                **inputs, **more, **{self._keyword: cache}, use_cache=True, return_dict=True
            )
        return {"logits": output.logits[:, -1].float()}

    def _encoded(self, places: torch.Tensor) -> dict[str, Any]:
        # Only its shape is read. A model that read more could not go unnoticed.
        hidden = torch.full(
            (*places.shape, self._width), math.nan, dtype=self.source_pools[0].keys.dtype
        )
        mask = (
            {"attention_mask": (places != 0).long()}
            if self.model.main_input_name == "input_ids"
            else {}
        )
        return {"encoder_outputs": BaseModelOutput(hidden), **mask}

    def _source_cache(self, places: torch.Tensor, new: torch.Tensor | None) -> Any:
        length = places.size(1) if new is None else 0
        layers = [_PagedLayer(pool, places, new, length) for pool in self.source_pools]
        for layer in layers if new is None else ():
            layer.show()
        return cache_utils.Cache(layers=layers)

    @contextlib.contextmanager
    def _at(self, positions: torch.Tensor) -> Iterator[dict[str, torch.Tensor]]:
        """Gives each text its own positions: as an argument, or in place of a table's lookup."""
        name = f"{'decoder_' * self.model.config.is_encoder_decoder}position_ids"
        table = getattr(self.model.get_decoder(), "embed_positions", None)
        if name in inspect.signature(self.model.forward).parameters:
            yield {name: positions}
        elif isinstance(table, nn.Embedding):
            rows = functional.embedding(positions + getattr(table, "offset", 0), table.weight)
            with table.register_forward_hook(lambda *_: rows):
                yield {}
        else:
            yield {}

    def remember(self, encoded: torch.Tensor, places: torch.Tensor) -> None:
        """Fills the cross-attention cache by one step, the rest of which is not compiled."""
        crossed = self._source_cache(places, places.flatten())
        cache = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), crossed)
        inputs = {"decoder_input_ids": torch.zeros(1, 1, dtype=torch.int64), self._keyword: cache}
        self.model(**inputs, encoder_outputs=BaseModelOutput(encoded), use_cache=True)

    def buffers_by_table(self) -> Sequence[tuple[str, torch.Tensor]]:
        pools = (*self.pools, *self.source_pools)
        return [(pool.table, buffer) for pool in pools for buffer in pool.buffers()]


class PagedEncoder(nn.Module):
    def __init__(self, decoder: PagedDecoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, source: torch.Tensor, source_places: torch.Tensor) -> dict[str, torch.Tensor]:
        encoded = encode(self.decoder.model, source)
        self.decoder.remember(encoded, source_places)
        return {"encoder_last_hidden_state": encoded}
