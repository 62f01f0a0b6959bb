"""A sentence-transformers repository's own pooling and normalization, without that library."""

import json
import posixpath
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pickle import PickleError
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend.huggingface.checkpoint import file_beside


def _places(mask: Tensor) -> Tensor:
    """Numbers the tokens, from 1 at the first that is not padding."""
    return mask * (torch.arange(1, mask.size(1) + 1)[:, None] - mask.argmax(1, keepdim=True))


def _weighted(tokens: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _token_at(tokens: Tensor, place: Tensor) -> Tensor:
    return tokens.gather(1, place[:, None].expand(-1, 1, tokens.size(2)))[:, 0]


# From `[batch, tokens, features]` and a mask `[batch, tokens, 1]`, in the order they are joined.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: _token_at(tokens, mask.argmax(1)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda tokens, mask: _weighted(tokens, mask, 0.5),
    "weightedmean": lambda tokens, mask: _weighted(tokens, _places(mask)),
    "lasttoken": lambda tokens, mask: _token_at(tokens * mask, _places(mask).argmax(1)),
}
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")
_POOLING_FLAGS = dict(zip((f"pooling_mode_{x}" for x in (*_FLAGS, "lasttoken")), _POOLINGS))

# For each file, the values that each field may have. `_ANY` is for a field that we apply, or that
# concerns only the tokenizer, which `text_input.py` sees to.
_ANY: Any = object()
_UNSET: tuple[Any, ...] = (None, {})
_FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
# A chat template, and so the format of messages, concerns only the tokenizer.
_MODALITIES = [
    {"text": _FORWARD},
    *(
        {"text": _FORWARD, "message": _FORWARD | x}
        for x in ({}, {"format": "flat"}, {"format": "structured"})
    ),
]
_ON_THE_EMBEDDING = dict.fromkeys(
    ("module_input_name", "module_output_name"), (None, "sentence_embedding")
)
_MODEL_FIELDS = {
    **dict.fromkeys(("__version__", "similarity_fn_name", "truncate_dim"), _ANY),
    **dict.fromkeys(("prompts", "default_prompt_name"), _ANY),
    "model_type": (None, "SentenceTransformer"),
}
_TRANSFORMER_FIELDS = {
    **dict.fromkeys(("max_seq_length", "do_lower_case", "tokenizer_name_or_path"), _ANY),
    **dict.fromkeys(("tokenizer_args", "processor_kwargs", "processing_kwargs"), _ANY),
    **dict.fromkeys(("unpad_inputs", "query_length", "document_length"), _ANY),
    "transformer_task": ("feature-extraction",),
    "modality_config": (None, *_MODALITIES),
    "module_output_name": (None, "token_embeddings"),
}
_POOLING_FIELDS = dict.fromkeys(
    ("embedding_dimension", "word_embedding_dimension", "pooling_mode", *_POOLING_FLAGS), _ANY
) | {"include_prompt": (True,)}
_DENSE_FIELDS = _ON_THE_EMBEDDING | dict.fromkeys(
    ("in_features", "out_features", "bias", "activation_function", "use_residual"), _ANY
)


class _Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return functional.normalize(embedding, dim=-1)


class _Dense(nn.Module):
    """A Dense module of sentence-transformers, with its parts named as in the checkpoint."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, config.get("bias", True))
        activation = config.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.nn."):
            raise _unsupported(f"activation function {activation}")
        self.activation_function = getattr(nn, activation.rpartition(".")[2])()
        self.residual = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, False)

    def forward(self, embedding: Tensor) -> Tensor:
        result = self.activation_function(self.linear(embedding))
        return result if self.residual is None else result + self.residual(embedding)


class SentenceHead(nn.Module):
    def __init__(
        self, poolings: Sequence[str], layers: Sequence[nn.Module], settings: Mapping[str, Any]
    ) -> None:
        """`settings` are those of the whole repository, and of its Transformer module."""
        super().__init__()
        self._poolings, self.layers = [_POOLINGS[name] for name in poolings], nn.Sequential(*layers)
        self.settings, self._width = settings, settings.get("truncate_dim")

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        # 16 bits could not count the tokens.
        wide = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
        shown = torch.ones_like(wide[..., :1]) if mask is None else mask[..., None].to(wide)
        pooled = torch.cat([pool(wide, shown) for pool in self._poolings], -1)
        return self.layers(pooled.to(tokens.dtype))[..., : self._width]


def sentence_head_of(model: Any) -> SentenceHead | None:
    listing = file_beside(model, "modules.json")
    if listing is None:
        return None
    try:
        first, pooling, *others = json.loads(Path(listing).read_bytes())
        for module, kind in ((first, "Transformer"), (pooling, "Pooling")):
            if _kind(module) != kind:
                raise _unknown(module)
        own = _config(model, first, "sentence_bert_config.json", _TRANSFORMER_FIELDS)
        whole = _config(model, {"path": ""}, "config_sentence_transformers.json", _MODEL_FIELDS)
        _own_file(model, pooling, "config.json")
        poolings = _poolings(_config(model, pooling, "config.json", _POOLING_FIELDS))
        layers = [_layer(model, module) for module in others]
        return SentenceHead(poolings, layers, own | whole)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, PickleError) as error:
        raise KilnError(
            f"the modules that {listing} lists are malformed: {summarize(error)}. Mend them, or "
            "choose the task features."
        ) from error


def _config(
    model: Any, module: dict[str, str], name: str, fields: Mapping[str, Any]
) -> dict[str, Any]:
    """Reads a module's config, which is empty if the file is missing.

    It refuses each field that would not be honoured.
    """
    wanted = posixpath.join(module["path"], name)
    config = json.loads(Path(path).read_bytes()) if (path := file_beside(model, wanted)) else {}
    for field, value in config.items():
        if (allowed := fields.get(field, _UNSET)) is not _ANY and value not in allowed:
            raise _unsupported(f"setting {field}={json.dumps(value):.80}, in {wanted},")
    return config


def _kind(module: dict[str, str]) -> str:
    library, *_, kind = module["type"].split(".")
    return kind if library == "sentence_transformers" else module["type"]


def _unsupported(what: str) -> KilnError:
    return KilnError(f"the checkpoint's {what} is not supported. Choose the task features.")


def _unknown(module: dict[str, str]) -> KilnError:
    return KilnError(
        f"the checkpoint's module {module['type']} is not supported; a Transformer, then Pooling, "
        "Dense and Normalize are. Choose the task features."
    )


def _own_file(model: Any, module: dict[str, str], *names: str) -> str:
    """Returns the first of `names` that the module has."""
    wanted = [posixpath.join(module["path"], name) for name in names]
    for path in filter(None, (file_beside(model, x) for x in wanted)):
        return path
    raise KilnError(f"the checkpoint lacks {wanted[0]}. Add it, or choose the task features.")


def _poolings(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    return [name for flag, name in _POOLING_FLAGS.items() if config.get(flag)] or ["mean"]


def _layer(model: Any, module: dict[str, str]) -> nn.Module:
    from transformers.modeling_utils import load_state_dict

    if _kind(module) == "Normalize":
        _config(model, module, "config.json", _ON_THE_EMBEDDING)
        return _Normalize()
    if _kind(module) != "Dense":
        raise _unknown(module)
    dense = _Dense(_config(model, module, "config.json", _DENSE_FIELDS))
    weights = _own_file(model, module, "model.safetensors", "pytorch_model.bin")
    dense.load_state_dict(load_state_dict(weights, weights_only=True))
    return dense
