"""What a checkpoint says about generating, in its tokenizer's settings and its config."""

import dataclasses
import logging
from typing import Any

from torchkiln.common.errors import KilnError
from torchkiln.common.generation import Settings

_log = logging.getLogger("torchkiln")
# Settings that would change the tokens and are not applied, with the value that does nothing.
_REFUSED = {"penalty_alpha": 0, "guidance_scale": 1, "top_h": None, "watermarking_config": None}
_REFUSED |= {"num_beam_groups": 1, "force_words_ids": None, "constraints": None}


def tokenizer_fields(tokenizer: Any) -> dict[str, Any]:
    template = tokenizer.chat_template
    named = tokenizer.special_tokens_map.items()
    # transformers ignores the setting for BPE, unless it is told not to.
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    applies = not is_bpe or getattr(tokenizer, insists, False)
    return {
        "cleans_spaces": bool(tokenizer.clean_up_tokenization_spaces and applies),
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "tool_template": template.get("tool_use") if isinstance(template, dict) else None,
        "special_tokens": {name: token for name, token in named if isinstance(token, str)},
    }


def settings_of(config: Any, vocabulary: int) -> Settings:
    for name in (x for x, idle in _REFUSED.items() if getattr(config, x, None) not in (None, idle)):
        raise KilnError(
            f"generate cannot apply the checkpoint's {name}, so it would write other text than "
            "transformers does. Remove it from the generation config."
        )
    if (getattr(config, "num_return_sequences", None) or 1) > 1:
        _log.warning("torchkiln: generate gives one reply, whatever num_return_sequences is.")
    given: dict[str, Any] = {}
    for field in dataclasses.fields(Settings):
        value = getattr(config, field.name, None)
        if isinstance(value, dict):  # An older spelling of `sequence_bias`.
            value = [(list(tokens), bias) for tokens, bias in value.items()]
        if value is not None and field.default_factory is list:
            items = list(value) if isinstance(value, list | tuple) else [value]
            value = [x for x in items if not isinstance(x, int) or 0 <= x < vocabulary]
        given |= {} if value is None else {field.name: value}
    return Settings(**given)
