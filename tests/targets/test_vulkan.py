"""GPU code that runs: Vulkan shares its lowering and its code generator with Metal."""

import numpy as np
import pytest
import torch
from catalog import FAMILIES, cases_of, check_family
from drawing import Case, check_together, drawn
from helpers import assert_close, assert_matches, build, check
from hypothesis import strategies as st
from runtime.test_state import Log
from targets.gpus import each_case, make, require_vulkan
from torch import nn
from torch.export import Dim

import torchkiln
from torchkiln.runtime.vulkan import subgroup_sizes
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
    arch = f"subgroup{subgroup_sizes()[0]}"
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
    schedules=lambda: [{"target": "vulkan", "arch": arch} for arch in (None, own_subgroups())],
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


def test_later_calls_of_a_module_that_copies_constants_and_branches_on_a_size():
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
