import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["tests.commands", "tests.threaded_runs"]

ROOT = Path(__file__).parent.parent
PUBLIC_PACKAGES = "gtscale", "gtscale.nn", "gtscale.data", "gtscale.config", "gtscale.kernels.cuda"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep prepared graphs and compiled kernels out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GTSCALE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("GTSCALE_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()
    if not folder.is_dir():
        pytest.skip("the public test data is absent: set GTSCALE_TEST_DATA to its folder")
    return folder
