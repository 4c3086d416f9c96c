import pytest

from tests.servers.fixtures import hub, running_s3, running_web, s3, web  # noqa: F401


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dataset"


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"
