"""The table of input formats."""

import re
from typing import NamedTuple

from streamds.ingest.files import SourceFile, suffix_of


class Format(NamedTuple):
    """How files of one format are recognized and read."""

    reader: str  # "module.Class" in this package. It is a name, so that a conversion imports only what it needs.
    suffixes: str = ""
    signature: bytes | None = None  # A pattern for the first bytes of a file whose name says nothing.


FORMATS = {
    "jsonl": Format("json.JsonRows", "jsonl ndjson jsonlines jl"),
    "json": Format("json.JsonRows", "json"),
    "csv": Format("csv.CsvRows", "csv psv"),
    "tsv": Format("csv.CsvRows", "tsv tab"),
    "parquet": Format("arrow.ParquetRows", "parquet pq parq", rb"PAR1"),
    "arrow": Format("arrow.ArrowRows", "arrow arrows feather ipc", rb"ARROW1|FEA1|\xff\xff\xff\xff"),
    "text": Format("text.TextLines", "txt text md rst raw tokens"),
    "text files": Format("text.TextFiles"),  # It is chosen by --text-by, not by --format.
    "aligned": Format("text.AlignedLines"),
    "media": Format("media.MediaFiles"),
    "webdataset": Format("webdataset.TarSamples", "tar tgz", rb"(?s).{257}ustar"),
    "mds": Format("mds.MdsSamples", "mds"),
    "tfrecord": Format("tfrecord.Examples", "tfrecord tfrecords tfrec", rb"(?s).{4}\0{4}.{4}\n"),
}
# The kinds of file that the "media" format takes. Each kind names the column that holds the file's bytes.
MEDIA = {
    "image": "jpg jpeg png gif bmp webp tif tiff avif heic ppm pgm",
    "audio": "wav flac mp3 ogg opus m4a aac aiff sph",
    "video": "mp4 webm mkv mov avi",
}
SUFFIXES = {f".{suffix}": name for name, format in FORMATS.items() for suffix in format.suffixes.split()}
SUFFIXES |= {f".{suffix}": kind for kind, suffixes in MEDIA.items() for suffix in suffixes.split()}
TOKEN_SUFFIXES = (".idx", ".bin", ".npy")  # Such files are for ``open_tokens``.


def format_by_name(file: SourceFile) -> str | None:
    """The format, or the kind of media, that the file's suffix stands for."""
    return SUFFIXES.get(re.sub(r"-\d+-of-\d+$", "", suffix_of(file.name)))


def family_of(format: str) -> str:
    """Formats that one table's files may be in side by side have the same family."""
    return {"jsonl": "json", "tsv": "csv", "text files": "text"}.get(format, format)
