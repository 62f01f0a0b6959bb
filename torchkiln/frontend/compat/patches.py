"""The patches that are applied to PyTorch while it traces, each by name."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, rebind_unbacked

from torchkiln.frontend.compat.private import (
    FakeImplCtx,
    decomposition_table,
    extract_tensor_metadata,
    shape_config,
    side_effectful_functions,
    use_lazy_graph_module,
)
from torchkiln.frontend.compat.quiet import quiet_torch

Patch = Callable[[], AbstractContextManager[object]]


def _replacing(target: str, replacement: object) -> Patch:
    """Returns a patch that replaces an attribute, and raises if the attribute is gone."""
    return lambda: mock.patch(target, replacement)


def _replacing_entries(table: dict[Any, Any], entries: dict[Any, Any]) -> Patch:
    if missing := entries.keys() - table.keys():
        raise ImportError(f"PyTorch {torch.__version__} has no entry for {missing} to patch")
    return lambda: mock.patch.dict(table, entries)


def _rebind(*arguments: Any) -> None:
    try:
        rebind_unbacked(*arguments)
    except AssertionError as error:
        if "should have been constant" not in str(error):
            raise


def _pooled_size(
    size: Any, window: int, before: int, after: int, stride: int, dilation: int, rounds_up: bool
) -> Any:
    """Returns a pooling's output size, without a branch."""
    reach = dilation * (window - 1) + 1
    if not rounds_up:
        return (size + before + after - reach) // stride + 1
    return (size + before + min(after - reach + stride, 0) + stride - 1) // stride


PATCHES: dict[str, Patch] = {
    # Otherwise a compiled function that another thread calls takes itself to be traced, and fails.
    "compiling flag": _replacing("torch.compiler._is_compiling_flag", True),
    # PyTorch's own formula branches on whether the last window starts in the padding.
    "pooled size": _replacing(
        "torch._meta_registrations.pooling_output_shape_pad_lr", _pooled_size
    ),
    # A second trace may have a formula for a size that the first could only name. PyTorch asserts
    # that this cannot happen.
    "rebind": _replacing("torch.fx.experimental.symbolic_shapes.rebind_unbacked", _rebind),
    # Through the older method, torchvision promises that `nms` keeps at least two boxes.
    "unbacked range": lambda: mock.patch.object(
        FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size
    ),
    # Export replays its guards as Python, where the builtins branch and so add more guards.
    "min and max": lambda: mock.patch.dict(SYMPY_INTERP, min=torch.sym_min, max=torch.sym_max),
    # The rest only save time. Python code for a graph is made only if the graph is called.
    "lazy graphs": lambda: use_lazy_graph_module(True),
    # Nothing reads a value's memory format, and with dynamic sizes it is slow to find.
    "memory formats": _replacing(
        "torch.fx.experimental.proxy_tensor._extract_tensor_metadata",
        functools.partial(extract_tensor_metadata, include_contiguity=False),
    ),
    # With dynamic sizes, finding the shape of `istft`'s overlapping sum would take a minute.
    "overlap-add": _replacing_entries(
        decomposition_table,
        {torch.ops.aten.unfold_backward.default: lambda x, shape, *_: x.new_empty(shape)},
    ),
}


@contextlib.contextmanager
def tracing(oblivious: bool = True) -> Iterator[None]:
    """Applies the patches, quietly. If `oblivious`, a dynamic size may also be 0 or 1."""
    with quiet_torch(), contextlib.ExitStack() as stack:
        stack.enter_context(shape_config.patch(backed_size_oblivious=oblivious))
        for patch in PATCHES.values():
            stack.enter_context(patch())
        yield


@contextlib.contextmanager
def keeping_ops(ops: Set[Any]) -> Iterator[None]:
    """Keeps these ops from being removed as dead code. FX has no way to undo `has_side_effect`."""
    added = ops - side_effectful_functions
    side_effectful_functions.update(added)
    try:
        yield
    finally:
        side_effectful_functions.difference_update(added)


# This saves time in export, where `frames.py` records the source lines instead.
without_stack_traces = _replacing("torch.fx.config.do_not_emit_stack_traces", True)
