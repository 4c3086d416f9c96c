"""Files that could be read in two ways. Each check passes, or raises an error with the line that opens each group."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from streamds.concurrency.ordered import in_threads
from streamds.errors import StreamdsError
from streamds.ingest.cards import matching
from streamds.ingest.files import without_compression
from streamds.ingest.readers.base import Unit, grouped, reader_for
from streamds.ingest.readers.formats import SUFFIXES, family_of
from streamds.ingest.readers.layouts import some
from streamds.ingest.readers.options import ReadOptions
from streamds.ingest.splits import ALL, DEFAULT_SPLIT, split_of
from streamds.storage import redact
from streamds.storage.faults import Interrupted

Groups = Mapping[str, Sequence[Unit]]  # By what sets each apart.

# What the names of a file, of its copies and of its first shard differ in: a.jsonl, a (1).csv, a-000-of-008.parquet.
_VARIATION = re.compile(
    r"(([-_.]0+)?-of-\d+[^/]*|[-_.](0+|small|tiny|mini|sample|subset|old|backup|copy|shuffled)| \(\d+\)| (- )?copy)?"
    rf"({'|'.join(map(re.escape, SUFFIXES))})?(\.zip)?$",
    re.IGNORECASE,
)
# What the names in one series differ in: numbers, hashes and the values of partitions.
_SERIAL = re.compile(r"=[^/]*|[0-9a-f-]{8,}|\d+")
_NUMBERED = re.compile(r"(.*?)(\d+)(?:-of-(\d+)[^/]*|(?:\.[A-Za-z]\w*)+)")
_BEFORE_DATE = re.compile(r"(\d|=|month|week|day|hour)[-_./]?$", re.IGNORECASE)  # As "2024-" is in 2024-01.csv.
_PROBED = 8  # The first rows of so many series are compared.


def _folder(unit: Unit) -> str:
    """The same for all folders of a series."""
    return _SERIAL.sub("", posixpath.dirname(unit.name))


def _ending(unit: Unit) -> str:
    return posixpath.basename(unit.files[0].path).partition(".")[2]


class Checks:
    """Checks on the ``units`` of one source, whose names are relative to the URL ``root``."""

    def __init__(self, root: str, units: Sequence[Unit], options: ReadOptions) -> None:
        self._root, self._units, self._options = redact(root).rstrip("/"), units, options

    def refuse(self, problem: str, groups: Groups, can_join: bool = True) -> NoReturn:
        lines = [f'sds.open("{self._url_of(units)}")  # {label}' for label, units in list(groups.items())[:12]]
        if len(groups) > len(lines):
            lines.append(f"and {len(groups) - len(lines):,} more")
        if can_join:
            lines.append(f'sds.open("{self._root}", split="{ALL}")  # everything, as one split')
        first = "Unpack the archive, and choose" if any(unit.files[0].member for unit in self._units) else "Choose"
        choices = "".join(f"\n    {line}" for line in lines)
        raise StreamdsError(f"{self._root} can be read in several ways: {problem}. {first} the files:{choices}")

    def no_copies(self, units: Sequence[Unit]) -> None:
        """Names may not differ only in their suffix, as a.jsonl and a.jsonl.gz, or as train.jsonl and train/."""
        by_stem: dict[str, dict[str, list[Unit]]] = defaultdict(lambda: defaultdict(list))
        for unit in units:
            file = unit.files[0]
            path = f"{file.path}/{file.member}" if file.member else file.path
            # A picture or a document may be there in two kinds, so only their folders count.
            if unit.format not in ("media", "text files", "aligned"):
                by_stem[_VARIATION.sub("", without_compression(path), count=1)][path].append(unit)
            while "/" in (path := posixpath.dirname(path)).strip("/"):
                by_stem[_VARIATION.sub("", path, count=1) if path.endswith(".zip") else path][path].append(unit)
        for paths in by_stem.values():
            if len(paths) > 1:
                # Where the copies differ in their endings, each ending is a whole set of the files.
                sets = grouped(self._units, _ending)
                groups = {posixpath.basename(path): own for path, own in paths.items()}
                if len({_ending(own[0]) for own in groups.values()}) == len(groups):
                    groups = {name: sets[_ending(own[0])] for name, own in groups.items()}
                self.refuse(f"{some(groups)} seem to be copies, of which one should go", groups, can_join=False)

    def no_gaps(self, units: Sequence[Unit], counted_only: bool) -> None:
        """A series is whole if it has as many files as its names count or, if it starts at 0 or 1, no hole."""
        series = defaultdict(list)
        for unit in units:
            if (match := _NUMBERED.fullmatch(unit.name)) and (match[3] or family_of(unit.format) != "text"):
                series[match[1], int(match[3] or 0)].append(match[2])
        for (start, stated), digits in series.items():
            numbers, first = set(map(int, digits)), min(digits, key=int)
            count = stated or max(numbers) - int(first) + 1
            # Years, dates and catalogue numbers have holes too, but they start elsewhere or are mostly holes.
            is_first = re.fullmatch(r"0+|00+1", first) or (int(first) == 1 and not _BEFORE_DATE.search(start))
            is_series = stated or (not counted_only and is_first and count <= 2 * len(numbers))
            if is_series and len(numbers) < count:
                raise StreamdsError(
                    f"{self._root} has only {len(numbers):,} of the {count:,} files of the series {start}*. Copy the "
                    f'others too, or read just these: sds.open("{self._root}/{start}*")'
                )

    def one_format(self, units: Sequence[Unit]) -> None:
        """Tables side by side may differ in format. In a folder for each format, they are likely the same rows."""
        formats = grouped(units, lambda unit: family_of(unit.format))
        are_tables = formats.keys() <= {"json", "csv", "parquet", "arrow"}
        if len(formats) > 1 and not (are_tables and len(set(map(_folder, units))) == 1):
            parts = {name: self._tables(own) or {"": own} for name, own in formats.items()}
            groups = {f"{name} {columns}".strip(): own for name in parts for columns, own in parts[name].items()}
            self.refuse("its files are of several formats", groups)

    def one_table(self, units: Sequence[Unit]) -> None:
        if tables := self._tables(units):
            self.refuse("its files have unlike columns", tables)

    def one_subset(self, units: Sequence[Unit]) -> None:
        """Folders that each have their own training file, as en/train.csv and fr/train.csv, may be subsets."""
        own = [unit for unit in units if split_of(posixpath.basename(unit.name)) == DEFAULT_SPLIT]
        if len(folders := grouped(own, _folder)) > 1:
            beside = grouped(self._units, _folder)
            self.refuse("several folders have a training file", {name or ".": beside[name] for name in folders})

    def like_the_rest(self, names: Collection[str]) -> list[str]:
        """Those of the named units that have the format and the columns of one that is not named."""
        formats = grouped(self._units, lambda unit: family_of(unit.format)).values()
        tables = [table for own in formats for table in self._tables(own).values() or [own]]
        mixed = (table for table in tables if any(unit.name not in names for unit in table))
        return [unit.name for table in mixed for unit in table if unit.name in names]

    def _tables(self, units: Sequence[Unit]) -> Groups:
        """The files by their columns, if these differ. One file stands for its series, and a few series for all."""
        series = list(grouped(units, lambda unit: _SERIAL.sub("", unit.name)).values())
        sample = [*series[: -1 : len(series) // _PROBED + 1], series[-1]]
        return self._by_columns(series) if len(series) > 1 and len(self._by_columns(sample)) > 1 else {}

    def _by_columns(self, series: list[list[Unit]]) -> Groups:
        """A column sets a file apart if all its first rows have it, and none of another file's."""
        found = list(in_threads(self._first_columns, [units[0] for units in series], _PROBED))
        shared = {name for columns in found for name in columns if all(name in other for other in found if other)}
        groups: dict[frozenset[str], tuple[str, list[Unit]]] = {}
        for columns, units in zip(found, series, strict=True):
            if columns:
                own = frozenset(name for name, always in columns.items() if always and name not in shared)
                groups.setdefault(own, (", ".join(columns)[:200], []))[1].extend(units)
        return dict(groups.values())

    def _first_columns(self, unit: Unit) -> dict[str, bool]:
        try:
            return reader_for(unit, self._options, {}).first_columns()
        except Interrupted:
            raise
        except StreamdsError:  # Reading the file meets this again, in its turn.
            return {}

    def _url_of(self, units: Sequence[Unit]) -> str:
        """The name of a file or a folder, or else a glob or braces, that takes in just these of the units."""
        names = sorted({file.name for unit in units for file in unit.files})
        every = {file.name for unit in self._units for file in unit.files}
        start = os.path.commonprefix(names)  # noqa: RUF071
        reversed_ends = [posixpath.basename(name[len(start) :])[::-1] for name in names]
        end = os.path.commonprefix(reversed_ends)[::-1]  # noqa: RUF071
        folder = start[: start.rfind("/") + 1]
        for pattern in (start, f"{folder}**", f"{start}*{end}", f"{folder}**/*{end}"):
            with suppress(ValueError):  # A name may itself look like a faulty glob.
                if sorted(matching([pattern], every)) == names:
                    return f"{self._root}/{pattern}".removesuffix("/**")
        return f"{self._root}/{{{','.join(names[:50])}{',...' * (len(names) > 50)}}}"
