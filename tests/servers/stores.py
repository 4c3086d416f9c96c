"""Real servers for each kind of store. Each is a context manager, on loopback, with made-up credentials."""

import base64
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import fsspec

from tests.servers.processes import find_program, serve

BUCKET = "lab"
S3_KEY, S3_SECRET = "made-up-key-id", "made-up-secret-key"
_WEB_SERVER = """
import sys
from aiohttp import web
app = web.Application()
app.router.add_static("/", sys.argv[2])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, backlog=1024)
"""


class Unavailable(Exception):
    """The server, or its client library, is not installed."""


class Bucket(NamedTuple):
    url: str  # Of the bucket, such as "s3://lab".
    endpoint: str  # Of the server.
    options: dict[str, Any]  # For storage_options.
    server: str

    def behind(self, endpoint: str) -> dict[str, Any]:
        """The storage_options that reach it through a proxy."""
        return {
            name: value.replace(self.endpoint, endpoint) if isinstance(value, str) else value
            for name, value in self.options.items()
        }


@contextmanager
def web_server(folder: str | os.PathLike) -> Iterator[str]:
    """aiohttp's static file server, which serves byte ranges. Gives the URL of ``folder``."""
    _require("aiohttp")
    with serve([sys.executable, "-c", _WEB_SERVER, "{port}", os.path.abspath(folder)]) as url:
        yield url


@contextmanager
def s3_server(folder: str | os.PathLike | None = None) -> Iterator[Bucket]:
    """MinIO, keeping its data in ``folder`` if one is given; or moto, where MinIO is absent."""
    _require("s3fs")
    with tempfile.TemporaryDirectory() as scratch:
        if minio := find_program("minio", "minio/bin"):
            data = os.path.abspath(folder or f"{scratch}/data")
            command = [minio, "server", "--quiet", "--certs-dir", scratch, "--address", "127.0.0.1:{port}", data]
        else:
            _require("moto", "flask")
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "{port}"]
        env = {
            "MINIO_ROOT_USER": S3_KEY,
            "MINIO_ROOT_PASSWORD": S3_SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        with serve(command, env | {"MINIO_API_REQUESTS_MAX": "4096", "HOME": scratch}) as endpoint:
            options = {"key": S3_KEY, "secret": S3_SECRET, "endpoint_url": endpoint}
            _make_bucket("s3", options)
            yield Bucket(f"s3://{BUCKET}", endpoint, options, "minio" if minio else "moto")


@contextmanager
def gcs_server() -> Iterator[Bucket]:
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # Or gcsfs asks Google's own servers about the bucket.
    _require("gcsfs", "gcp_storage_emulator")
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "--port", "{port}", "-q", "-M"]
    with serve([*command, "--default-bucket", BUCKET]) as endpoint:
        options = {"token": "anon", "project": "made-up", "endpoint_url": endpoint}
        yield Bucket(f"gs://{BUCKET}", endpoint, options, "gcp-storage-emulator")


@contextmanager
def azure_server() -> Iterator[Bucket]:
    _require("adlfs")
    azurite = find_program("azurite-blob", "azurite/node_modules/.bin")
    if azurite is None:
        raise Unavailable("Azurite is not installed: npm install --prefix .tools/azurite azurite")
    key = base64.b64encode(b"made-up account key").decode()
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command = [azurite, "--blobHost", "127.0.0.1", "--blobPort", "{port}", *flags]
    with serve(command, {"AZURITE_ACCOUNTS": f"tests:{key}"}) as endpoint:
        account = f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={key};BlobEndpoint={endpoint}/tests"
        _make_bucket("az", {"connection_string": account})
        yield Bucket(f"az://{BUCKET}", endpoint, {"connection_string": account}, "azurite")


def _require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Unavailable(f"{module} is not installed")


def _make_bucket(scheme: str, options: dict[str, Any]) -> None:
    files = fsspec.filesystem(scheme, **options)
    for tries_left in reversed(range(100)):  # MinIO listens some time before it is ready.
        try:
            return None if files.exists(BUCKET) else files.mkdir(BUCKET)
        except OSError:
            if not tries_left:
                raise
            time.sleep(0.1)
