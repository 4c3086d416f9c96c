import pytest

from tests.integrations.launcher import Launcher


@pytest.fixture(scope="session")
def launch():
    launcher = Launcher()
    yield launcher
    launcher.close()
