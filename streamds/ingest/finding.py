"""From the paths, globs and URLs that a user names to the files behind them."""

import glob
import os
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from fsspec import AbstractFileSystem

from streamds.concurrency.ordered import in_threads
from streamds.errors import StreamdsError
from streamds.ingest.cards import CARD_FILES, Subset, fixed_folder, read_card
from streamds.ingest.files import SourceFile, is_local, reading, url_of
from streamds.storage import Denied, Retry, redact
from streamds.storage.hub import HubPath
from streamds.storage.source_files import HubFiles, Info, source_filesystem

# What filesystems call the facts that change along with a file's contents.
_HASHES = ("ETag", "etag", "generation", "blob_id", "Content-MD5", "Digest")
_STAMPS = (*_HASHES, "mtime", "LastModified", "Last-Modified", "last_modified", "created")
# A dataset may lie inside its own source folder.
_OUR_OWN = re.compile(
    r"/(streamds\.json|(shards|ledgers|unfinished)/[0-9a-f]{32}[-.]\w+|versions/\d+\.index)$|\.partial$"
)
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MOST_IN_BRACES = 1_000_000
_LARGEST_CARD = 64 << 20
# For each kind of table, a pattern for a path in its log, and how to read its live rows.
_TABLES = {
    "a Delta": (r"_delta_log(/|$)", "deltalake.DeltaTable(url).to_pyarrow_dataset()"),
    "an Iceberg": (r"metadata/[^/]*\.metadata\.json(\.gz)?$", "pyiceberg's table.scan().to_arrow_batch_reader()"),
    "a Hudi": (r"\.hoodie(/|$|_partition_metadata)", "the batches of hudi's read_snapshot() as a pyarrow.Table"),
    "a Lance": (r"_versions/[^/]*\.manifest$|[^/]*\.lance$", "lance.dataset(url).scanner().to_reader()"),
}


class NoFiles(StreamdsError):
    """Nothing at all lies where a source was looked for."""


class FoundFiles(NamedTuple):
    files: list[SourceFile]  # In natural order. Where there is a subset, only its own.
    named: bool  # The user chose these very files, so none is to be passed over.
    is_folder: bool  # The user named one folder or archive, and chose no files in it.
    root: str  # The path of the folder from which they are named.
    url: str  # The same folder with its scheme and, on the Hub, its commit.
    subset: Subset | None  # None if the source is neither a repository of the Hub nor has a card.
    commit: str | None


def find_files(
    sources: Sequence[str],
    options_for: Callable[[str], dict[str, object] | None],
    output: str | None = None,
    subset: str | None = None,
    retry: Retry | None = None,
) -> FoundFiles:
    """The files of ``sources``, named from the folder that holds them all. The path ``output`` is left out."""
    if subset is not None and not isinstance(subset, str):
        raise StreamdsError(f"subset must be the name of a dataset card's config, not {subset!r}.")
    listings = [listing for source in sources for listing in _list(source, options_for(source), subset, retry)]
    first = listings[0]
    card = first.subset if len(listings) == 1 else None
    if subset is not None and subset not in (card or Subset()).known:
        raise StreamdsError(
            f"{redact(sources[0])} has no subset {subset!r}. Subsets are listed in a dataset card, so name the one "
            "folder or repository whose README.md lists it."
        )
    root = "/".join(posixpath.commonprefix([listing.base.split("/") for listing in listings]))
    files: dict[str, SourceFile] = {}
    named = all(listing.kind == "file" for listing in listings)
    for fs, base, infos, kind, _ in listings:
        for path, info in infos.items():
            if kind != "file" and (_is_hidden(path[len(base) :]) or path == output or _OUR_OWN.search(path)):
                continue
            name = _without_query(fs, path)[len(root) :].lstrip("/")
            name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
            file = SourceFile(fs, path, name, info.get("size") or 0, _stamp(info), ranged=info.get("ranged", True))
            members = list(_members(file)) if name.lower().endswith(".zip") else [file]
            _refuse_tables((member.member for member in members if member.member), file.name)
            named = named and len(members) == 1
            for member in members:
                if files.setdefault(member.name, member).path != path:
                    raise StreamdsError(f"Two of the sources are named {name!r}. Convert them one at a time.")
    if not files and f"{first.base}/streamds.json" in first.infos:
        raise StreamdsError(f"{redact(first.base)} is a dataset already. To copy it, use open(...).save(...).")
    if not files and card and card.patterns:
        listed = ", ".join(pattern for patterns in card.patterns.values() for pattern in patterns)
        raise StreamdsError(f"{redact(sources[0])} lacks the files of the subset {card.name!r}: {listed[:200]}.")
    if not files:
        raise NoFiles(f"There are no files to read in {', '.join(map(redact, sources))}.")
    return FoundFiles(
        sorted(files.values(), key=lambda file: natural_order(file.name)),
        named,
        len(listings) == 1 and (first.kind == "folder" or (first.kind == "file" and not named)),
        root,
        url_of(first.fs, root) or "/",
        card,
        first.fs.commit if isinstance(first.fs, HubFiles) else None,
    )


