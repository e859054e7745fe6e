import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Tests never touch the user's compile cache."""
    os.environ["NXGRAPH_CACHE_DIR"] = str(tmp_path_factory.mktemp("compile-cache"))
