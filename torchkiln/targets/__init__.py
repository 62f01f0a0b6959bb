"""Each target's IREE flags and limits. The only package that runs `iree-compile`."""

from torchkiln.targets.target import Target, find_target

__all__ = ["Target", "find_target"]
