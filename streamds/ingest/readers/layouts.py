"""Which files hold data, in what format, and which of them belong together. Names decide, so few files are opened."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile, suffix_of, without_compression
from streamds.ingest.options import Options
from streamds.ingest.reader import MIB, Unit, gather
from streamds.ingest.splits import split_of

SUFFIXES = {
    f".{suffix}": format
    for format, suffixes in {
        "jsonl": "jsonl ndjson jsonlines jl",
        "json": "json",
        "csv": "csv psv",
        "tsv": "tsv tab",
        "parquet": "parquet pq parq",
        "arrow": "arrow arrows feather ipc",
        "text": "txt text md rst raw tokens",
        "webdataset": "tar tgz",
        "mds": "mds",
        "tfrecord": "tfrecord tfrecords tfrec",
        "image": "jpg jpeg png gif bmp webp tif tiff avif heic ppm pgm",
        "audio": "wav flac mp3 ogg opus m4a aac aiff sph",
        "video": "mp4 webm mkv mov avi",
    }.items()
    for suffix in suffixes.split()
}
MEDIA = ("image", "audio", "video")
_MAGIC = [
    (rb"PAR1", "parquet"),
    (rb"ARROW1|FEA1|\xff\xff\xff\xff", "arrow"),
    (rb"(?s).{257}ustar", "webdataset"),
    (rb"(?s).{4}\0{4}.{4}\n", "tfrecord"),
    (rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', "json"),
]
_PAPERWORK = re.compile(
    r"(?i:readme|licen[cs]e|copying|changelog)([-_.][\w.-]*)?|(SOURCE|NOTICE|CITATION|AUTHORS|_SUCCESS)(\.\w+)?"
    r"|dataset_infos?\.json|_(common_)?metadata"
)
# "train.en", "news-ref.zho-CN.txt", "val.source". One file of a group must be in a language too common to be a chance.
_LANGUAGE = re.compile(r"(.+?)(?:-(?:src|ref))?\.([a-z]{2,3}(?:[-_][A-Za-z]{2,4})?|source|target)(?:\.txt)?")
_COMMON_LANGUAGE = re.compile(r"(eng?|fra?|deu?|es|spa|zho?|ru|rus|ja|jpn|ara?|hin?|ko|kor|ita?|cs|ces|src|source)\b")
_NOT_LANGUAGES = {"py", "sh", "log", "bin", "idx", "pkl", "xml", "sgm", "pdf", "zip", "bak", "tmp", "yml", "npy"}
_FILES_A_UNIT = 2000
_BYTES_A_UNIT = 64 * MIB

Files = dict[str, SourceFile]


def find_units(files: Sequence[SourceFile], options: Options, *, named: bool = False) -> tuple[list[Unit], list[str]]:
    """The units in one source's files, and notes on what was left out. No file that the user ``named`` is."""
    left = {file.name: file for file in files}
    position = {name: number for number, name in enumerate(left)}
    units = [*_saved_datasets(left), *_mosaic_shards(left)] if options.format in (None, "arrow", "mds") else []
    left = {name: file for name, file in left.items() if named or not _PAPERWORK.fullmatch(posixpath.basename(name))}
    if options.format in (None, "aligned") and options.text_by == "line":
        units += _aligned(left, options)

    by_format = defaultdict(list)
    for file in left.values():
        by_format[_format_of(file, options, sure=named or len(files) == 1)].append(file)
    by_format.pop(None, None)
    if not named:
        _keep_the_data(by_format, bool(units), options)
    if media := [file for kind in MEDIA for file in by_format.pop(kind, [])]:
        units += _media(sorted(media, key=lambda file: position[file.name]), by_format)
    if options.text_by == "file":
        units += _in_groups(by_format.pop("text", []), "text files", lambda folder: {})
    for format, group in by_format.items():
        partitions = _partitions(group) if format == "parquet" else {}
        units += [Unit(file.name, str(format), (file,), details=partitions.get(file.name, {})) for file in group]

    used = {file.name for unit in units for file in unit.files}
    passed = [file.name for file in files if file.name not in used and (file.name in left or _is_paperwork(file))]
    if files and not units:
        raise StreamdsError(f"No data in a known format among {_some(file.url for file in files)}. Name its --format.")
    units.sort(key=lambda unit: position[unit.files[0].name])
    return units, [f"Passed over: {_some(passed)}"] if passed else []


