"""Finding the user's line in a stack."""

import functools
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode

_OURS = (str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parents[1]) + os.sep, "<")
_STANDARD = sysconfig.get_path("stdlib")
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_ANNOTATION = "kiln_frame"
_GETTERS = ("__get__", "dim", "size", "stride")

Frame = tuple[str, int]


@functools.cache
def _is_users(file: str) -> bool:
    standard = file.startswith(_STANDARD) and "site-packages" not in file
    return not (standard or file.startswith(_OURS) or f"{os.sep}torch{os.sep}" in file)


def is_models(file: str) -> bool:
    """Returns whether a file is the user's code, a library's, or one of PyTorch's own layers."""
    return _is_users(file) or f"{os.sep}torch{os.sep}nn{os.sep}" in file


def innermost(frames: Iterable[Frame]) -> Frame | None:
    return next((frame for frame in reversed(list(frames)) if _is_users(frame[0])), None)


def frame_of_node(node: torch.fx.Node) -> Frame | None:
    if recorded := node.meta.get("custom", {}).get(_ANNOTATION):
        return recorded
    return innermost((file, int(line)) for file, line in _FRAME.findall(node.stack_trace or ""))


def frame_of_error(error: BaseException) -> Frame | None:
    stack = traceback.extract_tb(error.__traceback__)
    return innermost((frame.filename, frame.lineno or 0) for frame in stack)


def spell(frame: Frame | None) -> str | None:
    return f"{Path(frame[0]).name}:{frame[1]}" if frame else None


def current_frame(start: FrameType | None = None) -> Frame | None:
    """Returns the innermost line of the model that is being traced."""
    frame: FrameType | None = start or sys._getframe()
    while frame and frame.f_code.co_name != "export":
        if _is_users(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


class RecordLines(TorchFunctionMode):
    """Notes each traced op's line. Export itself keeps only the lines of `forward` methods."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It reads a branch's or a loop's body.
            return func(*args, **(kwargs or {}))
        # Export also handles thousands of tensors outside its trace, and a getter makes no op.
        if getattr(func, "__name__", None) in _GETTERS or get_proxy_mode() is None:
            return func(*args, **(kwargs or {}))
        with annotate({_ANNOTATION: current_frame()}):
            return func(*args, **(kwargs or {}))
