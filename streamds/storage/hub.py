"""Repositories and buckets of the Hugging Face Hub, read by plain GET.

The Hub counts requests to ``/resolve/``, which answers with a signed URL on another host, and refuses them past a few
thousand in five minutes. Requests to the signed URL are not counted. So a process resolves each file once, and again
only when the signature has run out.
"""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from streamds.concurrency.forking import Lock, cached_property, new_lock
from streamds.concurrency.threads import PerProcess
from streamds.storage.backend import Count, Entry, FsspecBackend
from streamds.storage.faults import Fault, Kind
from streamds.storage.retry import arriving
from streamds.storage.web import Address, AddressBook, WebBackend, fault_of, redirected

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_URL = re.compile(
    r"hf://(?:(datasets|spaces|models|buckets)/)?+([^/@]+/[^/@]+)"
    r"(?:@(refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)
_WEB_URL = re.compile(r"(https?://[^/]+)/(?:(datasets|spaces|buckets)/)?+([^/?]+/[^/?]+)/resolve/([^?]+).*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"

# By the URL of a repository's revision and by the token that the user passed: the signed URLs of its files.
_books: PerProcess[defaultdict[tuple[str, object], AddressBook]] = PerProcess(
    lambda: defaultdict(lambda: AddressBook(size=50_000, seconds=float("inf")))
)
# By endpoint and token: when the Hub resolves files again.
_closed_until: PerProcess[dict[tuple[str, object], float]] = PerProcess(dict)


def _free_token_locks() -> None:
    """The Hub's library looks up the token under locks, which a reading thread may have held at a fork."""
    names = getattr(sys.modules.get("huggingface_hub.utils._auth"), "__dict__", {})
    names.update({name: new_lock() for name, value in names.items() if isinstance(value, Lock)})


os.register_at_fork(after_in_child=_free_token_locks)


class HubPath(NamedTuple):
    """The parts of ``hf://datasets/owner/name@revision/path``."""

    kind: str  # "datasets", "spaces", "models" or "buckets".
    name: str
    revision: str  # Empty for a bucket.
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubPath | None":
        """None for any other URL."""
        match = _URL.fullmatch(url)
        if match is None:
            return None
        revision = "" if match[1] == "buckets" else unquote(match[3] or "main")
        return cls(match[1] or "models", match[2], revision, (match[4] or "").strip("/"))

    @property
    def page(self) -> str:
        """The repository's path on the website."""
        return f"{self.kind}/{self.name}".removeprefix("models/")

    @property
    def url(self) -> str:
        revision = self.revision and f"@{quote(self.revision, safe='')}"
        return f"hf://{self.page}{revision}/{self.path}".rstrip("/")


class HubBackend(WebBackend):
    """A folder of a repository. Whatever lists or changes it is left to the Hub's own library."""

    def __init__(self, where: HubPath, options: Mapping[str, Any], count: Count) -> None:
        from huggingface_hub import constants

        self._where, self._options, self._token = where, options, options.get("token")
        self._endpoint = (options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._files = f"{self._endpoint}/{where.page}/resolve/{quote(where.revision, safe='')}".rstrip("/")
        super().__init__(self.resolve, count, book=_books()[self._files, self._token])

    def latest_commit(self) -> str:
        kind, name, revision, _ = self._where
        only_the_commit: Any = ["sha"]  # The library's annotation asks for one name, and its code for a list.
        with self._api() as api:
            info = api.repo_info(name, revision=revision, repo_type=kind.removesuffix("s"), expand=only_the_commit)
        return str(info.sha)

    def tree(self, folder: str, recursive: bool) -> list[Any]:
        """The library's entries for what lies in a folder of the repository. One that is not there holds nothing."""
        from huggingface_hub.errors import EntryNotFoundError

        kind, name, commit, _ = self._where
        entries = []
        with self._api() as api:
            pages = partial(api.list_repo_tree, revision=commit, repo_type=kind.removesuffix("s"))
            try:
                for entry in (pages if commit else api.list_bucket_tree)(name, folder, recursive=recursive):
                    arriving()
                    entries.append(entry)
            except EntryNotFoundError:
                if entries:  # Only the first page can tell of absence.
                    raise
        # A bucket lists all names that begin alike.
        return [entry for entry in entries if not folder or entry.path.startswith(f"{folder}/")]

    @contextmanager
    def _api(self) -> Iterator["HfApi"]:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import HfHubHTTPError

        _require_online()
        try:
            yield HfApi(self._endpoint, self._token)
        except HfHubHTTPError as error:
            raise self._explained(error.response.status_code, error.response.headers) from None

    def last_seen(self, name: str) -> tuple[int, str] | None:
        seen = super().last_seen(name)
        return seen and (seen[0], "")  # The ETag of a signed URL is not what a listing gives.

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
        return FsspecBackend(self._where.url, {**self._options, "endpoint": self._endpoint}, self._count)

    def _key(self, name: str) -> str:
        return f"{self._where.path}/{name}".strip("/")

    def _refresh(self, name: str) -> None:
        if not _COMMIT.fullmatch(self._where.revision):  # The files of a commit never change.
            super()._refresh(name)

    def resolve(self, path: str) -> Address:
        """Where a file's bytes are. A request with a Range would give a URL that is signed for that range alone."""
        from streamds.storage.transport import exchange

        _require_online()
        address = Address(f"{self._files}/{quote(path)}", self._login())
        for _ in range(10):  # A repository that was renamed redirects to its new name.
            if (wait := _closed_until().get((self._endpoint, self._token), 0.0) - time.monotonic()) > 0:
                raise Fault(Kind.LIMITED, "the Hub's rate limit is reached", wait)
            self._count(requests=1)
            with exchange(address.url, address.headers, None) as response:
                response.read(1 << 16)
            if location := response.get_redirect_location():
                address = redirected(address, location)
            elif response.status != 200:
                fault = self._explained(response.status, response.headers)
                if fault.kind is Kind.LIMITED:
                    _closed_until()[self._endpoint, self._token] = time.monotonic() + fault.pause
                raise fault
            if not location or "/resolve/" not in urlsplit(address.url).path:
                return address
        raise Fault(Kind.REJECTED, "it redirects without end")

    def _login(self) -> dict[str, str]:
        """Asked for anew at each request, since the tokens of `hf auth login` expire and this renews them."""
        from huggingface_hub.utils import get_token_to_send

        token = get_token_to_send(self._token)
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _explained(self, status: int, headers: Mapping[str, str]) -> Fault:
        code, name, page = headers.get("X-Error-Code"), self._where.name, f"{self._endpoint}/{self._where.page}"
        if code == "GatedRepo":
            advice = "with the account of your token" if self._login() else f"and {_LOG_IN}"
            return Fault(Kind.PERMANENT, f"{name} is gated. Ask for access at {page}, {advice}")
        if code == "RevisionNotFound":
            return Fault(Kind.PERMANENT, f"{name} has no revision {self._where.revision!r}")
        if code == "RepoNotFound" or status == 401:  # The Hub does not tell strangers which names exist.
            advice = "check that your token may read it" if self._login() else _LOG_IN
            start = "" if self._where.kind != "models" else " The URL of a dataset begins with hf://datasets/."
            return Fault(Kind.PERMANENT, f"there is no repository {name}.{start} If it is private, {advice}")
        return fault_of(status, headers, b"")


def _require_online() -> None:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise Fault(Kind.PERMANENT, "HF_HUB_OFFLINE is set")


def resolved(address: Address, count: Count) -> Address:
    """The signed URL of a file that is named by its link on the Hub's website. Any other address stays as it is."""
    match = _WEB_URL.fullmatch(address.url)
    if not match or match[1] not in ("https://huggingface.co", os.environ.get("HF_ENDPOINT", "").rstrip("/")):
        return address
    revision, _, path = ("", "", match[4]) if match[2] == "buckets" else match[4].partition("/")
    login = next((value for name, value in address.headers.items() if name.lower() == "authorization"), "")
    options = {"endpoint": match[1], "token": login.removeprefix("Bearer ") or None}
    where = HubPath(match[2] or "models", match[3], unquote(revision), "")
    return HubBackend(where, options, count).resolve(unquote(path))