def _is_paperwork(file: SourceFile) -> bool:
    return bool(_PAPERWORK.fullmatch(posixpath.basename(file.name))) and not file.name.endswith(".json")


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _format_of(file: SourceFile, options: Options, sure: bool) -> str | None:
    """``sure`` is whether the file is known to hold data."""
    suffix = re.sub(r"-\d+-of-\d+$", "", suffix_of(file.name))
    format = SUFFIXES.get(suffix)
    if options.format == "media":
        return format if format in (*MEDIA, "csv", "jsonl") else None
    if options.format or format:
        return options.format or format
    if not sure and suffix and not suffix[1:].isdigit() and split_of(suffix[1:]) is None:
        return None
    with file.open() as stream:
        head = stream.read(4096)
    if found := next((format for magic, format in _MAGIC if re.match(magic, head)), None):
        return found
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or options.encoding or not re.search(rb"[\0\x02-\x08]", head):
        return "csv" if options.delimiter else "text"
    if sure:
        advice = "Pickles can run code, so none is ever loaded" if head[:1] == b"\x80" else "Name its --format"
        raise StreamdsError(f"{file.url} is in no format that streamds knows. {advice}, or export it as JSON Lines.")
    return None


def _keep_the_data(by_format: dict[Any, list[SourceFile]], found: bool, options: Options) -> None:
    """Drops what only accompanies a folder's data: notes beside tables, a figure, the listing of a picture folder."""
    media = sum(len(by_format.get(kind, ())) for kind in MEDIA)
    if (media * 2 >= sum(map(len, by_format.values())) and media > 1 and not found) or options.format == "media":
        for format in set(by_format) - set(MEDIA):
            by_format[format] = [file for file in by_format[format] if _is_listing(file)]
    elif found or set(by_format) - set(MEDIA):
        for kind in MEDIA:
            by_format.pop(kind, None)
        if set(by_format) - {"text"} or found:
            # Text that is named as a split, as in train.txt beside test.csv, is data all the same.
            by_format["text"] = [file for file in by_format["text"] if split_of(posixpath.basename(file.name))]
        if set(by_format) & {"tfrecord", "webdataset"}:
            by_format.pop("json", None)  # Their writers leave counts and features in JSON.


def _is_listing(file: SourceFile) -> bool:
    return posixpath.basename(without_compression(file.name)) in ("metadata.csv", "metadata.jsonl")


@contextmanager
def _description(file: SourceFile) -> Iterator[Any]:
    """The JSON in which another library describes its folder."""
    try:
        yield json.loads(file.read(256 * MIB))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise StreamdsError(f"{file.url} is damaged ({type(error).__name__}: {error}). Copy it again.") from None


def _claim(files: Files, index: SourceFile, *names: str) -> SourceFile:
    """The first that exists of the files that ``index`` lists. Being in the listing keeps them inside the source."""
    for name in names:
        if file := files.get(posixpath.join(posixpath.dirname(index.name), name)):
            return file
    raise StreamdsError(f"{index.url} lists {names[0]}, which is missing. Copy the whole folder.")


def _saved_datasets(files: Files) -> Iterator[Unit]:
    """Takes Hugging Face ``save_to_disk`` folders out of ``files``."""
    for state in [file for name, file in files.items() if posixpath.basename(name) == "state.json"]:
        folder = posixpath.dirname(state.name)
        if posixpath.join(folder, "dataset_info.json") not in files:
            continue
        in_dict = posixpath.join(posixpath.dirname(folder), "dataset_dict.json") in files
        with _description(state) as saved:
            shards = [_claim(files, state, entry["filename"]) for entry in saved["_data_files"]]
        yield from (Unit(file.name, "arrow", (file,), posixpath.basename(folder) * in_dict) for file in shards)
        for name in [
            name for name in files if posixpath.dirname(name) == folder and name.endswith((".arrow", ".json"))
        ]:
            del files[name]
    for name in [name for name in files if posixpath.basename(name) == "dataset_dict.json"]:
        del files[name]


def _mosaic_shards(files: Files) -> Iterator[Unit]:
    """Takes MDS folders out of ``files``. A shard may lie there twice, and two indexes may list it."""
    shards = [name for name in files if re.search(r"\.mds(\.\w+)?$", name)]
    folders = {posixpath.dirname(name) for name in shards}
    found, listed = {}, set()
    for name, index in files.items():
        if posixpath.basename(name) == "index.json" and any(map(_is_under(posixpath.dirname(name)), folders)):
            with _description(index) as description:
                for shard in description["shards"]:
                    copies = [shard[copy]["basename"] for copy in ("raw_data", "zip_data") if shard.get(copy)]
                    file = _claim(files, index, *copies)
                    found[file.name] = Unit(file.name, "mds", (file,), details={"samples": shard["samples"]})
                    listed |= {name, *(posixpath.join(posixpath.dirname(name), copy) for copy in copies)}
            listed.add(name)
    for name in listed | {name for name in shards if name[-4:] != ".mds" and without_compression(name) in files}:
        files.pop(name, None)
    return iter(found.values())


