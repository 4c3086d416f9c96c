"""What lies at a URL: a converted dataset, or other files."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from streamds.errors import StreamdsError
from streamds.format.versions import NoDataset, require_index
from streamds.sources.interface import SplitReader
from streamds.sources.stored import read_split
from streamds.storage import Cache, Denied, Missing, Retry, Store, redact
from streamds.storage.filesystems import as_url, scheme_of

if TYPE_CHECKING:
    from streamds.sources.token_files import TokenOptions

_PATTERN = re.compile(r"\*|\{.*(,|\.\.).*\}")
_FILE_ON_THE_WEB = re.compile(
    r"(?i)https?://[^?]*/[^?/]*\.(parquet|(nd)?jsonl?|[ct]sv|txt|arrow|tar|tgz|zip|idx|bin|npy)(\.\w+)?(\?.*)?"
)


def reading_names() -> tuple[str, ...]:
    """The options of ``convert`` that ``open`` takes too."""
    from streamds.ingest.settings import READING_OPTIONS

    return (*READING_OPTIONS, "rename", "types", "labels")


def one_url(given: object) -> str:
    """A path or a URL as it is, and a list of them as one with braces, which names the same files."""
    given = list(given) if isinstance(given, Iterator) else given  # As ``Path.glob`` gives.
    if not isinstance(given, list | tuple) or not given:
        return as_url(given)
    urls = [url if scheme_of(url) else os.path.abspath(os.path.expanduser(url)) for url in map(as_url, given)]
    if len(urls) == 1:
        return urls[0]
    folder = "".join(os.path.commonprefix(urls).rpartition("/")[:2])  # noqa: RUF071
    names = [url.removeprefix(folder) for url in urls]
    is_one_store = urlsplit(folder).netloc or not any(map(scheme_of, urls))
    if not is_one_store or not all(re.fullmatch(r"[^{},?]+", name) for name in names):
        raise StreamdsError(
            "open takes a list of files that lie in one place and have none of {},? in their names. For these, use "
            "sds.convert(files, folder), or open each and join them with sds.mix."
        )
    return f"{folder}{{{','.join(names)}}}"


@dataclass(frozen=True)
class Opening:
    """The arguments of ``open``."""

    url: str
    split: str | None = None
    subset: str | None = None
    columns: Collection[str] | None = None
    version: int | None = None
    storage_options: dict[str, object] | None = None
    cache: Cache | str | os.PathLike[str] | bool | None = None
    retry: Retry | None = None
    allow_outside: bool = False
    reading: Mapping[str, Any] = field(default_factory=dict)  # The options of ``convert`` that were given.
    tokens: "TokenOptions | None" = None  # Set by ``open_tokens``.

    def reader(self) -> SplitReader:
        """A reader of one split: by default the only one, or else ``train``."""
        return self._readers(every=False)[0]

    def readers(self) -> list[SplitReader]:
        """Readers of all splits with ``train`` first, or of the one that is named."""
        return sorted(self._readers(every=True), key=lambda reader: reader.split != "train")

    def _readers(self, every: bool) -> list[SplitReader]:
        names_files = _PATTERN.search(self.url.partition("?")[0]) and not os.path.exists(self.url)
        if self.subset is not None or self.reading or self.tokens or names_files:
            return self._in_place(every, None)
        if _FILE_ON_THE_WEB.fullmatch(self.url):  # A server may answer anything when asked for a name under a file.
            try:
                return self._in_place(every, None)
            except StreamdsError:
                with suppress(StreamdsError):
                    return self._converted(every)
                raise
        has_suffix = "." in urlsplit(self.url).path.rpartition("/")[2]
        try:
            return self._converted(every)
        except (NoDataset, Denied) as error:
            # To someone who may not list a bucket, S3 denies an index that is not there. Neither that bucket nor a web
            # server lists folders, so there only a name with a suffix is taken for a file.
            if not has_suffix and (isinstance(error, Denied) or scheme_of(self.url) in ("http", "https")):
                raise
            absent = error
        return self._in_place(every, absent)

    def _converted(self, every: bool) -> list[SplitReader]:
        store = Store(
            self.url,
            storage_options=self.storage_options,
            cache=self.cache,
            retry=self.retry,
            allow_outside=self.allow_outside,
        )
        if not every or self.split is not None:
            return [read_split(store, self.split, self.version)]
        index = require_index(store, self.version)
        return [read_split(store, name, index.version) for name in index.entries]

    def _in_place(self, every: bool, absent: StreamdsError | None) -> list[SplitReader]:
        """``absent`` says why there is no converted dataset, if one was looked for."""
        # Imported only now, since conversion's modules take long to load.
        from streamds.ingest.finding import NoFiles
        from streamds.sources.listing import read_files

        if self.version is not None:
            raise absent or StreamdsError(f"version= is for converted datasets, which {redact(self.url)} is not.")
        try:
            return read_files(self, every)
        except NoFiles as error:
            raise absent or Missing(str(error)) from None
