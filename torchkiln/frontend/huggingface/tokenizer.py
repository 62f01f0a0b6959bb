"""A checkpoint's tokenizer, as a file can carry it."""

import logging
from typing import Any

from torchkiln.frontend.huggingface.checkpoint import beside, file_beside

_log = logging.getLogger("torchkiln")
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)


def tokenizer_for(model: Any, **options: Any) -> Any:
    """Loads a model's tokenizer, if it has one.

    Without any files, transformers would make one up.
    """
    if not any(file_beside(model, name) for name in _TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    options["trust_remote_code"] = False
    tokenizer = beside(model, lambda x: AutoTokenizer.from_pretrained(x, **options))
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    reason = "cannot be loaded" if tokenizer is None else "is written in Python"
    _log.warning(
        "torchkiln: the checkpoint's tokenizer %s, so the file cannot carry it. The module takes "
        "only token ids.",
        reason,
    )
    return None


def tokenizer_json(tokenizer: Any) -> str:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return backend.to_str()
