"""Compile a PyTorch model to one IREE `.vmfb`, and run it without PyTorch.

The names in `__all__` are the whole public API. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from torchkiln.common.errors import KilnError
from torchkiln.common.version import VERSION as __version__

if TYPE_CHECKING:
    from torchkiln.api import compile
    from torchkiln.runtime.module import Module, load

__all__ = ["KilnError", "Module", "__version__", "compile", "load"]

_HOMES = {"compile": "api", "load": "runtime.module", "Module": "runtime.module"}


def __getattr__(name: str) -> Any:
    # Importing on first use keeps `kiln --help` quick.
    if name not in _HOMES:
        raise AttributeError(f"module 'torchkiln' has no attribute '{name}'")
    return getattr(__import__(f"torchkiln.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__