def location_of(sources: Sequence[str], options_for: Callable[[str], dict[str, object] | None]) -> str | None:
    """Where files are looked for, if in one place."""
    if len(sources) > 1 or not sources[0]:
        return None
    source = sources[0]
    path = source.partition("://")[2] if HubPath.parse(source) else source_filesystem(source, options_for(source))[1]
    return redact(path).rstrip("/")


def has_changed(file: SourceFile) -> bool:
    """Asked of local files only: an object in a bucket appears whole."""
    if file.member is not None or not is_local(file.fs):
        return False
    with reading(file.url, file.fs):
        info = _file_info(file.fs, file.path, file.fs.info(file.path))
    return (info["size"], _stamp(info)) != (file.size, file.stamp)


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts part-2 before part-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(30), name), name


class _FolderListing(NamedTuple):
    fs: AbstractFileSystem
    base: str
    infos: dict[str, Info]
    kind: Literal["file", "folder", "glob"]
    subset: Subset | None = None


def _list(
    source: str, storage_options: dict[str, object] | None, subset: str | None, retry: Retry | None
) -> list[_FolderListing]:
    """One listing for a source, or one for each path that its braces stand for."""
    if not source:
        raise StreamdsError('The source is an empty path. Name a file or a folder, such as ".".')
    fs, path = source_filesystem(source, storage_options, retry)
    with reading(source, fs):
        paths = expand_braces(path)
        if len(paths) == 1 or (not _is_web(fs) and _look_up(fs, path)):
            return [_list_path(fs, path, source, subset)]

    def list_one(path: str) -> _FolderListing:
        with reading(url := url_of(fs, path), fs):
            return _list_path(fs, path, url, subset)

    return list(in_threads(list_one, paths, 32 if not is_local(fs) and fs.is_thread_safe else 1, ahead=len(paths)))


def expand_braces(pattern: str) -> list[str]:
    """The paths that a shell or WebDataset would make of a pattern.

    >>> expand_braces("{a,b}/{08..10}.tar")[:4]
    ['a/08.tar', 'a/09.tar', 'a/10.tar', 'b/08.tar']
    """
    match = _BRACES.search(pattern)
    if match is None:
        return [pattern]
    first, last, listed = match.groups()
    if listed:
        choices = listed.split(",")
    else:
        width = max(len(first), len(last)) if re.match(r"0\d", first) or re.match(r"0\d", last) else 0
        low, high = sorted((int(first), int(last)))
        if high - low > _MOST_IN_BRACES:
            raise StreamdsError(f"{match[0]} stands for over {_MOST_IN_BRACES:,} files. Name their folder instead.")
        choices = [str(number).zfill(width) for number in range(low, high + 1)]
    before, after = pattern[: match.start()], pattern[match.end() :]
    return [path for choice in choices for path in expand_braces(before + choice + after)]


def _list_path(fs: AbstractFileSystem, path: str, url: str, subset: str | None) -> _FolderListing:
    if _is_web(fs) and not glob.has_magic(path.partition("?")[0]):  # A web page is no folder of its links.
        return _FolderListing(fs, posixpath.dirname(_without_query(fs, path)), {path: fs.info(path)}, "file")
    path = path.rstrip("/") or "/"
    own = _look_up(fs, path)
    if own and own["type"] == "directory":
        listing = _list_folder(fs, path, url, subset)
    elif own:
        return _FolderListing(fs, posixpath.dirname(path), {path: _file_info(fs, path, own)}, "file")
    elif glob.has_magic(path):
        infos: dict[str, Info] = {}
        for match, info in fs.glob(path, detail=True).items():
            is_folder = info["type"] == "directory" or (info.get("islink") and fs.isdir(match))
            infos |= _walk(fs, match) if is_folder else {match: _file_info(fs, match, info)}
        listing = _FolderListing(fs, fixed_folder(path), infos, "glob")
    else:
        raise NoFiles(f"There is no file or folder at {redact(url)}.")
    _refuse_tables([*(path[len(listing.base) :] for path in listing.infos), *_around(listing)], redact(url))
    return listing


def _look_up(fs: AbstractFileSystem, path: str) -> Info | None:
    """None if nothing is there. fsspec's ``exists`` and ``isdir`` say the same of a store that fails to answer."""
    # Credentials that may list a bucket need not allow a request for the pattern itself.
    with suppress(FileNotFoundError, NotADirectoryError, *([PermissionError, Denied] if glob.has_magic(path) else [])):
        return fs.info(path)
    return None


