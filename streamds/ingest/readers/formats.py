"""A file's format: by its name, and failing that by its first bytes."""

import re

from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile, suffix_of
from streamds.ingest.options import Options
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
COMMON_LANGUAGE = re.compile(
    r"(eng?|fra?|deu?|es|spa|zho?|rus?|ja|jpn|ara?|hin?|kor?|ita?|cs|ces|src|source)([-_][a-zA-Z]{2,4})?"
)


def format_by_name(file: SourceFile) -> str | None:
    return SUFFIXES.get(re.sub(r"-\d+-of-\d+$", "", suffix_of(file.name)))


def format_of(file: SourceFile, options: Options, sure: bool) -> str | None:
    """None for a file that seems not to be data, unless one is ``sure`` that it is."""
    if format := options.format or format_by_name(file):
        return format
    suffix = suffix_of(file.name)[1:]
    if not (sure or not suffix or suffix.isdigit() or split_of(suffix) or COMMON_LANGUAGE.fullmatch(suffix)):
        return None
    with file.open() as stream:
        head = stream.read(4096)
    if found := next((format for magic, format in _MAGIC if re.match(magic, head)), None):
        return found
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or options.encoding or not re.search(rb"[\0\x02-\x08]", head):
        return "csv" if options.delimiter else "text"
    if sure:
        advice = "Name its --format, or export it as CSV or JSON."
        if head[:1] == b"\x80":
            advice = "Pickles can run code, so none is ever loaded: export it as CSV or JSON."
        raise StreamdsError(f"{file.url} is in no format that streamds knows. {advice}")
    return None


def is_under(folder: str, top: str) -> bool:
    return not top or f"{folder}/".startswith(f"{top}/")
