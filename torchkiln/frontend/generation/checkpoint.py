"""What a checkpoint keeps beside its weights: the tokenizer and the generation config."""

import dataclasses
import logging
from typing import Any

import transformers

from torchkiln.common.generation import Settings
from torchkiln.frontend.sources.checkpoint import beside, file_beside

_log = logging.getLogger("torchkiln")
# Each setting that would change the tokens and is not applied, with the value that does nothing.
UNAPPLIED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": None,
    "guidance_scale": None,
    "typical_p": 1.0,
    "top_h": None,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "spiece.model")


def tokenizer_for(model: Any) -> Any:
    """Without any of its files, transformers would make up an empty one."""
    if not any(file_beside(model, name) for name in _TOKENIZER_FILES):
        return None
    tokenizer = beside(
        model, lambda x: transformers.AutoTokenizer.from_pretrained(x, trust_remote_code=False)
    )
    return tokenizer if hasattr(tokenizer, "backend_tokenizer") else None


def tokenizer_json(tokenizer: Any) -> str:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return backend.to_str()


def template_fields(tokenizer: Any) -> dict[str, Any]:
    template = tokenizer.chat_template
    named = tokenizer.special_tokens_map.items()
    return {
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: token for name, token in named if isinstance(token, str)},
    }


def settings_of(config: Any, vocabulary: int) -> Settings:
    ignored = [x for x, idle in UNAPPLIED.items() if getattr(config, x, None) not in (None, idle)]
    if ignored:
        _log.warning(
            "torchkiln: generate does not apply the checkpoint's %s. It follows one sequence, "
            "greedily or by sampling.",
            ", ".join(ignored),
        )
    given: dict[str, Any] = {}
    for field in dataclasses.fields(Settings):
        value = getattr(config, field.name, None)
        if value is not None and field.default_factory is list:
            items = list(value) if isinstance(value, list | tuple) else [value]
            value = [x for x in items if not isinstance(x, int) or 0 <= x < vocabulary]
        given |= {} if value is None else {field.name: value}
    return Settings(**given)
