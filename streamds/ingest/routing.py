"""The former name of ``convert_source.py``."""

from streamds.ingest.convert_source import ENGINES, convert_source

__all__ = ["ENGINES", "convert_source"]
