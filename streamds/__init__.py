"""Stream raw text into training batches near the speed of pre-tokenized data, with exact resume on any hardware."""

import sys
from typing import TYPE_CHECKING

from streamds.dataset import Dataset, concat, from_rows, open, open_tokens
from streamds.errors import StreamdsError
from streamds.habits import missing_from_package
from streamds.loader import Loader
from streamds.mixing import mix
from streamds.recipe_files import read_recipe
from streamds.stages.batch.batch import Batch
from streamds.storage import Cache, Retry
from streamds.stream import Stream
from streamds.tables.column import Column
from streamds.text.templates.files import read_templates
from streamds.writing import Writer, convert, index

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "Cache",
    "Column",
    "Dataset",
    "Loader",
    "Retry",
    "Stream",
    "StreamdsError",
    "Writer",
    "concat",
    "convert",
    "from_rows",
    "index",
    "mix",
    "open",
    "open_tokens",
    "read_recipe",
    "read_templates",
]

if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

    def __getattr__(name: str) -> object:
        return missing_from_package(name, __all__, caller=sys._getframe(1).f_code.co_name)
