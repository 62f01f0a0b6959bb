"""How many tokens the cache holds."""

import math
from typing import Any

from torchkiln.common.errors import KilnError

_USUAL, _LEAST = 2048, 4
_MOST_CACHE_BYTES = 16 << 30
_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def fix_rotary_frequencies(model: Any) -> float:
    """Freezes the rotary frequencies that change once a text passes the length trained on.

    Returns that length, if there are any.
    """
    limit = math.inf
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind not in ("dynamic", "longrope"):
                continue
            own = module.config.rope_parameters
            own = own[layer] if layer else own
            trained = own.get("original_max_position_embeddings") if kind == "longrope" else None
            limit = min(limit, trained or module.config.max_position_embeddings)
            module.rope_type = module.rope_type | {layer: "default"} if layer else "default"
    return limit


def context_for(model: Any, asked: int | None, limit: float, token_bytes: int, batch: int) -> int:
    config = model.config.get_text_config(decoder=True)
    own = (getattr(config, name, None) for name in _LIMITS)
    limit = min(limit, next((x for x in own if x and x > 0), math.inf))
    asked = int(min(limit, _USUAL)) if asked is None else asked
    if asked < _LEAST:
        raise KilnError(f"the context must hold at least {_LEAST} tokens, not {asked}.")
    if asked > limit:
        raise KilnError(
            f"the model takes at most {limit} tokens, so the context cannot be {asked}."
        )
    if asked * batch * token_bytes > _MOST_CACHE_BYTES:
        texts = f" for each of {batch} texts" * (batch > 1)
        raise KilnError(
            f"a context of {asked} tokens{texts} needs a cache of over {_MOST_CACHE_BYTES >> 30} "
            f"GiB. Choose at most {_MOST_CACHE_BYTES // token_bytes // batch}."
        )
    return asked
