"""Every later release must open these files, whole."""

from pathlib import Path

import numpy as np
import pytest

import torchkiln
from torchkiln.common.cpus import host_architecture
from torchkiln.runtime.samples import replay

pytestmark = pytest.mark.skipif(
    host_architecture() != "x86_64", reason="the files hold x86-64 code"
)
V1 = Path(__file__).parents[1] / "fixtures" / "v1"
WEIGHT = np.arange(128, dtype=np.float32).reshape(8, 16)


@pytest.mark.parametrize(("name", "rows"), [("static", 2), ("dynamic", 7), ("external", 2)])
def test_products(name, rows):
    module, x = torchkiln.load(V1 / f"{name}.vmfb"), np.eye(8, dtype=np.float32)[:rows]
    np.testing.assert_array_equal(module(x), WEIGHT[:rows])
    assert module.info["format"] == 1
    assert {outcome.passed for outcome in replay(module)} == {True}
    with pytest.raises(torchkiln.KilnError, match="input 'x'"):
        module(np.ones((10, 8), np.float32))


def test_a_second_entry_point():
    assert torchkiln.load(V1 / "static.vmfb")["threshold"]([-5.0, 5.0]).tolist() == [-1, 5]


def test_state():
    module = torchkiln.load(V1 / "stateful.vmfb")
    module([1.0, 2.0], [0])
    result = module([10.0, 20.0], [2])
    assert (result["total"].tolist(), result["calls"]) == ([11, 22], 12)
    with pytest.raises(torchkiln.KilnError, match="out of"):
        module([1.0, 2.0], [3])
    module.reset()
    assert module([1.0, 2.0], [1])["calls"] == 11
