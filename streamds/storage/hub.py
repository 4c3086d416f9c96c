"""Repositories of the Hugging Face Hub, read by plain GET.

The Hub counts requests to ``/resolve/``, which answers with a signed URL on another host, and refuses them past a few
thousand in five minutes. Requests to the signed URL are not counted. So a process resolves each file once, and again
only when the signature has run out.
"""

import http.client
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from streamds.concurrency.forking import cached_property
from streamds.concurrency.threads import PerProcess
from streamds.storage.backend import Count, Entry, FsspecBackend
from streamds.storage.faults import Fault, Kind
from streamds.storage.web import REDIRECTS, Address, AddressBook, WebBackend, exchange, fault_of, redirected

_URL = re.compile(
    r"hf://(?!buckets/)(?:(datasets|spaces|models)/)?+([^/@]+/[^/@]+)"
    r"(?:@(refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_LARGEST_REPLY = 256 << 20

# By the URL of a repository's revision and by token: the signed URLs of its files.
_books: PerProcess[defaultdict[tuple[str, str | None], AddressBook]] = PerProcess(
    lambda: defaultdict(lambda: AddressBook(size=50_000, seconds=float("inf")))
)
# By endpoint, token and whether it is the API, which has a limit of its own: when the Hub takes requests again.
_closed_until: PerProcess[dict[tuple[str, str | None, bool], float]] = PerProcess(dict)


class HubPath(NamedTuple):
    """The parts of ``hf://datasets/owner/name@revision/path``."""

    kind: str  # "datasets", "spaces" or "models".
    name: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubPath | None":
        """None for any other URL, such as that of one of the Hub's buckets."""
        match = _URL.fullmatch(url)
        if match is None:
            return None
        return cls(match[1] or "models", match[2], unquote(match[3] or "main"), (match[4] or "").strip("/"))

    @property
    def page(self) -> str:
        """The repository's path on the website."""
        return f"{self.kind}/{self.name}".removeprefix("models/")

    @property
    def url(self) -> str:
        return f"hf://{self.page}@{quote(self.revision, safe='')}/{self.path}".rstrip("/")


class Repository:
    """Single attempts at one revision of a repository. Failures are ``Fault``s, and are for the caller to retry."""

    def __init__(self, where: HubPath, options: Mapping[str, object], count: Count) -> None:
        from huggingface_hub import constants
        from huggingface_hub.utils import get_token_to_send

        self._where, self._count = where, count
        self.endpoint = str(options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        given = options.get("token")
        self._token = get_token_to_send(given if isinstance(given, str | bool) else None)
        self._revision = quote(where.revision, safe="")
        self._api = f"{self.endpoint}/api/{where.kind}/{where.name}"
        self._files = f"{self.endpoint}/{where.page}/resolve/{self._revision}"

    @property
    def signed_urls(self) -> AddressBook:
        return _books()[self._files, self._token]

    def commit(self) -> str:
        """The commit that the revision stands for now."""
        about, _ = self._json(self._address(f"{self._api}/revision/{self._revision}?expand=sha"))
        if not isinstance(about, dict) or not _COMMIT.fullmatch(commit := str(about.get("sha"))):
            raise Fault(Kind.REJECTED, f"{self.endpoint} names no commit, so it does not answer as the Hub does")
        return commit

    def first_page(self, folder: str, recursive: bool) -> Address:
        path = f"/{quote(folder, safe='')}" if folder else ""
        return self._address(f"{self._api}/tree/{self._revision}{path}?recursive={str(recursive).lower()}")

    def list_page(self, page: Address) -> tuple[list[dict[str, object]], Address | None]:
        """The entries on one page of a listing, and the next page."""
        entries, following = self._json(page)
        if not isinstance(entries, list):
            raise Fault(Kind.REJECTED, f"{self.endpoint} gives no listing, so it does not answer as the Hub does")
        return entries, following

    def resolve(self, path: str) -> Address:
        """Where a file's bytes are. A request with a Range would give a URL that is signed for that range alone."""
        with self._request(self._address(f"{self._files}/{quote(path)}"), follow="/resolve/") as (address, _):
            return address

    def _address(self, url: str) -> Address:
        return Address(url, {"Authorization": f"Bearer {self._token}"} if self._token else {})

    def _json(self, address: Address) -> tuple[object, Address | None]:
        """The reply, and the page that follows it."""
        with self._request(address, follow="") as (address, response):
            body = response.read(_LARGEST_REPLY)
            link = re.search(r'<([^>]+)>;\s*rel="?next', response.getheader("Link", ""))
        try:
            return json.loads(body), redirected(address, link[1]) if link else None
        except ValueError:
            raise Fault(Kind.TRANSIENT if response.length else Kind.REJECTED, "the reply is not whole JSON") from None

    @contextmanager
    def _request(self, address: Address, follow: str) -> Iterator[tuple[Address, http.client.HTTPResponse]]:
        """Follows redirects to paths that hold ``follow``, as for a renamed repository. Any other is the answer."""
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise Fault(Kind.PERMANENT, "HF_HUB_OFFLINE is set")
        limit = self.endpoint, self._token, address.url.startswith(self._api)
        for _ in range(10):
            if (wait := _closed_until().get(limit, 0.0) - time.monotonic()) > 0:
                raise Fault(Kind.LIMITED, "the Hub's rate limit is reached", wait)
            self._count(requests=1)
            with exchange(address.url, address.headers, None) as response:
                location = response.getheader("Location") if response.status in REDIRECTS else None
                if location:
                    response.read(1 << 16)
                    address = redirected(address, location)
                elif response.status != 200:
                    fault = self._explained(response)
                    if fault.kind is Kind.LIMITED:
                        _closed_until()[limit] = time.monotonic() + fault.pause
                    raise fault
                if not location or follow not in urlsplit(address.url).path:
                    yield address, response
                    return
        raise Fault(Kind.REJECTED, "it redirects without end")

    def _explained(self, response: http.client.HTTPResponse) -> Fault:
        fault, code = fault_of(response), response.getheader("X-Error-Code")
        name, page = self._where.name, f"{self.endpoint}/{self._where.page}"
        if code == "GatedRepo":
            advice = "with the account of your token" if self._token else f"and {_LOG_IN}"
            return Fault(Kind.PERMANENT, f"{name} is gated. Ask for access at {page}, {advice}")
        if code == "RevisionNotFound":
            return Fault(Kind.PERMANENT, f"{name} has no revision {self._where.revision!r}")
        if code == "RepoNotFound" or response.status == 401:  # The Hub does not tell strangers which names exist.
            advice = "check that your token may read it" if self._token else _LOG_IN
            start = "" if self._where.kind != "models" else " The URL of a dataset begins with hf://datasets/."
            return Fault(Kind.PERMANENT, f"there is no repository {name}.{start} If it is private, {advice}")
        return fault


class HubBackend(WebBackend):
    """A folder of a repository. Whatever changes it is left to the Hub's own library."""

    def __init__(self, where: HubPath, options: Mapping[str, object], count: Count) -> None:
        self._where, self._options = where, options
        self._repository = Repository(where, options, count)
        super().__init__(self._repository.resolve, count, book=self._repository.signed_urls)

    def put(self, name: str, data: bytes | memoryview, claim: str | None) -> None:
        self._library.put(name, data, claim)

    def is_claimed(self, name: str, data: memoryview, claim: str) -> bool:
        return self.get_all(name, len(data)) == data

    def find(self, folder: str) -> list[Entry]:
        return self._library.find(folder)

    def delete(self, name: str) -> None:
        self._library.delete(name)

    @cached_property
    def _library(self) -> FsspecBackend:
        return FsspecBackend(self._where.url, {**self._options, "endpoint": self._repository.endpoint}, self._count)

    def _key(self, name: str) -> str:
        return f"{self._where.path}/{name}".strip("/")

    def _refresh(self, name: str) -> None:
        if not _COMMIT.fullmatch(self._where.revision):  # The files of a commit never change.
            super()._refresh(name)
