"""GPU code that runs: Vulkan shares its lowering and its code generator with Metal."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from runtime.test_state import Log
from support.catalog import FAMILIES, cases_of, check_family
from support.drawn_cases import Case, check_together, drawn
from support.extremes import check_sines
from support.gpus import each_case, make, require_vulkan
from support.helpers import assert_close, assert_matches, build, check
from targets.test_metal import masked
from torch import nn
from torch.export import Dim

import torchkiln
from torchkiln.runtime.devices.vulkan import features
from torchkiln.targets import find_target, iree
from torchkiln.targets.compat import small_buffers
from torchkiln.targets.target import VULKAN_ARCHS

QUICK = {
    "rms_norm",
    "layer_norm",
    "group_norm",
    "softmax",
    "cdist_p2",
    "pdist",
    "pixel_shuffle",
    "resnet",
}


@pytest.fixture(autouse=True, scope="module")
def device():
    require_vulkan()


def own_subgroups():
    """Shuffles need the device's own subgroup size, which is 8 on lavapipe with AVX2."""
    arch = f"subgroup{features()[0].subgroup}"
    return arch if arch in VULKAN_ARCHS else None


def test_code_for_another_subgroup_size_is_refused():
    x, other = (
        torch.randn(1, 300),
        "subgroup64" if own_subgroups() != "subgroup64" else "subgroup32",
    )
    with pytest.raises(torchkiln.KilnError, match="its sums would be wrong"):
        build(lambda x: x.softmax(1), x, target="vulkan", arch=other)(x)


@each_case(QUICK)
def test_matches_eager(name, dtype, dynamic):
    model, inputs, shapes = make(name, dtype, dynamic)
    module = torchkiln.compile(
        model, inputs, None, shapes, "vulkan", arch=own_subgroups() if dynamic else None
    )
    assert module.info["verification"]["status"] == "verified"
    assert_matches(module, model, *inputs)


@drawn(
    st.lists(st.sampled_from([1, 2, 7, 45, 300]), min_size=2, max_size=2),
    st.sets(st.integers(0, 2), min_size=1),
    machines=lambda: [{"target": "vulkan", "arch": arch} for arch in (None, own_subgroups())],
)
def test_any_reduction(sizes, axes):
    def reduce(x):
        return x - x.amax(list(axes), keepdim=True), x.sum(list(axes)), (x > 0).sum(list(axes))

    return Case(reduce, (torch.randn(3, *sizes),))


def test_elementary_functions_survive_reassociation():
    check(
        lambda x: (x ** (1 / 3), x.exp2(), x.expm1(), (x / 1e5).log1p(), x.sinh(), x**x),
        torch.rand(99) * 5,
        target="vulkan",
    )


def test_updates_to_one_row_all_land():
    check(
        lambda x, rows: x.index_add(0, rows, x[:4]),
        torch.randn(9, 300),
        torch.tensor([1, 1, 8, 1]),
        target="vulkan",
    )


def test_a_bool_as_an_index():
    def function(x):
        return x.gather(0, (x > 0).long()), x[torch.where(x > 0, 1, 0)], x[(x > 0).long() - 1]

    check(function, torch.randn(32), target="vulkan")


def test_bf16_and_empty_results():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Flatten(), nn.Linear(200, 4)).bfloat16()
    module = check(
        model, torch.randn(2, 3, 5, 5).bfloat16(), dynamic=({0: Dim("n", min=0)},), target="vulkan"
    )
    assert module(torch.zeros(0, 3, 5, 5).bfloat16()).shape == (0, 4)


def test_empty_inputs_and_intermediates():
    def model(x, bias):
        picked = x[x[:, 0] > 0]
        turned = torch.cond(bias.sum() > 0, torch.sin, torch.cos, (picked,))
        return x.sum(0) + bias, x.T @ x, torch.cat([x, bias[None]]).softmax(0), turned

    bias = torch.ones(5)
    shapes = ({0: Dim("n", min=0)}, None)
    module = check(model, torch.randn(4, 5), bias, dynamic=shapes, target="vulkan")
    for x in (torch.ones(0, 5), -torch.ones(3, 5), torch.ones(1, 5)):
        assert_matches(module, model, x, bias)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    check_family(family, {"target": "vulkan"})


