import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, Phase, register_random, settings
from hypothesis.internal.conjecture import providers

# Each example compiles a module, so there are few, the same ones every time, and no shrinking.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("KILN_TEST_EXAMPLES", 2)),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
# It would also draw the literals of whichever modules earlier tests happened to import.
assert providers._get_local_constants
providers._get_local_constants = providers.Constants
# A shell starts background jobs with Ctrl-C ignored, which child processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)  # The test processes already fill the cores.


class TorchRandom:
    """Has Hypothesis seed torch for each example, so that a failure can be replayed."""

    seed = staticmethod(torch.manual_seed)
    getstate = staticmethod(torch.get_rng_state)
    setstate = staticmethod(torch.set_rng_state)


TORCH_RANDOM = TorchRandom()  # Hypothesis holds it weakly.
register_random(TORCH_RANDOM)


def pytest_collectstart():
    # Before each file, because importing PyTorch's op database loads an unseeded profile.
    settings.load_profile("seeded")


def pytest_collection_finish():
    settings.load_profile("seeded")
    # The imports leave millions of objects, and each full collection would walk them all.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def no_cache(tmp_path_factory):
    """An empty cache that keeps nothing, so that every test compiles."""
    os.environ.update(KILN_CACHE_DIR=str(tmp_path_factory.mktemp("cache")), KILN_CACHE_MB="0")


@pytest.fixture(autouse=True)
def seeded():
    assert settings.get_current_profile_name() == "seeded"
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where CI has installed every tool, a test that skips for lack of one has failed."""
    report = yield
    if report.skipped and os.environ.get("KILN_REQUIRE_TOOLS") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if "it needs" in reason:
            report.outcome, report.longrepr = "failed", reason
    return report
