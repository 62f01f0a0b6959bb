import pytest
import torch
from support.helpers import assert_matches, build, check
from torch import nn

import torchkiln
from torchkiln.cli.inspect import describe_verification
from torchkiln.common.cpus import LEVELS, runs_here
from torchkiln.verify.samples import replay

WITHOUT_BF16 = [x.name for x in LEVELS.values() if runs_here(x) and not x.machine.bf16_product][-1]


def network():
    layers = [nn.Conv2d(32, 128, 3, padding=1), nn.ReLU(), nn.Conv2d(128, 128, 1), nn.ReLU()]
    layers += [nn.Conv2d(128, 128, 3, 2, 1, groups=128), nn.Flatten(), nn.Linear(2048, 64)]
    return nn.Sequential(*layers).requires_grad_(False), torch.randn(2, 32, 8, 8)


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_plain_cpu_stores_weights_in_16_bits_and_rounds_nothing_else(name, dtype):
    model, x = network()
    module = torchkiln.compile(
        model, (x,), precision=name, weights="w.safetensors", cpu=WITHOUT_BF16
    )
    outcome = module.info["verification"]
    assert 1e-5 < outcome["error"] < 0.02
    assert f"With {name} operands, the largest relative error" in describe_verification(outcome)
    assert all(sample.passed for sample in replay(module))
    assert module.info["weights"]["size"] < 2.3 * sum(p.numel() for p in model.parameters())
    for weight in (p for p in model.parameters() if p.dim() > 1):
        weight.copy_(weight.to(dtype))
    assert_matches(module, model, x, tolerance=1e-5)


def test_a_missing_gpu_reports_the_error_of_rounding_every_operand():
    q, k, v = torch.randn(3, 1, 2, 20, 16)
    attend = nn.functional.scaled_dot_product_attention
    outcome = build(attend, q, k, v, target="metal", precision="f16", verify=True).info[
        "verification"
    ]
    assert 1e-5 < outcome.get("stand_in_error", outcome.get("error")) < 5e-3
    assert "f16 operands" in describe_verification(outcome)


def test_an_overflow_names_the_remedy():
    x = torch.randn(4, 16) * 1e5
    with pytest.raises(torchkiln.KilnError, match="Use bf16"):
        build(nn.Linear(16, 4), x, target="metal", precision="f16", verify=True)


def test_distances_keep_their_operands():
    points = torch.randn(40, 32) + 3
    check(lambda x: torch.cdist(x + 1, points), points.flip(0), precision="bf16")


def test_an_unknown_precision():
    with pytest.raises(torchkiln.KilnError, match="Choose f16, bf16 or tf32"):
        build(torch.relu, torch.ones(1), precision="fp16")
    with pytest.raises(torchkiln.KilnError, match="vulkan has no bf16"):
        build(torch.relu, torch.ones(1), precision="bf16", target="vulkan")