@pytest.mark.parametrize("as_first_released", [False, True])
def test_later_calls_of_a_module_that_copies_constants_and_branches_on_a_size(
    as_first_released, monkeypatch
):
    if as_first_released:
        target = replace(find_target("vulkan"), flags=())
        monkeypatch.setattr("torchkiln.pipeline.iree_backend.find_target", lambda *_: target)
    cases = cases_of("others")
    (module,) = check_together([cases["counts"], cases["mode"]], [{"target": "vulkan"}])
    for _ in range(10):
        inputs = [(torch.randn_like(cases[name].args[0]),) for name in ("counts", "mode")]
        for name, own, ours in zip(("counts", "mode"), inputs, module(*inputs)):
            cases[name].compare(ours, cases[name].model(*own))


def test_state_and_checked_indices():
    model = Log()
    module = build(model, torch.ones(3), torch.tensor([0]), target="vulkan")
    for position in (2, 0, 2):
        assert_matches(module, model, torch.randn(3), torch.tensor([position]))
    with pytest.raises(torchkiln.KilnError, match="out of"):
        module(torch.ones(3), torch.tensor([4]))


def test_external_weights_and_arrays_that_stay_on_the_device(tmp_path):
    model, x = nn.Linear(40, 40).requires_grad_(False), torch.randn(3, 40)
    build(model, x, target="vulkan", weights="w.safetensors").save(tmp_path / "m.vmfb")
    module = torchkiln.load(tmp_path / "m.vmfb", device="vulkan")
    once = module(module.to_device(x))
    twice = module(once)
    assert (type(twice).__name__, twice.shape, twice.dtype) == ("DeviceArray", (3, 40), np.float32)
    assert_close(
        [torch.from_numpy(np.asarray(y)) for y in (once, twice)], [model(x), model(model(x))]
    )
    with pytest.raises(torchkiln.KilnError, match="has shape 40"):
        module(module.to_device(x[0]))


def test_sines_masks_nan_and_infinity():
    check_sines(torch.float32, target="vulkan")
    x, mask = torch.randn(3, 8), torch.arange(8).lt(4).float()
    x[0, 0], x[1, 7] = 0, -math.inf
    check(lambda x, mask: (*masked(x, mask), x * 0, x - x), x, mask, target="vulkan")


def test_no_buffer_of_2_gib_is_addressed():
    def outer(x):
        return x[:, None] + x

    with pytest.raises(torchkiln.KilnError, match=r"at test_vulkan.py:\d+ would take over 2 GiB"):
        build(outer, torch.ones(24000), target="vulkan")
    # IREE packs the two results into one buffer.
    module = check(
        lambda x: (outer(x), outer(x + 1)), torch.ones(9), dynamic=({0: Dim.AUTO},), target="vulkan"
    )
    for size, message in ((24000, "a tensor at"), (17000, "a buffer would take 2 GiB")):
        with pytest.raises(torchkiln.KilnError, match=message):
            module(torch.ones(size))


@pytest.mark.parametrize("target", ["vulkan", "metal"])
def test_weights_are_packed_into_buffers_under_the_limit(target, monkeypatch, tmp_path):
    monkeypatch.setattr(small_buffers, "MOST_BYTES", 40_000)
    dump_phases(monkeypatch, tmp_path)
    build(nn.Sequential(*(nn.Linear(64, 64) for _ in range(5))), torch.ones(2, 64), target=target)
    sizes = re.findall(
        r"#util.composite<(\d+)xi8", next(tmp_path.glob("*.stream.mlir")).read_text()
    )
    assert len(sizes) > 1
    assert max(map(int, sizes)) <= 40_000
    with pytest.raises(torchkiln.KilnError, match="a weight takes"):
        build(nn.Linear(128, 128), torch.ones(2, 128), target=target)


def dump_phases(monkeypatch, folder):
    compile, flag = iree.compile_input, f"--dump-compilation-phases-to={folder}"
    monkeypatch.setattr(iree, "compile_input", lambda job: compile(job, [flag]))


def test_push_constants_fit_any_device():
    def corners(*tensors):
        return sum(x[-1, -1, -1] * x.numel() for x in tensors)

    def compiled(count):
        inputs = [torch.randn(2 + i, 3 + i, 4 + i) for i in range(count)]
        axes = (dict.fromkeys(range(3), Dim.AUTO),) * count
        return check(corners, *inputs, dynamic=axes, target="vulkan")

    compiled(3)
    with pytest.raises(torchkiln.KilnError, match="Vulkan guarantees 16"):
        compiled(6)
