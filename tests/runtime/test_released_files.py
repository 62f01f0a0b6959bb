"""Every later release must open these files, whole."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import torchkiln
from torchkiln.common.cpus import host_architecture
from torchkiln.runtime.format.archive import FORMAT_VERSION
from torchkiln.verify.samples import replay

pytestmark = [
    pytest.mark.skipif(host_architecture() != "x86_64", reason="the files hold x86-64 code"),
    pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1)),
]
FIXTURES = Path(__file__).parents[1] / "fixtures"
WEIGHT = np.arange(128, dtype=np.float32).reshape(8, 16)


@pytest.mark.parametrize(("name", "rows"), [("static", 2), ("dynamic", 7), ("external", 2)])
def test_products(version, name, rows):
    module, x = (
        torchkiln.load(FIXTURES / f"v{version}/{name}.vmfb"),
        np.eye(8, dtype=np.float32)[:rows],
    )
    np.testing.assert_array_equal(module(x), WEIGHT[:rows])
    assert module.info["format"] == version
    assert {outcome.passed for outcome in replay(module)} == {True}
    with pytest.raises(torchkiln.KilnError, match="input 'x'"):
        module(np.ones((10, 8), np.float32))


def test_a_second_entry_point(version):
    assert torchkiln.load(FIXTURES / f"v{version}/static.vmfb")["threshold"](
        [-5.0, 5.0]
    ).tolist() == [-1, 5]


def test_saving_again_keeps_the_samples(version, tmp_path):
    torchkiln.load(FIXTURES / f"v{version}/dynamic.vmfb").save(tmp_path / "m.vmfb")
    assert [(x.passed, x.tolerance) for x in replay(torchkiln.load(tmp_path / "m.vmfb"))] == [
        (True, 5e-4)
    ]


def test_state(version):
    module = torchkiln.load(FIXTURES / f"v{version}/stateful.vmfb")
    module([1.0, 2.0], [0])
    result = module([10.0, 20.0], [2])
    assert (result["total"].tolist(), result["calls"]) == ([11, 22], 12)
    with pytest.raises(torchkiln.KilnError, match="out of"):
        module([1.0, 2.0], [3])
    module.reset()
    assert module([1.0, 2.0], [1])["calls"] == 11


def test_pickles_keep_their_state_and_weights(version):
    log, product = pickle.loads((FIXTURES / f"v{version}/modules.pickle").read_bytes())
    result = log([10.0, 20.0], [2])
    assert (result["total"].tolist(), result["calls"]) == ([11, 22], 12)
    np.testing.assert_array_equal(product(np.eye(8, dtype=np.float32)[:2]), WEIGHT[:2])
    assert product.info["format"] == version
