"""Each workaround is turned off in turn. When one of these fails, PyTorch has changed.

If the model then compiles without the workaround, delete the workaround and its case here.
"""

import ast
import contextlib
import re
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.catalog.detection import boxes, ops
from support.helpers import Function, assert_matches, build
from torch.export import Dim

import torchkiln
from torchkiln.frontend.compat import patches, private
from torchkiln.frontend.compat.size_hooks import noting_branches, noting_guard_lines

ANY_LENGTH = ({0: Dim.AUTO},)


def at_lengths(function, *lengths, shape=()):
    first, *others = (torch.randn(length, *shape) for length in lengths)
    module = build(function, first, dynamic=ANY_LENGTH)
    for x in others:
        assert_matches(module, function, x)


def rounding_up_pool():
    at_lengths(lambda x: F.max_pool2d(x[None], 2, 2, 1, ceil_mode=True), 9, 8, shape=(4,))


def slice_by_a_count():
    def function(x):
        count = (x > 0).sum().item()
        return x[:count] * 2, x.new_ones(count)

    at_lengths(function, 9, 14)


def one_box_kept():
    module = build(lambda x, y: ops.nms(x, y, 0.5), boxes(9), torch.rand(9))
    assert len(module(boxes(1).repeat(9, 1), torch.rand(9))) == 1


def slice_to_the_end_of_a_table():
    def function(x):
        y = x + table[: x.size(0)]
        y[:1].mul_(2)  # A write through a view takes a whole trace, which replays the guards.
        return y

    table = torch.randn(16)
    module = build(function, torch.ones(5), dynamic=({0: Dim.DYNAMIC(max=16)},))
    assert_matches(module, function, torch.ones(16))


def call_from_another_thread():
    compiled, errors = torch.compile(lambda x: x + 1, backend="eager"), []
    compiled(torch.ones(2))

    def call():
        try:
            compiled(torch.ones(2))
        except Exception as error:
            errors.append(error)

    def traced(x):
        (thread := threading.Thread(target=call)).start()
        thread.join()
        return x * 2

    with patches.tracing():
        torch.fx.symbolic_trace(traced)
    assert not errors


def unused_bad_index():
    module = build(lambda x, at: (x[at], x + 1)[1], torch.ones(3), torch.tensor([1]))
    with contextlib.suppress(torchkiln.KilnError):
        module(torch.ones(3), torch.tensor([5]))
        raise AssertionError("the index was not checked")


def without_patch(name):
    return mock.patch.dict(patches.PATCHES, {name: contextlib.nullcontext})


NEEDED = {
    "compiling flag": call_from_another_thread,
    "pooled size": rounding_up_pool,
    "rebind": slice_by_a_count,
    "unbacked range": one_box_kept,
    "min and max": slice_to_the_end_of_a_table,
}
SAVING_TIME = {"lazy graphs", "memory formats", "overlap-add"}
# These can go once this release of PyTorch is the oldest that we allow.
FIXED_IN = dict.fromkeys(["compiling flag", "min and max", "rebind"], "2.14")


@pytest.mark.parametrize("name", sorted(patches.PATCHES.keys() - SAVING_TIME))
def test_a_patch_is_still_needed(name):
    NEEDED[name]()
    is_fixed = name in FIXED_IN and torch.__version__ >= FIXED_IN[name]
    fails = pytest.raises((AssertionError, torchkiln.KilnError))
    with without_patch(name), contextlib.nullcontext() if is_fixed else fails:
        NEEDED[name]()


def test_unused_indexing_would_still_be_dropped():
    unused_bad_index()
    dropping = mock.patch.object(patches, "side_effectful_functions", set())
    with dropping, pytest.raises(AssertionError, match="not checked"):
        unused_bad_index()


@pytest.mark.parametrize("function", [lambda x: torch.cdist(x, x), F.pdist])
def test_export_still_pins_the_sizes_of_distances(function):
    with pytest.raises(Exception, match=r"Constraints violated|symbolic sizes"):
        torch.export.export(
            Function(function), (torch.ones(9, 3),), dynamic_shapes=(({0: Dim("n")},),)
        )


def test_the_patches_that_save_time_still_take_effect():
    def traced():
        model = Function(lambda x: torch.ops.aten.unfold_backward(x + 1, [8], 0, 4, 2))
        with patches.tracing(), patches.without_stack_traces():
            graph = torch.fx.experimental.proxy_tensor.make_fx(model, tracing_mode="fake")
            return graph(torch.ones(3, 4))

    def formats(module):
        return {
            x.meta["tensor_meta"].memory_format
            for x in module.graph.nodes
            if "tensor_meta" in x.meta
        }

    assert isinstance(traced(), private.LazyGraphModule)
    assert formats(traced()) == {None}
    with without_patch("lazy graphs"), without_patch("memory formats"):
        assert not isinstance(traced(), private.LazyGraphModule)
        assert formats(traced()) == {torch.contiguous_format}


def test_the_shape_of_an_overlap_add_still_comes_from_its_decomposition():
    op, seen = torch.ops.aten.unfold_backward.default, []
    spy = {op: lambda x, shape, *_: seen.append(shape) or x.new_empty(shape)}
    with mock.patch.dict(
        patches.PATCHES, {"overlap-add": lambda: mock.patch.dict(private.decomposition_table, spy)}
    ):
        at_lengths(lambda x: op(x, [2 * x.size(0) + 2], 0, 4, 2), 9, 5, shape=(4,))
    assert seen


def test_export_still_skips_stack_traces_when_told_to():
    def traces():
        program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
        return [x.stack_trace for x in program.graph.nodes if x.stack_trace]

    assert traces()
    with patches.without_stack_traces():
        assert not traces()


def test_the_size_hooks_hear_what_export_does_not_report():
    def function(x):
        return x + 1 if x.size(0) != 0 and x.size(0) % 3 == 0 else x

    with noting_branches() as branches, noting_guard_lines() as lines:
        program = torch.export.export(
            Function(function), (torch.ones(9),), dynamic_shapes=(ANY_LENGTH,)
        )
    (size,) = program.graph.find_nodes(op="placeholder")[0].meta["val"].shape
    assert [x.holds.rel_op for x in branches] == ["!=", "=="]
    assert "!=" not in [guard.expr.rel_op for guard in size.node.shape_env.guards]
    assert any(line.startswith("test_workarounds.py") for line in lines)


def dotted_names_in(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_only_compat_names_anything_private_in_torch():
    files = (x for x in Path(torchkiln.__file__).parent.rglob("*.py") if "compat" not in x.parts)
    names = {name for file in files for name in dotted_names_in(file)}
    of_torch = {x for x in names if x.startswith("torch.") and not x.startswith("torch.ops.")}
    assert {x for x in of_torch if re.search(r"\._[a-zA-Z]", x)} == {
        "torch._check"
    }  # It is public.
