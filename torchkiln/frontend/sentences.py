"""A sentence-transformers repository's own pooling and normalization, without that library."""

import json
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend.sources.huggingface import file_beside


def _places(mask: Tensor) -> Tensor:
    return mask * torch.arange(1, mask.size(1) + 1)[:, None]


def _weighted(tokens: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _token_at(tokens: Tensor, place: Tensor) -> Tensor:
    return tokens.gather(1, place[:, None].expand(-1, 1, tokens.size(2)))[:, 0]


# From `[batch, tokens, features]` and a mask `[batch, tokens, 1]`, in the order they are joined.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: _token_at(tokens, mask.argmax(1)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda tokens, mask: _weighted(tokens, mask, 0.5),
    "weightedmean": lambda tokens, mask: _weighted(tokens, _places(mask)),
    "lasttoken": lambda tokens, mask: _token_at(tokens * mask, _places(mask).argmax(1)),
}
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")


class _Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return functional.normalize(embedding, dim=-1)


class SentenceHead(nn.Module):
    def __init__(self, poolings: Sequence[str], layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self._poolings, self.layers = [_POOLINGS[name] for name in poolings], nn.Sequential(*layers)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        shown = torch.ones_like(tokens[..., :1]) if mask is None else mask[..., None].to(tokens)
        return self.layers(torch.cat([pool(tokens, shown) for pool in self._poolings], -1))


def sentence_head_of(model: Any) -> SentenceHead | None:
    listing = file_beside(model, "modules.json")
    if listing is None:
        return None
    try:
        _, pooling, *others = _read(listing)
        if _kind(pooling) != "Pooling":
            raise _unknown(pooling)
        poolings = _poolings(_read(_own_file(model, pooling, "config.json")))
        return SentenceHead(poolings, [_layer(model, module) for module in others])
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise KilnError(
            f"the modules that {listing} lists are malformed: {summarize(error)}. Mend them, or "
            "choose the task features."
        ) from error


def _read(path: str) -> Any:
    return json.loads(Path(path).read_bytes())


def _kind(module: dict[str, str]) -> str:
    library, *_, kind = module["type"].split(".")
    return kind if library == "sentence_transformers" else module["type"]


def _unknown(module: dict[str, str]) -> KilnError:
    return KilnError(
        f"the checkpoint's module {module['type']} is not supported; Pooling, Dense and Normalize "
        "are. Choose the task features."
    )


def _own_file(model: Any, module: dict[str, str], name: str) -> str:
    wanted = posixpath.join(module["path"], name)
    if path := file_beside(model, wanted):
        return path
    raise KilnError(f"the checkpoint lacks {wanted}. Add it, or choose the task features.")


def _poolings(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    flags = zip(_POOLINGS, (*_FLAGS, "lasttoken"))
    return [name for name, x in flags if config.get(f"pooling_mode_{x}", name == "mean")] or [
        "mean"
    ]


def _layer(model: Any, module: dict[str, str]) -> nn.Module:
    from safetensors.torch import load_file

    if _kind(module) == "Normalize":
        return _Normalize()
    if _kind(module) != "Dense":
        raise _unknown(module)
    config = _read(_own_file(model, module, "config.json"))
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    weights = load_file(_own_file(model, module, "model.safetensors"))
    linear.load_state_dict({name.removeprefix("linear."): x for name, x in weights.items()})
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    return nn.Sequential(linear, getattr(nn, activation)())
