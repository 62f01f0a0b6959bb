import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# Each example compiles a module, so there are few, the same ones every time, and no shrinking.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("KILN_TEST_EXAMPLES", 3)),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The test processes already fill the cores.


@pytest.fixture(autouse=True, scope="session")
def no_cache(tmp_path_factory):
    """An empty cache that keeps nothing, so that every test compiles."""
    os.environ.update(KILN_CACHE_DIR=str(tmp_path_factory.mktemp("cache")), KILN_CACHE_MB="0")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
