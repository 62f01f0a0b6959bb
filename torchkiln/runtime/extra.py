"""The libraries for text, images and audio, which the runtime does not otherwise need."""

import importlib
from typing import Any

from torchkiln.common.errors import KilnError

_PACKAGES = {
    "PIL": "pillow",
    "python_multipart": "python-multipart",
    "tokenizers": "'tokenizers<1'",
}


def library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = _PACKAGES.get(top := name.partition(".")[0], top)
        raise KilnError(
            f"{purpose} needs {package}. Run `pip install {package}`, or for all such libraries "
            "`pip install -r requirements-serve.txt` in torchkiln's source folder."
        ) from None
