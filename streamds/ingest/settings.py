"""Everything that a user can say about a conversion, checked once."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from streamds.arguments import byte_size, one_of, whole_number
from streamds.errors import StreamdsError, suggest
from streamds.ingest.options import Options
from streamds.ingest.shaping import Shaping

MODES = ("create", "append", "overwrite", "sync")
READING_OPTIONS = {field.name: field for field in dataclasses.fields(Options) if "help" in field.metadata}


@dataclass(frozen=True)
class Settings:
    """What decides the bytes that are written. Equal settings have equal reprs, in any process."""

    reading: Options
    shaping: Shaping
    sizes: dict[str, int]  # The arguments of ``ShardWriter`` that were given.
    shuffle: int | None  # The seed.

    @classmethod
    def of(
        cls,
        *,
        columns: Any = None,
        rename: Any = None,
        types: Any = None,
        labels: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        block_size: int | str | None = None,
        block_rows: int | None = None,
        shard_size: int | str | None = None,
        compression_level: int | None = None,
        **reading: Any,
    ) -> "Settings":
        for name in reading.keys() - READING_OPTIONS.keys():
            known = [*cls.of.__kwdefaults__, "split", "mode", "workers", "rejects", *READING_OPTIONS]  # type: ignore[misc]
            raise StreamdsError(f"There is no option {name!r}. {suggest(name, known)}")
        sizes = {}
        for name, size in {"block_size": block_size, "shard_size": shard_size}.items():
            if size is not None:
                sizes[name] = byte_size(name, size)
        for name, number in {"block_rows": block_rows, "compression_level": compression_level}.items():
            if number is not None:
                sizes[name] = whole_number(name, number, 1)
        shaping = Shaping.of(columns, rename, types, labels)
        found_labels = [name for name, names in shaping.labels.items() if not names]
        as_text = tuple(map(shaping.source_name, [*shaping.types, *found_labels]))
        options = Options(**reading, as_text=as_text, shard_size=sizes.get("shard_size"))
        seed = whole_number("seed", seed, None)
        return cls(options, shaping, sizes, seed if one_of("shuffle", shuffle, (False, True)) else None)


def location(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise StreamdsError(f"{name} must be a path or a URL, not {repr(value)[:80]}.")
    return os.fspath(value)
