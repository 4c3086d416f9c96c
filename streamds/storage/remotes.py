"""Which back end serves a URL, and the stores that have a quicker way to read than fsspec's."""

import os
import ssl
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote

from streamds.storage.backend import Backend, Count, Entry, FsspecBackend, entry_of
from streamds.storage.faults import Fault, Kind
from streamds.storage.filesystems import scheme_of
from streamds.storage.web import Address, WebBackend, website

T = TypeVar("T")


def connect(url: str, options: dict[str, Any], count: Count) -> Backend:
    scheme = scheme_of(url)
    if scheme in ("http", "https"):
        if options.keys() <= {"headers"}:
            return WebBackend(website(url, options.get("headers") or {}), count)
        return _AiohttpBackend(url, options, count)
    return {"s3": _S3Backend, "s3a": _S3Backend, "hf": _HubBackend}.get(scheme, FsspecBackend)(url, options, count)


class _AiohttpBackend(FsspecBackend):
    """A web server, with options that only fsspec's client understands."""

    put, find, delete = Backend.put, Backend.find, Backend.delete

    def __init__(self, url: str, options: dict[str, Any], count: Count) -> None:
        super().__init__(url, {**options, "encoded": True}, count)
        self._address = website(url, {})

    def _path(self, name: str) -> str:
        return self._address(name).url


class _ShortcutBackend(FsspecBackend):
    """Reads by plain GET from addresses that the store's own library gives, and leaves all else to that library.

    Whatever is refused that way (a bucket in another region, or one that needs special headers) is asked of the
    library too. Where that keeps making the difference, the shortcut is given up.
    """

    def __init__(self, url: str, options: dict[str, Any], count: Count, certificates: str | None = None) -> None:
        super().__init__(url, options, count)
        self._web = WebBackend(self._address, count, certificates)
        self._chances = 3

    def get(self, name: str, start: int, stop: int) -> bytes:
        return self._either(self._web.get, super().get, name, start, stop)

    def get_all(self, name: str, limit: int) -> bytes:
        return self._either(self._web.get_all, super().get_all, name, limit)

    def info(self, name: str) -> Entry:
        return self._either(self._web.info, super().info, name)

    def _address(self, name: str) -> Address:
        raise NotImplementedError

    def _either(self, shortcut: Callable[..., T], library: Callable[..., T], *arguments: Any) -> T:
        if self._chances > 0:
            try:
                found = shortcut(*arguments)
                self._chances = 3
                return found
            except ssl.SSLCertVerificationError:
                pass
            except Fault as fault:
                if fault.kind not in (Kind.DENIED, Kind.REJECTED, Kind.HOPELESS):
                    raise
        found = library(*arguments)
        self._chances -= 1
        return found


class _S3Backend(_ShortcutBackend):
    """s3fs spends about 5 ms of CPU on a request. Signing one URL for a shard, and asking by hand, avoids that."""

    def __init__(self, url: str, options: dict[str, Any], count: Count) -> None:
        theirs = options.get("config_kwargs") or {}
        config = {"signature_version": "s3v4", "max_pool_connections": 64, "retries": {"total_max_attempts": 1}}
        verify = (options.get("client_kwargs") or {}).get("verify", os.environ.get("AWS_CA_BUNDLE"))
        certificates = verify if isinstance(verify, str) and os.path.isfile(verify) else None
        super().__init__(url, {**options, "config_kwargs": config | theirs}, count, certificates)
        self._fs.retries = 1  # The instance is ours alone, since fsspec tells instances apart by their options.
        self.repeats_writes = "retries" in theirs
        self._bucket, _, self._prefix = f"{self._root}/".partition("/")
        if verify is False or options.get("requester_pays") or {"proxies", "client_cert"} & theirs.keys():
            self._chances = 0

    # s3fs's own methods for these ask several times over, and take some failures for an empty folder.
    def find(self, folder: str) -> list[Entry]:
        query = {"Bucket": self._bucket, "Prefix": self._prefix + (f"{folder}/" if folder else "")}
        entries = []
        while True:
            page = self._ask(self._fs.call_s3, "list_objects_v2", **query)
            files = (about for about in page.get("Contents", ()) if not about["Key"].endswith("/"))
            entries += [entry_of(about["Key"].removeprefix(self._prefix), about) for about in files]
            if not page.get("IsTruncated"):
                return entries
            query["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, name: str) -> None:
        self._ask(self._fs.call_s3, "delete_object", Bucket=self._bucket, Key=self._prefix + name)

    def _address(self, name: str) -> Address:
        return Address(self._fs.url(self._path(name), expires=3600), {})


class _HubBackend(_ShortcutBackend):
    """The Hub's filesystem looks a file up before each read, and follows its redirect anew."""

    @cached_property
    def _folder(self) -> str:
        from huggingface_hub import hf_hub_url

        found = self._fs.resolve_path(self._root)
        if not hasattr(found, "repo_id"):
            raise Fault(Kind.HOPELESS, "it is no repository")
        where = {"repo_type": found.repo_type, "revision": found.revision, "endpoint": self._fs.endpoint}
        return hf_hub_url(found.repo_id, found.path_in_repo, **where).rstrip("/")

    def _address(self, name: str) -> Address:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers

        if constants.HF_HUB_OFFLINE:
            raise Fault(Kind.HOPELESS, "HF_HUB_OFFLINE is set")
        return Address(f"{self._folder}/{quote(name)}", build_hf_headers(token=self._fs.token))
