"""From the paths, globs and URLs that a user names to the files behind them."""

import glob
import os
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, TypedDict

from fsspec import AbstractFileSystem

from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile, is_local, reading, with_retries
from streamds.storage import filesystem, redact

# What filesystems call the facts that change along with a file's contents.
_HASHES = ("ETag", "etag", "generation", "blob_id", "Content-MD5", "Digest")
_STAMPS = (*_HASHES, "mtime", "LastModified", "Last-Modified", "last_modified", "created")
# A dataset may lie inside its own source folder.
_OUR_OWN = re.compile(
    r"/(streamds\.json|(shards|ledgers|unfinished)/[0-9a-f]{32}[-.]\w+|versions/\d+\.index)$|\.partial$"
)


class _Info(TypedDict, total=False):
    """What fsspec says of a file. Each filesystem adds keys, such as those in _STAMPS."""

    name: str
    size: int
    type: str
    islink: bool


class Found(NamedTuple):
    files: list[SourceFile]  # In natural order.
    location: str | None  # Where they were looked for, if in one place.
    named: bool  # The user chose these very files, so none is to be passed over.
    root: str  # The folder from which they are named.


def find_files(
    sources: Sequence[str], options_for: Callable[[str], dict[str, object] | None], output: str | None = None
) -> Found:
    """The files of ``sources``, named from the folder that holds them all. The path ``output`` is left out."""
    listings = [_list(source, options_for(source)) for source in sources]
    root = _common_folder([listing.base for listing in listings])
    files: dict[str, SourceFile] = {}
    named = all(listing.named for listing in listings)
    for fs, base, infos, itself in listings:
        for path, info in infos.items():
            if not itself and (_is_hidden(path[len(base) :]) or path == output or _OUR_OWN.search(path)):
                continue
            name = _without_query(fs, path)[len(root) :].lstrip("/")
            name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
            ranged = not _is_web(fs) or _serves_ranges(fs, path, info)
            file = SourceFile(fs, path, name, info.get("size") or 0, _stamp(info), ranged=ranged)
            members = list(_members(file)) if name.lower().endswith(".zip") else [file]
            named = named and len(members) == 1
            for member in members:
                if files.setdefault(member.name, member).path != path:
                    raise StreamdsError(f"Two of the sources are named {name!r}. Convert them one at a time.")
    if not files and f"{listings[0].base}/streamds.json" in listings[0].infos:
        raise StreamdsError(f"{redact(listings[0].base)} is a dataset already. To copy it, use open(...).save(...).")
    if not files:
        raise StreamdsError(f"There are no files to convert in {', '.join(map(redact, sources))}.")
    location = redact(filesystem(sources[0], options_for(sources[0]))[1]).rstrip("/") if len(sources) == 1 else None
    return Found(sorted(files.values(), key=lambda file: natural_order(file.name)), location, named, root)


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


class _Listing(NamedTuple):
    fs: AbstractFileSystem
    base: str
    infos: dict[str, _Info]
    named: bool


def _list(source: str, storage_options: dict[str, object] | None) -> _Listing:
    if not source:
        raise StreamdsError('The source is an empty path. Name a file or a folder, such as ".".')
    fs, path = filesystem(source, storage_options)
    with reading(source, fs):
        fs.invalidate_cache()
        if _is_web(fs) and not glob.has_magic(path.partition("?")[0]):  # A web page is no folder of its links.
            info = with_retries(lambda: fs.info(path))
            return _Listing(fs, posixpath.dirname(_without_query(fs, path)), {path: info}, True)
        path = path.rstrip("/") or "/"
        if fs.isdir(path):
            return _Listing(fs, path.rstrip("/"), _walk(fs, path), False)
        if fs.exists(path):
            return _Listing(fs, posixpath.dirname(path), {path: _file_info(fs, path, fs.info(path))}, True)
        if not glob.has_magic(path):
            raise StreamdsError(f"There is no file or folder at {redact(source)}.")
        base = "/".join(takewhile(lambda part: not glob.has_magic(part), path.split("/")))
        infos: dict[str, _Info] = {}
        for match, info in fs.glob(path, detail=True).items():
            is_folder = info["type"] == "directory" or (info.get("islink") and fs.isdir(match))
            infos |= _walk(fs, match) if is_folder else {match: _file_info(fs, match, info)}
        return _Listing(fs, base, infos, False)


def _walk(fs: AbstractFileSystem, folder: str, above: tuple[str, ...] = ()) -> dict[str, _Info]:
    if not is_local(fs):
        return {path: info for path, info in fs.find(folder, detail=True).items() if not path.endswith("/")}
    real = os.path.realpath(folder)
    infos: dict[str, _Info] = {}
    # Unlike fsspec's own walk, this follows links (but not in a circle) and fails on a folder that it may not read.
    for info in fs.ls(folder, detail=True) if real not in above else ():
        path = info["name"]
        if _is_hidden(posixpath.basename(path)):
            continue
        if info["type"] == "directory" or (info["islink"] and os.path.isdir(path)):
            infos |= _walk(fs, path, (*above, real))
        else:
            infos[path] = _file_info(fs, path, info)
    return infos


def _file_info(fs: AbstractFileSystem, path: str, info: _Info) -> _Info:
    if not is_local(fs):
        return info
    if info["islink"]:
        info = fs.info(os.path.realpath(path))
    if info["type"] != "file":
        raise StreamdsError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    return info


def _stamp(info: _Info) -> str | None:
    return " ".join(str(fact) for fact in map(info.get, _STAMPS) if fact) or None


def _serves_ranges(fs: AbstractFileSystem, url: str, info: _Info) -> bool:
    if (info.get("size") or 0) < 2:
        return False
    headers = {**fs.storage_options.get("headers", {}), "Range": "bytes=1-1"}
    asking = type(fs)(**fs.storage_options | {"headers": headers})

    def probe() -> bool:
        with asking.open(url, block_size=0, size=info["size"]) as reply:
            return len(reply.read(1) + reply.read(1)) == 1

    with reading(url, fs):
        return with_retries(probe)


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


def _common_folder(folders: list[str]) -> str:
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
