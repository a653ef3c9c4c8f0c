import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The loggers' libraries must send nothing anywhere, and they read some of these when they are imported.
os.environ |= {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_TRACKING_URI": "mlruns",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}

pytest_plugins = ["tests.commands", "tests.threaded_runs"]

ROOT = Path(__file__).parent.parent
PUBLIC_PACKAGES = "gtscale", "gtscale.nn", "gtscale.data", "gtscale.config", "gtscale.kernels.cuda", "gtscale.loggers"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep prepared graphs, compiled kernels and W&B's files out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GTSCALE_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("GTSCALE_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()
    if not folder.is_dir():
        pytest.skip("the public test data is absent: set GTSCALE_TEST_DATA to its folder")
    return folder
