"""Which of a source's files hold data, in which format, and which belong together. Few files are opened."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile, suffix_of, without_compression
from streamds.ingest.readers.base import MIB, Details, Unit, file_groups, grouped
from streamds.ingest.readers.formats import FORMATS, MEDIA, SUFFIXES, TOKEN_SUFFIXES, family_of, format_by_name
from streamds.ingest.readers.media import is_under, media_units
from streamds.ingest.readers.options import ReadOptions
from streamds.ingest.splits import split_of, without_split_word

_PAPERWORK = re.compile(
    r"(?i:readme|licen[cs]e|copying|changelog)([-_][\w-]*|\.\w\w)?(\.(?i:txt|md|rst|html|pdf))?"
    r"|(SOURCE|NOTICE|CITATION|AUTHORS|_SUCCESS)(\.\w+)?|dataset_infos?\.json|_(common_)?metadata"
)
# What tools write about a dataset. Such a file is data only where there is no other.
_DESCRIPTION = re.compile(
    r"(config|croissant|dataset[-_]metadata|datapackage|features|index|info|manifest|meta|metadata|schema|sizes"
    r"|(.*[-_.])?(stats|statistics)|summary)\.json"
)
_TABLES = ("parquet", "arrow", "json", "jsonl", "csv", "tsv")
# Text that, beside other data, is about that data.
_NOTE = re.compile(r"[A-Z][A-Za-z0-9]*|.*\.(md|rst)|(?i:notes?|info|about|classes|labels|requirements)\.txt")
_FEW = 3  # So many notes or figures may accompany other data. More could be the data themselves.
# "train.en", "news-ref.zho-CN.txt", "val.source". One file of a group must be in a language too common to be a chance.
_LANGUAGE = re.compile(r"(.+?)(?:-(?:src|ref))?\.([a-z]{2,3}(?:[-_][A-Za-z]{2,4})?|source|target)(?:\.txt)?")
_COMMON_LANGUAGE = re.compile(
    r"(eng?|fra?|deu?|es|spa|zho?|rus?|ja|jpn|ara?|hin?|kor?|ita?|cs|ces|src|source)([-_][a-zA-Z]{2,4})?"
)
_NOT_LANGUAGES = {"py", "sh", "log", "bin", "idx", "pkl", "xml", "sgm", "pdf", "zip", "bak", "tmp", "yml", "npy"}

Files = dict[str, SourceFile]


def find_units(
    files: Sequence[SourceFile], options: ReadOptions, *, named: bool = False, listed: bool = False
) -> tuple[list[Unit], list[str]]:
    """The units in one source's files, and notes on what was left out.

    Files ``named`` by the user all stay. Those ``listed`` in a dataset card stay whatever their names begin with.
    """
    left = {file.name: file for file in files}
    position = {name: number for number, name in enumerate(left)}
    units = [*_saved_datasets(left), *_mosaic_shards(left)] if options.format in (None, "arrow", "mds") else []
    unclaimed = list(left)
    if not named:
        left = _without_paperwork(left, listed)
    if options.format in (None, "aligned") and options.text_by == "line":
        units += _aligned(left, options)
    if options.format in (None, "media"):
        units += media_units(left)
    if options.format and not named:  # Where some files bear the format's suffix, those with another's are left out.
        own = {name: family_of(format_by_name(file) or "") for name, file in left.items()}
        if units or family_of(options.format) in own.values():
            left = {name: file for name, file in left.items() if own[name] in (family_of(options.format), "")}

    sure, others = named or len(files) == 1, left.values() if options.format != "media" else ()
    by_format = grouped(others, lambda file: _format_of(file, options, sure))
    by_format.pop("", None)
    for format, shards in _json_series(by_format.pop("json", [])) if not options.format else ():
        by_format.setdefault(format, []).extend(shards)
    if options.text_by == "file":
        units += _text_files(by_format.pop("text", []))
    for format, group in by_format.items():
        partitions = _partitions(group) if format in _TABLES else {}
        units += [Unit(file.name, format, (file,), details=partitions.get(file.name, {})) for file in group]
    if not named:
        units = _without_company(units)

    used = {file.name for unit in units for file in unit.files}
    passed = [name for name in unclaimed if name not in used]
    if files and not units:
        known = f"No data in a known format among {some(file.url for file in files)}."
        raise StreamdsError(f"{known} {_if_tokens(files)}Name its --format.")
    units.sort(key=lambda unit: position[unit.files[0].name])
    return units, [f"Passed over: {some(passed)}"] if passed else []


def _without_paperwork(files: Files, listed: bool) -> Files:
    """Leaves out READMEs, what a job did not commit, and the files in which tools keep their own records."""

    def is_record(name: str, file: SourceFile) -> bool:
        if _DESCRIPTION.fullmatch(posixpath.basename(name)):
            return True
        # Spark and Arrow pass over a name with a leading underscore. Cameras and class folders use such names for data.
        return bool(re.search(r"(^|/)_[^/=]*(/|$)", name)) and format_by_name(file) not in MEDIA

    dropped = _uncommitted(files) | {name for name in files if _PAPERWORK.fullmatch(posixpath.basename(name))}
    files = {name: file for name, file in files.items() if name not in dropped}
    data = {name: file for name, file in files.items() if listed or not is_record(name, file)}
    formats = [format_by_name(file) if suffix_of(name) else "unknown" for name, file in data.items()]
    if [format for format in formats if format] not in ([], ["text"]):  # A lone text file may be a note on the rest.
        return data
    return data | {name: file for name, file in files.items() if format_by_name(file)}


def _uncommitted(files: Files) -> set[str]:
    """The files that Spark has not committed, or has replaced since. On Databricks, markers beside them say so."""
    markers = {name: match for name in files if (match := re.fullmatch(r".*_(started|committed)_(\d+)", name))}
    commits = {name: match[2] for name, match in markers.items() if match[1] == "committed"}
    jobs = {match[2] for match in markers.values()}
    signs = ["/_temporary/", *(f"-tid-{job}-" for job in jobs - set(commits.values()))]
    names = {name for name in files if any(sign in f"/{name}" for sign in signs)}
    for commit in commits if len(jobs) > 1 else ():  # One job alone has replaced nothing.
        with _description(files[commit]) as changes:
            names |= {posixpath.join(posixpath.dirname(commit), name) for name in changes["removed"]}
    return names


def _format_of(file: SourceFile, options: ReadOptions, sure: bool) -> str:
    """Empty for a file that seems not to be data, unless one is ``sure`` that it is."""
    if format := options.format or format_by_name(file):
        return format
    suffix = suffix_of(file.name)[1:]
    if not (sure or not suffix or suffix.isdigit() or split_of(suffix) or _COMMON_LANGUAGE.fullmatch(suffix)):
        return ""
    with file.open() as stream:
        head = stream.read(4096)
    for name, known in FORMATS.items():
        if known.signature and re.match(known.signature, head):
            return name
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', head):  # A binary format could start so too, hence this order.
        return "json"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or options.encoding or not re.search(rb"[\0\x02-\x08]", head):
        return "csv" if options.delimiter else "text"
    if sure:
        pickles = "Pickles can run code, so none is ever loaded. " if head[:1] == b"\x80" else ""
        advice = f"{pickles}{_if_tokens([file])}Name its --format, or export it as CSV or JSON."
        raise StreamdsError(f"{file.url} is in no format that streamds knows. {advice}")
    return ""


def _if_tokens(files: Sequence[SourceFile]) -> str:
    """The line that opens files which may hold token ids."""
    urls = [file.url for file in files if suffix_of(file.name) in TOKEN_SUFFIXES]
    url = urls[0] if len(urls) == 1 else posixpath.dirname(posixpath.commonprefix(urls))
    return f'If it holds token ids, use sds.open_tokens("{url}"). If not: ' if urls else ""


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _without_company(units: list[Unit]) -> list[Unit]:
    """Leaves out a few notes or figures beside other data, and the tables that img2dataset puts beside its tars."""
    for family in ("text", "media"):
        others = [unit for unit in units if family_of(unit.format) != family]
        own = [file for unit in units if family_of(unit.format) == family for file in unit.files]
        are_notes = (format_by_name(file) in MEDIA or _NOTE.fullmatch(posixpath.basename(file.name)) for file in own)
        if others and len(own) <= _FEW and all(are_notes):
            units = others
    stems = {stem for unit in units if unit.format == "webdataset" for stem in (_stem(unit.files[0]), "metadata")}
    return [unit for unit in units if unit.format not in _TABLES or _stem(unit.files[0]) not in stems]


def _json_series(files: list[SourceFile]) -> Iterator[tuple[str, list[SourceFile]]]:
    """Files named alike, with their format. Among shards of JSON Lines, one of a single line is a row, not a table."""

    def has_lines(file: SourceFile) -> bool:
        with file.open() as stream:
            return stream.read(1) == b"{" and stream.readline(MIB).rstrip().endswith(b"}") and stream.read(1) == b"{"

    for series in grouped(files, lambda file: without_split_word(file.name)).values():
        largest = sorted(series, key=lambda file: -file.size)[:2]
        yield "jsonl" if len(series) > 1 and any(map(has_lines, largest)) else "json", series


def _stem(file: SourceFile) -> str:
    return posixpath.splitext(posixpath.basename(without_compression(file.name)))[0]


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
        split = posixpath.basename(folder) if in_dict else ""
        yield from (Unit(file.name, "arrow", (file,), split) for file in shards)
        for name in list(files):
            if posixpath.dirname(name) == folder and name.endswith((".arrow", ".json")):
                del files[name]
    for name in [name for name in files if posixpath.basename(name) == "dataset_dict.json"]:
        del files[name]


def _mosaic_shards(files: Files) -> Iterator[Unit]:
    """Takes MDS folders out of ``files``. A shard may lie there twice, and two indexes may list it."""
    shards = [name for name in files if re.search(r"\.mds(\.\w+)?$", name)]
    folders = {posixpath.dirname(name) for name in shards}
    found, listed = {}, set()
    for name, index in files.items():
        top, base = posixpath.split(name)
        if base == "index.json" and any(is_under(folder, top) for folder in folders):
            with _description(index) as description:
                for shard in description["shards"]:
                    copies = [shard[copy]["basename"] for copy in ("raw_data", "zip_data") if shard.get(copy)]
                    file = _claim(files, index, *copies)
                    found[file.name] = Unit(file.name, "mds", (file,), details={"samples": shard["samples"]})
                    listed |= {name, *(posixpath.join(top, copy) for copy in copies)}
            listed.add(name)
    for name in listed | {name for name in shards if name[-4:] != ".mds" and without_compression(name) in files}:
        files.pop(name, None)
    return iter(found.values())


def _aligned(files: Files, options: ReadOptions) -> Iterator[Unit]:
    """Takes files whose names differ only in a language out of ``files``."""
    groups: dict[str, Files] = defaultdict(dict)
    for name, file in files.items():
        match = _LANGUAGE.fullmatch(without_compression(name))
        if match and f".{match[2]}" not in SUFFIXES and match[2] not in _NOT_LANGUAGES and not split_of(match[2]):
            groups[match[1]].setdefault(match[2], file)
    groups = {
        stem: group
        for stem, group in groups.items()
        if len(group) > 1 and (options.format or any(map(_COMMON_LANGUAGE.fullmatch, group)))
    }
    if options.format and not groups and files:
        groups = {min(files): {posixpath.basename(name).split(".")[0]: file for name, file in files.items()}}
        if len(groups[min(files)]) < len(files):
            groups = {min(files): dict(files)}
    for stem, group in groups.items():
        if options.names and len(options.names) != len(group):
            raise StreamdsError(f"--names gives {len(options.names)} names for {some(f.url for f in group.values())}.")
        yield Unit(stem, "aligned", tuple(group.values()), details={"columns": list(options.names or group)})
        for file in group.values():
            del files[file.name]
    if options.format:
        files.clear()


def _text_files(files: list[SourceFile]) -> Iterator[Unit]:
    """Units of many files, which cross neither folders nor splits. Each is named after its first file."""
    groups = grouped(files, lambda file: (posixpath.dirname(file.name), split_of(file.name)))
    return (Unit(part[0].name, "text files", part) for group in groups.values() for part in file_groups(group))


def _partitions(files: list[SourceFile]) -> dict[str, Details]:
    """Spark and Arrow move a column's values into folder names, as in ``year=2024/part-0.parquet``."""
    found = {file.name: dict(re.findall(r"([^/=]+)=([^/]*)/", file.name)) for file in files}
    pairs = {pair for values in found.values() for pair in values.items() if pair[1] != "__HIVE_DEFAULT_PARTITION__"}
    texts = {key for key, value in pairs if not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", unquote(value))}
    typed = {(key, value): unquote(value) if key in texts else int(unquote(value)) for key, value in pairs}
    return {
        name: {"constants": {unquote(key): typed.get((key, value)) for key, value in values.items()}}
        for name, values in found.items()
        if values
    }
