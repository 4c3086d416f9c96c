"""The arguments of ``convert`` and ``Writer`` that decide what is written, checked once."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, get_args

import xxhash

from streamds.arguments import one_of, whole_number
from streamds.errors import StreamdsError, suggest
from streamds.format.writer import SIZES, checked_sizes
from streamds.ingest.column_changes import ColumnChanges
from streamds.ingest.readers.options import ReadOptions

Mode = Literal["create", "append", "overwrite", "sync"]
MODES: tuple[Mode, ...] = get_args(Mode)
READING_OPTIONS = {field.name: field for field in dataclasses.fields(ReadOptions) if "help" in field.metadata}


@dataclass(frozen=True)
class Settings:
    """What decides the bytes that are written. Equal settings have equal reprs, in any process."""

    reading: ReadOptions
    column_changes: ColumnChanges
    sizes: dict[str, int]  # The arguments of ``ShardWriter`` that were given.
    shuffle: int | None  # The seed, or None to keep the rows in order.

    @classmethod
    def of(
        cls,
        *,
        columns: object = None,
        rename: object = None,
        types: object = None,
        labels: object = None,
        shuffle: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> "Settings":
        reading = {name: value for name, value in options.items() if name not in SIZES}
        if unknown := sorted(reading.keys() - READING_OPTIONS.keys()):
            known = [*cls.of.__kwdefaults__, *SIZES, "split", "mode", "workers", "rejects", *READING_OPTIONS]  # type: ignore[misc]
            raise StreamdsError(f"There is no option {unknown[0]!r}. {suggest(unknown[0], known)}")
        sizes = checked_sizes(options)
        column_changes = ColumnChanges.of(columns, rename, types, labels)
        found_labels = [name for name, names in column_changes.labels.items() if not names]
        as_text = tuple(map(column_changes.source_name, [*column_changes.types, *found_labels]))
        read = ReadOptions(**reading, as_text=as_text, shard_size=sizes.get("shard_size"))
        seed = whole_number("seed", seed, None)
        return cls(read, column_changes, sizes, seed if one_of("shuffle", shuffle, (False, True)) else None)

    def recipe(self) -> str:
        """A hash of the settings that decide the rows. Sizes are left out, since they change no row.

        Datasets store it, and a sync converts every file again if it differs. So the text that is hashed is spelled
        out, and must stay as it is when a class or a field is renamed.
        """
        read, changes = self.reading, self.column_changes
        text = (
            f"(Options(format={read.format!a}, encoding={read.encoding!a}, delimiter={read.delimiter!a}, "
            f"header={read.header!a}, names={read.names!a}, skip_lines={read.skip_lines!a}, quoting={read.quoting!a}, "
            f"decimal={read.decimal!a}, field={read.field!a}, text_by={read.text_by!a}, "
            f"keep_blank={read.keep_blank!a}, max_row_size={read.max_row_size!a}, as_text={read.as_text!a}, "
            f"shard_size=None), Shaping(columns={changes.columns!a}, rename={changes.rename!a}, "
            f"types={changes.types!a}, labels={changes.labels!a}), {self.shuffle!a})"
        )
        return xxhash.xxh3_128_hexdigest(text.encode())
