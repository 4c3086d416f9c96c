"""The servers as pytest fixtures. Import those you need into a conftest.py."""

import uuid
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from tests.servers.hub import hub_server
from tests.servers.proxy import Proxy, proxy
from tests.servers.stores import Unavailable, s3_server, web_server


class Remote(NamedTuple):
    """An empty folder on a server, behind a proxy."""

    url: str
    options: dict[str, Any]
    proxy: Proxy
    home: str  # Where to write its files, with no proxy between.
    home_options: dict[str, Any]


@contextmanager
def or_skip(server):
    try:
        with server as running:
            yield running
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def running_s3():
    with or_skip(s3_server()) as bucket, proxy(bucket.endpoint) as front:
        yield bucket, front


@pytest.fixture(scope="session")
def running_web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    with or_skip(web_server(folder)) as url, proxy(url) as front:
        yield folder, front


@pytest.fixture
def s3(running_s3):
    bucket, front = running_s3
    front.set()
    url = f"{bucket.url}/{uuid.uuid4().hex}"
    return Remote(url, bucket.behind(front.url), front, url, bucket.options)


@pytest.fixture
def web(running_web):
    folder, front = running_web
    front.set()
    name = uuid.uuid4().hex
    return Remote(f"{front.url}/{name}", {}, front, str(Path(folder, name)), {})


@pytest.fixture
def hub(monkeypatch):
    """An empty mock of the Hub, to which hf:// URLs lead, with nobody logged in."""
    from huggingface_hub import constants  # Imported first, or it would keep the mock's address for later tests.

    with hub_server() as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", "/no/such/file")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield running


@pytest.fixture(params=["web", "s3"])
def remote(request):
    return request.getfixturevalue(request.param)
