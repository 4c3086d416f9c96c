"""The former home of ``collect``."""

from streamds.ingest.journal import collect

__all__ = ["collect"]