def _list_folder(fs: AbstractFileSystem, folder: str, url: str, subset: str | None) -> _FolderListing:
    """The files of a folder or, if it has a card, those of one subset."""
    base, on_hub = folder.rstrip("/"), isinstance(fs, HubFiles) and fs.commit
    # A repository can have a million files, so its card is read first, to learn which folders to list.
    infos = {info["name"]: info for info in fs.ls(folder)} if on_hub else _walk(fs, folder)

    def read(name: str) -> str:
        file = SourceFile(fs, f"{base}/{name}", name, infos[f"{base}/{name}"]["size"], None)
        return file.read(_LARGEST_CARD).decode("utf-8-sig", "replace")

    card = read_card(read, [name for name in CARD_FILES if f"{base}/{name}" in infos], subset, redact(url))
    if on_hub:
        card = card or Subset()
        tops = [f"{base}/{top}".rstrip("/") for top in card.folders()]
        infos = {path: info for top in tops for path, info in _walk(fs, top).items()}
    if card:
        infos = {f"{base}/{name}": infos[f"{base}/{name}"] for name in card.select({p[len(base) + 1 :] for p in infos})}
    return _FolderListing(fs, base, infos, "folder", card)


def _refuse_tables(paths: Iterable[str], place: str) -> None:
    """Raises if one of ``paths`` belongs to a table's log. Such a table keeps deleted rows beside the live ones."""
    listing = "\n".join(paths)
    for kind, (log, advice) in _TABLES.items():
        if re.search(f"(?m)(^|/){log}", listing):
            raise StreamdsError(
                f"{place} has files of {kind} table, where only the log tells live rows from deleted ones. "
                f"Read the table with its own library, and give convert {advice}."
            )


def _around(listing: _FolderListing) -> list[str]:
    """Paths that could be a table's log, where a glob or a partition's folder took in only the table's data."""
    fs, base = listing.fs, listing.base
    if _is_web(fs) or listing.subset or not any(path.endswith(".parquet") for path in listing.infos):
        return []
    top = re.sub(r"(/data)?(/[^/=]+=[^/]*)*$", "", base, count=1)
    paths: list[str] = []
    with suppress(PermissionError, FileNotFoundError):  # Access may be limited to what the user named.
        if top != base or listing.kind == "glob":
            paths += fs.ls(top, detail=False)
        if f"{top}/metadata" in paths:
            paths += fs.ls(f"{top}/metadata", detail=False)
    return [path[len(top) :] for path in paths]


def _walk(fs: AbstractFileSystem, folder: str, above: tuple[str, ...] = ()) -> dict[str, Info]:
    if not is_local(fs):
        return {path: info for path, info in fs.find(folder, detail=True).items() if not path.endswith("/")}
    real = os.path.realpath(folder)
    infos: dict[str, Info] = {}
    # Unlike fsspec's own walk, this follows links (but not in a circle) and fails on a folder that it may not read.
    for info in fs.ls(folder, detail=True) if real not in above else ():
        path = info["name"]
        if _is_hidden(posixpath.basename(path)):
            infos[path] = info  # It is no data, but it may be a card or a table's log.
        elif info["type"] == "directory" or (info["islink"] and os.path.isdir(path)):
            infos |= _walk(fs, path, (*above, real))
        else:
            infos[path] = _file_info(fs, path, info)
    return infos


def _file_info(fs: AbstractFileSystem, path: str, info: Info) -> Info:
    if is_local(fs) and info["islink"]:
        info = fs.info(os.path.realpath(path))
    if is_local(fs) and info["type"] != "file":
        raise StreamdsError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    return info


def _stamp(info: Info) -> str | None:
    return " ".join(str(fact) for fact in map(info.get, _STAMPS) if fact) or None


def _members(file: SourceFile) -> Iterator[SourceFile]:
    with reading(file.url, file.fs), file.open() as stream, zipfile.ZipFile(stream) as archive:
        members = [info for info in archive.infolist() if not info.is_dir() and not _is_hidden(info.filename)]
    if len({info.filename for info in members}) < len(members):
        raise StreamdsError(f"{file.url} holds two files of one name. Unpack the archive first.")
    if sum(info.compress_size for info in members) > file.size:
        raise StreamdsError(f"{file.url} has members that overlap, as those of a real archive do not.")
    for info in members:
        name = f"{file.name[: -len('.zip')]}/{info.filename}"
        stamp = f"{info.CRC} {info.file_size}"
        yield replace(
            file, name=name, size=info.compress_size, stamp=stamp, member=info.filename, archive_size=file.size
        )


def _is_hidden(relative: str) -> bool:
    return any(
        (part.startswith((".", "~$")) and part not in (".", "..")) or part in ("__MACOSX", "__pycache__", "_SUCCESS")
        for part in relative.split("/")
    )


def _is_web(fs: AbstractFileSystem) -> bool:
    return "http" in fs.protocol


def _without_query(fs: AbstractFileSystem, path: str) -> str:
    return path.partition("?")[0] if _is_web(fs) else path
