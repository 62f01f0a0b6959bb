"""The libraries for text and audio, which the runtime does not otherwise need."""

import importlib
from typing import Any

from torchkiln.common.errors import KilnError


def library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise KilnError(
            f"{purpose} needs {package}. Run `pip install av jinja2 llguidance tokenizers`."
        ) from None
