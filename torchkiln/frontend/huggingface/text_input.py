"""How a checkpoint's texts become tokens, in sentence-transformers and in pipelines."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from torchkiln.common.errors import KilnError
from torchkiln.common.task import MASK, TYPES, TextInput
from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.frontend.huggingface.tokenizer import tokenizer_for, tokenizer_json

_UNLIMITED = 1 << 30  # transformers gives a huge length where there is no limit.
_TRIAL_TOLERANCE = 1e-4


def text_input_of(model: Any, settings: Mapping[str, Any]) -> tuple[TextInput, str]:
    """Returns the tokenizer too, as JSON. `settings` are a sentence-transformers repository's."""
    options = {**(settings.get("tokenizer_args") or {}), **(settings.get("processor_kwargs") or {})}
    if settings.get("max_seq_length"):
        options.setdefault("model_max_length", settings["max_seq_length"])
    if (tokenizer := tokenizer_for(model, **options)) is None:
        raise KilnError("its checkpoint has no tokenizer that a file can carry")
    for name in filter(settings.get, ("tokenizer_name_or_path", "processing_kwargs")):
        raise KilnError(f"its checkpoint's setting {name} is not supported")
    infers_chats = settings.get("has_no_modules") and tokenizer.chat_template
    if infers_chats or "message" in (settings.get("modality_config") or ()):
        raise KilnError("sentence-transformers would put each text through a chat template")
    if settings.get("do_lower_case"):
        _lower_case(tokenizer.backend_tokenizer)
    config, most = model.config.get_text_config(), tokenizer.model_max_length
    if "model_max_length" not in options and getattr(config, "max_position_embeddings", -1) > 0:
        most = min(most, config.max_position_embeddings)
    pad = next(x for x in (config.pad_token_id, tokenizer.pad_token_id, 0) if x is not None)
    has_types = TYPES in tokenizer.model_input_names and getattr(config, "type_vocab_size", 2) > 1
    prompts = {"query": "", "document": "", **(settings.get("prompts") or {})}
    found = TextInput(
        int(most) if most < _UNLIMITED else None,
        tokenizer.truncation_side,
        pad if _takes_padding(model, tokenizer("a b").input_ids, pad) else None,
        has_types and TYPES in inspect.signature(model.forward).parameters,
        {name: text or "" for name, text in prompts.items()},
        prompts.get(settings.get("default_prompt_name") or "") or "",
    )
    return found, tokenizer_json(tokenizer)


def _lower_case(backend: Any) -> None:
    from tokenizers import normalizers

    own = [] if backend.normalizer is None else [backend.normalizer]
    if '"Lowercase"' not in "".join(x.__getstate__().decode() for x in own):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])


def _takes_padding(model: Any, tokens: list[int], pad: int) -> bool:
    """Returns whether padding on the right leaves a text's result as it is."""

    def result(padding: int) -> torch.Tensor:
        mask = {MASK: torch.tensor([[1] * len(tokens) + [0] * padding])}
        (output,) = model(input_ids=torch.tensor([tokens + [pad] * padding]), **mask).values()
        return output.float()

    try:
        with quiet_torch(), torch.no_grad():
            alone, padded = result(0), result(3)
    except Exception:  # Then it is never padded, and compiling names any fault of the model's.
        return False
    limit = max(_TRIAL_TOLERANCE, 10 * torch.finfo(model.dtype).eps)
    return bool((alone - padded).abs().max() <= limit * alone.abs().max())
