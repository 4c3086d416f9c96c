"""One reader a format. ``layouts.py`` decides which files go to which."""

from importlib import import_module

from streamds.ingest.options import Options
from streamds.ingest.reader import Plan, Reader, Unit, settle
from streamds.ingest.readers.layouts import find_units

__all__ = ["find_units", "reader_for", "settle"]

# By name, so that a conversion imports only what its files need.
_READERS = {
    "jsonl": "json.JsonRows",
    "json": "json.JsonRows",
    "csv": "csv.CsvRows",
    "tsv": "csv.CsvRows",
    "parquet": "arrow.ParquetRows",
    "arrow": "arrow.ArrowRows",
    "text": "text.TextLines",
    "text files": "text.TextFiles",
    "aligned": "text.AlignedLines",
    "media": "media.MediaFiles",
    "webdataset": "webdataset.TarSamples",
    "mds": "mds.MdsSamples",
    "tfrecord": "tfrecord.Examples",
}


def reader_for(unit: Unit, options: Options, plan: Plan) -> Reader:
    module, name = _READERS[unit.format].split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)(unit, options, plan)
