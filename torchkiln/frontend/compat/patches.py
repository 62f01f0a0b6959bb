"""What we change in PyTorch while it traces."""

import contextlib
import functools
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._dynamo.convert_frame import compile_lock
from torch._library.fake_impl import FakeImplCtx
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, rebind_unbacked
from torch.fx.passes.shape_prop import _extract_tensor_metadata


def one_at_a_time() -> AbstractContextManager[object]:
    """Tracing changes PyTorch's globals, as Dynamo's does, so all compiles share Dynamo's lock."""
    return compile_lock


class _OwnThread:
    """As a warning filter's pattern, it matches whatever this thread warns of."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _text: str = "") -> bool:
        return threading.get_ident() == self._thread


class _Muted:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: Any, thread: _OwnThread) -> None:
        self._stream, self._thread = stream, thread

    def write(self, text: str) -> int:
        return len(text) if self._thread.match() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """A failing export logs tracebacks and prints its partial graph. Other threads are heard."""
    with one_at_a_time(), warnings.catch_warnings():
        own, is_enabled = _OwnThread(), logging.Logger.isEnabledFor
        warnings.filters.insert(0, ("ignore", own, Warning, None, 0))  # type: ignore[attr-defined]
        with (
            contextlib.redirect_stderr(muted := _Muted(sys.stderr, own)),
            mock.patch.object(
                logging.Logger, "isEnabledFor", lambda *x: not own.match() and is_enabled(*x)
            ),
            contextlib.ExitStack() as later,
        ):
            # A handler that is made meanwhile keeps the stream.
            later.callback(setattr, muted, "write", muted._stream.write)
            yield


@contextlib.contextmanager
def tracing(oblivious: bool = True) -> Iterator[None]:
    """Quietly, and if `oblivious` without assuming that a dynamic size is neither 0 nor 1."""
    with (
        quiet_torch(),
        # Otherwise a compiled function that another thread calls would take itself to be traced.
        mock.patch("torch.compiler._is_compiling_flag", True),
        _use_lazy_graph_module(True),  # Python code for a graph is made only if it is called.
        shape_config.patch(backed_size_oblivious=oblivious),
        mock.patch("torch._meta_registrations.pooling_output_shape_pad_lr", _pooled_size),
        # Nothing reads a value's memory format, and with dynamic sizes it is slow to find.
        mock.patch(
            "torch.fx.experimental.proxy_tensor._extract_tensor_metadata",
            functools.partial(_extract_tensor_metadata, include_contiguity=False),
        ),
        mock.patch("torch.fx.experimental.symbolic_shapes.rebind_unbacked", _rebind),
        # With dynamic sizes, finding the shape of `istft`'s overlapping sum would take a minute.
        mock.patch.dict(
            decomposition_table,
            {torch.ops.aten.unfold_backward.default: lambda x, shape, *_: x.new_empty(shape)},
        ),
        # With this, torchvision promises that `nms` keeps at least two boxes.
        mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size),
        # Export replays its guards as Python, where the builtins would branch and add more.
        mock.patch.dict(SYMPY_INTERP, min=torch.sym_min, max=torch.sym_max),
    ):
        yield


def _rebind(*arguments: Any) -> None:
    """A second trace may have a formula for a size that the first could only name."""
    try:
        rebind_unbacked(*arguments)
    except AssertionError as error:
        if "should have been constant" not in str(error):
            raise


def _pooled_size(
    size: Any, window: int, before: int, after: int, stride: int, dilation: int, rounds_up: bool
) -> Any:
    """As PyTorch's, which would branch on whether the last window starts in the padding."""
    reach = dilation * (window - 1) + 1
    if not rounds_up:
        return (size + before + after - reach) // stride + 1
    return (size + before + min(after - reach + stride, 0) + stride - 1) // stride
