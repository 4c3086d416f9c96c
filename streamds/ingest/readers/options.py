"""What a user can say about how source files are to be read."""

import codecs
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from streamds.arguments import byte_size, distinct_names, one_of, whole_number
from streamds.errors import StreamdsError
from streamds.ingest.readers.formats import FORMATS

_FORMAT_NAMES = tuple(name for name in FORMATS if name != "text files")
T = TypeVar("T")


def _option(default: T, help: str, choices: Sequence[str] | None = None) -> T:
    return dataclasses.field(default=default, metadata={"help": help} | ({"choices": choices} if choices else {}))


@dataclass(frozen=True)
class ReadOptions:
    """How source files are read. None means that the reader finds out. Each field with help is a flag of the CLI."""

    format: str | None = _option(None, "The files' format, where their names mislead.", _FORMAT_NAMES)
    encoding: str | None = _option(None, "The encoding of text, CSV and JSON files, such as cp1252.")
    delimiter: str | None = _option(None, "What separates a CSV file's cells, such as ';' or 'tab'.")
    header: bool | None = _option(None, "Whether a CSV file's first row names its columns.")
    names: tuple[str, ...] | None = _option(None, "Names for the columns of a CSV file, or for aligned files.")
    skip_lines: int | None = _option(None, "How many lines to pass over at the top of each file.")
    quoting: bool | None = _option(None, "Whether quotes enclose a CSV file's cells, or are plain text.")
    decimal: str | None = _option(None, "A CSV file's decimal mark. The other then separates thousands.", (".", ","))
    field: str | None = _option(None, "The key under which a JSON file holds its rows.")
    text_by: str = _option("line", "What makes a row of plain text.", ("line", "paragraph", "file"))
    keep_blank: bool = _option(False, "Keep blank lines of text, and empty rows of a CSV file.")
    max_row_size: int | str = _option("64MiB", "The largest row to accept.")
    as_text: tuple[str, ...] = ()  # Columns of a CSV file whose cells the caller will type itself.
    shard_size: int | None = None

    def __post_init__(self) -> None:
        for option in dataclasses.fields(ReadOptions):
            value = getattr(self, option.name)
            if "choices" in option.metadata and value != option.default:
                one_of(option.name, value, option.metadata["choices"])
        for name in ("header", "quoting", "keep_blank"):
            one_of(name, getattr(self, name), (True, False, None))
        byte_size("max_row_size", self.max_row_size)
        if self.skip_lines is not None:
            whole_number("skip_lines", self.skip_lines)
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name.removesuffix("-sig"))
            except (LookupError, TypeError):
                raise StreamdsError(f"encoding must be a name such as 'cp1252', not {self.encoding!r}.") from None
        if self.delimiter is not None:
            if not isinstance(self.delimiter, str) or not self.delimiter or set(self.delimiter) & set('"\r\n'):
                raise StreamdsError(f"delimiter must be text without quotes or line ends, not {self.delimiter!r}.")
            spelled = {"tab": "\t", "\\t": "\t", "space": " "}
            object.__setattr__(self, "delimiter", spelled.get(self.delimiter, self.delimiter))
        if self.names is not None:
            names = tuple(distinct_names("names", self.names.split(",") if isinstance(self.names, str) else self.names))
            if "" in names:
                raise StreamdsError(f"names must not be blank, as one is in {self.names!r}.")
            object.__setattr__(self, "names", names or None)

    @property
    def row_limit(self) -> int:
        return byte_size("max_row_size", self.max_row_size)
