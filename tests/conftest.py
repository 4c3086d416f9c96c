import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# No test may ask a cloud's metadata service for credentials, or report usage.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system this keeps Ray to loopback. It is read on import.
    HF_HUB_DISABLE_TELEMETRY="1",
)
os.environ["MKL_NUM_THREADS"] = "1"  # torch's threads spin while they wait, on the cores that other tests need.
for name in [name for name in os.environ if name.startswith("AWS_CONTAINER_CREDENTIALS")]:
    del os.environ[name]

# A shell starts a background job with Ctrl-C ignored, and some tests interrupt themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public datasets, whose licences keep them out of the repository."""
    folder = Path(os.environ.get("STREAMDS_PUBLIC_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public datasets are absent; set STREAMDS_PUBLIC_DATA to their folder")
    return folder
