"""Each edit of IREE's output is turned off in turn. When one of these fails, IREE has changed.

If the module is then right without the edit, delete the edit and its case here.
"""

import re
from unittest import mock

import pytest
import torch
from support.extremes import check_subnormals
from support.helpers import build
from torch.export import Dim

import torchkiln
from torchkiln.targets import iree
from torchkiln.targets.compat import (
    bytecode,
    edits,
    empty_buffers,
    empty_grids,
    float_mode,
    linker,
    metal,
    small_buffers,
    vulkan,
)


def texts_before_the_edits(target, **options):
    """IREE's text at each stage that we edit, for a model that every edit applies to."""
    texts, original = {}, iree._amended

    def amended(job, source, stage, changes, flags):
        keep = lambda text: texts.setdefault(stage, text)  # noqa: E731
        return original(job, source, stage, [keep, *changes], flags)

    model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Softmax(-1))
    with mock.patch.object(iree, "_amended", amended):
        build(model, torch.ones(9, 40), dynamic=({0: Dim.AUTO},), target=target, **options)
    return texts["vm"], texts.get("executable-targets")


@pytest.fixture(scope="module")
def texts():
    (vm, spirv), (metal_vm, _) = map(texts_before_the_edits, ("vulkan", "metal"))
    _, llvm = texts_before_the_edits("cpu", portable=True)
    return {"vm": vm, "spirv": spirv, "metal": metal_vm, "llvm": llvm}


# Each edit, the text that it takes, and a change to IREE's spelling that its pattern would miss.
EDITS = [
    (empty_buffers.without_empty_buffers, "vm", r"(@hal.buffer_view.create\(.*?\)) ", r"\1  "),
    (empty_buffers.without_empty_buffers, "vm", r"(@hal.buffer_view.create\(.*?), \[", r"\1,  ["),
    (empty_grids.skipping_empty_grids, "vm", r"(buffer.dispatch\(%\w+), ", r"\1,  "),
    (small_buffers.with_size_checks, "vm", r"(queue.alloca\(.*?)\)", r"\1 )"),
    (linker.with_markers, "vm", "<alignment = ", "<align = "),
    (metal.with_safe_executables, "metal", 'dense<"0x', 'dense< "0x'),
    (vulkan.with_exact_arithmetic, "spirv", '"LocalSize"', "LocalSize"),
    (vulkan.with_exact_arithmetic, "spirv", "spirv.FAdd ", "spirv.FAdd  "),
    (vulkan.with_exact_arithmetic, "spirv", r"#spirv\.vce<", "#spirv.vce< "),
    (vulkan.within_push_constants, "spirv", "constants = ", "constants="),
    (lambda x: float_mode.in_irees_kernels("x86_64", x), "llvm", "llvm.func @", "llvm.func  @"),
]


@pytest.mark.parametrize(("edit", "kind", "old", "new"), EDITS)
def test_an_edit_that_misses_its_pattern_is_an_error(texts, edit, kind, old, new):
    edit(texts[kind])
    with pytest.raises(edits.StaleWorkaround):
        edit(re.sub(old, new, texts[kind]))


def test_another_iree_is_refused(monkeypatch):
    monkeypatch.setattr(edits, "_installed_version", lambda: "3.15.0")
    with pytest.raises(torchkiln.KilnError, match=r"iree-base-compiler==3\.14\.0"):
        build(torch.neg, torch.ones(3))


def test_iree_still_lets_vulkan_drivers_use_fast_math(texts):
    assert "spirv.FAdd" in texts["spirv"]
    assert not re.search("no_contraction|SignedZeroInfNanPreserve", texts["spirv"])


def test_iree_still_leaves_buffer_sizes_unchecked_and_unpadded(texts):
    """The size of the result's buffer goes from the arithmetic to the allocator, untested."""
    size = small_buffers._ALLOCATION.findall(texts["vm"])[0]
    before = texts["vm"][: small_buffers._ALLOCATION.search(texts["vm"]).start()]
    rest = before.split(f"{size} = ")[-1]
    assert rest.startswith(("vm.mul.i64", "vm.add.i64", "vm.and.i64"))
    assert not re.search(rf"vm\.(cmp|max)\S* .*{size}\b", rest)


def test_iree_still_leaves_metal_source_to_fast_math(texts):
    executables = [bytes.fromhex(x) for x in metal._EXECUTABLE.findall(texts["metal"])]
    sources = [source for x in executables for source in metal.sources_in(x).values()]
    assert sources
    assert not [source for source in sources if "math_mode" in source]


def test_iree_still_flushes_subnormal_numbers(monkeypatch):
    monkeypatch.setattr(float_mode, "in_irees_kernels", lambda _, text: text)
    with pytest.raises(AssertionError):
        check_subnormals(portable=True)


@pytest.mark.parametrize("spelling", [b"#gpu<dim x>", b"#gpu<shuffle_mode xor>"])
def test_iree_still_cannot_read_torch_mlirs_gpu_attributes(monkeypatch, spelling):
    monkeypatch.delitem(bytecode.RESPELLED, spelling)
    with pytest.raises(torchkiln.KilnError, match="IREE could not compile"):
        build(lambda x: x.softmax(-1), torch.ones(9, 256), target="cuda")
