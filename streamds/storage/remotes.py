"""Which back end serves a URL, and the stores that have a quicker way to read than fsspec's."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from streamds.storage.backend import Backend, Count, Entry, FsspecBackend, entry_of
from streamds.storage.faults import Kind, diagnose
from streamds.storage.filesystems import filesystem, scheme_of
from streamds.storage.hub import HubBackend, HubPath, resolved
from streamds.storage.web import Address, WebBackend, WrongRegion, website

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")


def connect(url: str, options: dict[str, Any], count: Count) -> Backend:
    scheme = scheme_of(url)
    if scheme in ("http", "https"):
        if options.keys() <= {"headers"}:
            address = website(url, options.get("headers") or {})
            return WebBackend(lambda name: resolved(address(name), count), count)
        return _AiohttpBackend(url, options, count)
    if repository := HubPath.parse(url):
        return HubBackend(repository, options, count)
    return (_S3Backend if scheme in ("s3", "s3a") else FsspecBackend)(url, options, count)


class _AiohttpBackend(FsspecBackend):
    """A web server, with options that only fsspec's client understands."""

    put, find, delete = Backend.put, Backend.find, Backend.delete

    def __init__(self, url: str, options: Mapping[str, object], count: Count) -> None:
        super().__init__(url, {**options, "encoded": True}, count)
        self._address = website(url, {})

    def _path(self, name: str) -> str:
        return self._address(name).url


class _S3Backend(FsspecBackend):
    """Reads by plain GET from one signed URL for each file, since s3fs spends about 5 ms of CPU on a request.

    Whatever is refused that way (a bucket may need special headers, or forbid signed URLs) is asked of s3fs too.
    Where that keeps making the difference, the shortcut is given up.
    """

    def __init__(self, url: str, options: dict[str, Any], count: Count) -> None:
        theirs = options.get("config_kwargs") or {}
        config = {"signature_version": "s3v4", "max_pool_connections": 64, "retries": {"total_max_attempts": 1}}
        verify = (options.get("client_kwargs") or {}).get("verify", os.environ.get("AWS_CA_BUNDLE"))
        certificates = verify if isinstance(verify, str) and os.path.isfile(verify) else None
        self._url, self._options = url, {**options, "config_kwargs": config | theirs}
        super().__init__(url, self._options, count)
        self._web = WebBackend(self._address, count, certificates)
        self._chances = 3  # How many more times in a row s3fs may succeed where the shortcut failed.
        self._signer: AbstractFileSystem | None = None
        self._fs.retries = 1  # The instance is ours alone, since fsspec tells instances apart by their options.
        self._bucket, folder, _ = self._fs.split_path(self._root.rstrip("/"))
        self._prefix = folder and f"{folder}/"
        if verify is False or options.get("requester_pays") or {"proxies", "client_cert"} & theirs.keys():
            self._chances = 0

    def get(self, name: str, start: int, stop: int) -> bytes:
        return self._either(self._web.get, super().get, name, start, stop)

    def get_all(self, name: str, limit: int) -> bytes:
        return self._either(self._web.get_all, super().get_all, name, limit)

    def info(self, name: str) -> Entry:
        return self._either(self._web.info, super().info, name)

    def last_seen(self, name: str) -> tuple[int, str] | None:
        return self._web.last_seen(name)

    def is_claimed(self, name: str, data: memoryview, claim: str) -> bool:
        about = self._call_s3("head_object", Bucket=self._bucket, Key=self._prefix + name)
        return claim in about["Metadata"].values()

    # s3fs's own methods for these ask several times over, and take some failures for an empty folder.
    def find(self, folder: str) -> list[Entry]:
        query = {"Bucket": self._bucket, "Prefix": self._prefix + (f"{folder}/" if folder else "")}
        entries = []
        while True:
            page = self._call_s3("list_objects_v2", **query)
            files = (about for about in page.get("Contents", ()) if not about["Key"].endswith("/"))
            entries += [entry_of(about["Key"].removeprefix(self._prefix), about) for about in files]
            if not page.get("IsTruncated"):
                return entries
            query["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, name: str) -> None:
        self._call_s3("delete_object", Bucket=self._bucket, Key=self._prefix + name)

    def _call_s3(self, method: str, **query: str) -> Any:
        return self._call("call_s3", method, **self._fs.req_kw, **query)  # Before 2026.9, s3fs leaves out who pays.

    def _exclusive_options(self, claim: str) -> dict[str, object]:
        return {"mode": "create", "Metadata": {**self._fs.s3_additional_kwargs.get("Metadata", {}), "write": claim}}

    def _address(self, name: str) -> Address:
        self._signer = self._signer or self._make_signer(None)
        return Address(self._signer.url(self._path(name), expires=3600), {})

    def _either(self, shortcut: Callable[..., T], library: Callable[..., T], *arguments: object) -> T:
        for _ in range(2 if self._chances > 0 else 0):  # The second time is in the bucket's own region.
            try:
                found = shortcut(*arguments)
                self._chances = 3
                return found
            except WrongRegion as fault:
                self._signer = self._make_signer(fault.region)
            except Exception as error:
                if diagnose(error).kind not in (Kind.DENIED, Kind.REJECTED, Kind.PERMANENT):
                    raise
                break
        found = library(*arguments)
        self._chances -= 1
        return found

    def _make_signer(self, region: str | None) -> "AbstractFileSystem":
        """botocore follows a bucket to its region, but not when signing URLs, and then prefers the global endpoint."""
        at_amazon = re.fullmatch(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com", self._fs.s3.meta.endpoint_url)
        if not (region or at_amazon):
            return self._fs
        config = ({"s3": {"addressing_style": "virtual"}} if at_amazon else {}) | self._options["config_kwargs"]
        client = (self._options.get("client_kwargs") or {}) | ({"region_name": region} if region else {})
        changes = {"config_kwargs": config, "client_kwargs": client, "session": self._fs.session}
        return filesystem(self._url, self._options | changes)[0]