def _is_under(folder: str) -> Callable[[str], bool]:
    return lambda other: not folder or f"{other}/".startswith(f"{folder}/")


def _aligned(files: Files, options: Options) -> Iterator[Unit]:
    """Takes files whose names differ only in a language out of ``files``."""
    groups: dict[str, Files] = defaultdict(dict)
    for name, file in files.items():
        match = _LANGUAGE.fullmatch(without_compression(name))
        if match and f".{match[2]}" not in SUFFIXES and match[2] not in _NOT_LANGUAGES and not split_of(match[2]):
            groups[match[1]].setdefault(match[2], file)
    groups = {
        stem: group
        for stem, group in groups.items()
        if len(group) > 1 and (options.format or any(_COMMON_LANGUAGE.match(code.replace("_", "-")) for code in group))
    }
    if options.format and not groups and files:
        groups = {min(files): {posixpath.basename(name).split(".")[0]: file for name, file in files.items()}}
        if len(groups[min(files)]) < len(files):
            groups = {min(files): dict(files)}
    for stem, group in groups.items():
        if options.names and len(options.names) != len(group):
            raise StreamdsError(f"--names gives {len(options.names)} names for {_some(f.url for f in group.values())}.")
        yield Unit(stem, "aligned", tuple(group.values()), details={"columns": list(options.names or group)})
        for file in group.values():
            del files[file.name]
    if options.format:
        files.clear()


def _in_groups(files: list[SourceFile], format: str, details: Callable[[str], dict]) -> Iterator[Unit]:
    """Small files in bounded units, which cross neither folders nor splits. Each is named after its first file."""
    groups = defaultdict(list)
    for file in files:
        groups[posixpath.dirname(file.name), split_of(file.name) if format != "media" else None].append(file)
    for (folder, _), group in groups.items():
        weighed = (
            (file, max(file.size if file.member is None else 0, _BYTES_A_UNIT // _FILES_A_UNIT)) for file in group
        )
        for number, (part, _) in enumerate(gather(weighed, _BYTES_A_UNIT)):
            # A picture called test.png says nothing about splits, so its name stays out of the unit's.
            name = posixpath.join(folder, f"files-{number}") if format == "media" else part[0].name
            yield Unit(name, format, tuple(part), details=details(folder))


def _media(files: list[SourceFile], by_format: dict[Any, list[SourceFile]]) -> Iterator[Unit]:
    """Folders name the classes, unless a metadata file describes the files. That file is then its units' last."""
    listings = {
        posixpath.dirname(file.name): file for group in by_format.values() for file in group if _is_listing(file)
    }
    for group in by_format.values():
        group[:] = [file for file in group if not _is_listing(file)]
    folders = {posixpath.dirname(file.name) for file in files}
    paths = {folder: [part for part in folder.split("/") if part and not _is_split(part)] for folder in folders}
    filled = [path for path in paths.values() if path]
    shared = len(posixpath.commonprefix(filled))  # type: ignore[arg-type]
    classes = {folder: "/".join(path[shared:]) for folder, path in paths.items() if path[shared:] and not listings}
    names = sorted(set(classes.values()))
    codes = {name: code for code, name in enumerate(names)}

    def details(folder: str) -> dict[str, Any]:
        return {"label": codes[classes[folder]], "classes": names} if folder in classes and len(names) > 1 else {}

    for unit in _in_groups(files, "media", details):
        above = [folder for folder in listings if _is_under(folder)(posixpath.dirname(unit.name))]
        if above:
            unit = Unit(unit.name, "media", (*unit.files, listings[max(above, key=len)]), details={"listed": True})
        yield unit


def _is_split(folder: str) -> bool:
    return split_of(f"{folder}/x") is not None


def _partitions(files: list[SourceFile]) -> dict[str, dict[str, Any]]:
    """Spark and Arrow move a column's values into folder names, as in ``year=2024/part-0.parquet``."""
    found: dict[str, dict[str, Any]] = {
        file.name: {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in re.findall(r"([^/=]+)=([^/]*)/", file.name)
        }
        for file in files
    }
    for key in {key for values in found.values() for key in values}:
        holders = [values for values in found.values() if values.get(key) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", values[key]) for values in holders):
            for values in holders:
                values[key] = int(values[key])
    return {name: {"constants": values} for name, values in found.items() if values}
