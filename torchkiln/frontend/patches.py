"""What we change in PyTorch while it traces."""

import contextlib
import functools
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._library.fake_impl import FakeImplCtx
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, rebind_unbacked
from torch.fx.passes.shape_prop import _extract_tensor_metadata


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """A failing export logs tracebacks and prints its partial graph."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def tracing(oblivious: bool = True) -> Iterator[None]:
    """Quietly, and if `oblivious` without assuming that a dynamic size is neither 0 nor 1."""
    with (
        quiet_torch(),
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
