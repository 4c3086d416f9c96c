"""Which files of a source are data, and in which split. Opening, converting and indexing all ask here.

A file becomes rows only if the layout says that it is data. Whatever else is there is named in a note.
"""

import glob
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from streamds.errors import StreamdsError
from streamds.format.features import class_names, other_features
from streamds.ingest.cards import Subset, matching
from streamds.ingest.files import SourceFile, without_compression
from streamds.ingest.finding import FoundFiles, find_files
from streamds.ingest.readers.base import Details, Unit
from streamds.ingest.readers.formats import format_by_name, is_under
from streamds.ingest.readers.layouts import brief_list, find_units, some
from streamds.ingest.readers.options import ReadOptions
from streamds.ingest.splits import DEFAULT_SPLIT, assign_splits, hub_splits, sharded_splits, split_of
from streamds.storage import Retry, redact

_NUMBERED = re.compile(r"(.*\D)(\d+)-of-(\d+)")
# Among equally common formats, ``datasets`` takes the last of these.
_PREFERRED = ("csv", "json", "arrow", "parquet")


@dataclass(frozen=True)
class DataFiles:
    """The data of a source."""

    units: list[Unit]  # In order, each with its split. A card may put one file into several splits.
    root: str  # The URL of the folder from which they are named. On the Hub it holds the commit.
    subset: str | None  # None if the source is neither a repository of the Hub nor has a card.
    subsets: tuple[str, ...]
    commit: str | None  # Of a repository of the Hub.
    notes: list[str]  # What was left out or assumed, for the user.

    @property
    def splits(self) -> dict[str, list[Unit]]:
        splits: dict[str, list[Unit]] = {}
        for unit in self.units:
            splits.setdefault(unit.split, []).append(unit)
        return splits


def find_data(
    sources: Sequence[str],
    options_for: Callable[[str], dict[str, object] | None],
    *,
    subset: str | None = None,
    retry: Retry | None = None,
    reading: ReadOptions | None = None,
    split: str | None = None,
    default_split: str = DEFAULT_SPLIT,
    only: str | None = None,
    output: str | None = None,
) -> DataFiles:
    """The data in files, globs, brace patterns, folders or repositories. A file whose suffix tells is not opened.

    Args:
        options_for: Gives the storage options for a URL.
        subset: A config of the dataset card.
        split: The split that gets all the data. By default the card or the names of the files say.
        default_split: For files of which nothing says a split.
        only: A format. In a folder or a glob, files with another suffix than its own are passed over.
        output: A path that is being written, and is no data.
    """
    found = find_files(sources, options_for, output, subset, retry)
    files, reading = found.files, reading or ReadOptions()
    if only and not found.named:
        files = [file for file in files if format_by_name(file) == only]
        if not files:
            raise StreamdsError(f"{redact(sources[0])} has no {only.title()} files. For other formats, use convert.")
    card = found.subset
    if card and card.patterns:
        units, notes = _listed_in_card(files, card, found, reading)
    else:
        units, notes = find_units(files, reading, named=found.named)
        if card:
            units = _as_on_the_hub(units, card, notes)
        elif split is None:
            units = _by_their_names(units, found.is_folder, default_split, notes)
    if card:
        units = _described(units if reading.format else _in_one_format(units, notes), card, notes)
    if split is not None:
        if card and len(merged := list(dict.fromkeys(unit.split for unit in units))) > 1:
            notes.append(f"The source's splits {some(merged)} all went to {split}. Name no split to keep them apart.")
        units = list({unit.name: replace(unit, split=split) for unit in units}.values())
    data = DataFiles(units, found.url, card.name if card else None, card.known if card else (), found.commit, notes)
    for name, members in data.splits.items():
        notes += _doubts(name, members, whole=found.is_folder, listed=bool(card and card.patterns) or bool(split))
    return data


def _listed_in_card(
    files: list[SourceFile], card: Subset, found: FoundFiles, reading: ReadOptions
) -> tuple[list[Unit], list[str]]:
    """The units of each split that the card lists. A copy of a repository may lack whole splits."""
    stored = defaultdict(list)  # A pattern names a zip archive, not its members.
    for file in files:
        stored[file.path[len(found.root) :].lstrip("/")].append(file)
    units, notes = [], []
    for split, patterns in card.patterns.items():
        if not (names := matching(patterns, stored)):
            notes.append(f"No file matches {some(patterns)}, so the card's split {split} is left out.")
            continue
        if lost := [pattern for pattern in patterns if not glob.has_magic(pattern) and pattern not in stored]:
            raise StreamdsError(f"The card of {redact(found.url)} lists {lost[0]}, which is missing.")
        own, passed = find_units([file for name in names for file in stored[name]], reading, listed=True)
        units += [replace(unit, split=split) for unit in own]
        notes += passed
    return units, notes


def _as_on_the_hub(units: list[Unit], card: Subset, notes: list[str]) -> list[Unit]:
    """The splits that ``datasets`` finds where a card lists no files."""
    if all(unit.format == "media" or unit.split for unit in units):
        return _by_their_names(units, True, DEFAULT_SPLIT, notes)  # Their folders tell splits from classes.
    names = [unit.files[0].name.removeprefix(card.folder) for unit in units]
    splits = hub_splits(names)
    _note_strays([name for name in names if not splits[name]], notes)
    return [replace(unit, split=split) for unit, name in zip(units, names, strict=True) for split in splits[name]]


def _by_their_names(units: list[Unit], is_folder: bool, default: str, notes: list[str]) -> list[Unit]:
    """The splits of files that no card describes."""
    names = [unit.name for unit in units]
    sharded = sharded_splits(names)
    named = sharded or assign_splits(names)
    units = [replace(unit, split=unit.split or named.get(unit.name) or "") for unit in units]
    strays = [unit for unit in units if not unit.split]
    placed = [unit for unit in units if unit.split]
    if not strays or not placed:
        return [replace(unit, split=unit.split or default) for unit in units]
    if is_folder and (sharded or _is_laid_out_in_splits(placed, strays)):
        _note_strays([unit.name for unit in strays], notes)
        return placed
    notes.append(f"{brief_list([unit.name for unit in strays])}: names no split, so it went to {default}")
    return [replace(unit, split=unit.split or default) for unit in units]


def _is_laid_out_in_splits(placed: list[Unit], strays: list[Unit]) -> bool:
    """Whether the files that name a split are the dataset, so that extra.csv beside train.csv is no part of it.

    A word such as "train" also turns up by chance: in one name among many, in a document's title, as the value of a
    partition, or in one corner of a collection.
    """
    if not any(unit.split == DEFAULT_SPLIT for unit in placed) or len(strays) > 10 * len(placed):
        return False
    if any(unit.format in ("text files", "media") or "constants" in unit.details for unit in strays):
        return False
    homes = {"/".join(takewhile(lambda part: not split_of(part), unit.name.split("/"))) for unit in placed}
    elsewhere = [unit for unit in strays if not any(is_under(unit.name, home) for home in homes)]
    return len(elsewhere) <= len(placed)


def _note_strays(names: list[str], notes: list[str]) -> None:
    if names:
        notes.append(f"Passed over, as in none of the splits: {some(names)}. Name such a file to read it.")


def _in_one_format(units: list[Unit], notes: list[str]) -> list[Unit]:
    """As in ``datasets``, the commonest format is the data, and other files accompany it."""

    def kind(unit: Unit) -> str:
        return "json" if unit.format == "jsonl" else unit.format

    counts = Counter(kind(unit) for unit in units for _ in unit.files)
    best = max(counts, key=lambda name: (counts[name], _PREFERRED.index(name) if name in _PREFERRED else -1))
    if others := [unit.name for unit in units if kind(unit) != best]:
        notes.append(f"Passed over, as the data is {best}: {some(others)}")
    return [unit for unit in units if kind(unit) == best]


def _described(units: list[Unit], card: Subset, notes: list[str]) -> list[Unit]:
    """The units with the card's features."""
    if card.ignored:
        notes.append(f"The card sets {some(card.ignored)}, which only Hugging Face datasets applies. Check the rows.")
    details: Details = {}
    if labels := class_names(card.features):
        details["labels"] = labels
    if features := other_features(card.features):
        details["features"] = features
    return [unit if unit.format == "media" else replace(unit, details=unit.details | details) for unit in units]


def _doubts(split: str, units: list[Unit], whole: bool, listed: bool) -> list[str]:
    """Signs that the files of a split are not one whole table. ``listed`` is whether a card or the user chose them."""
    doubts = []
    names = [unit.name for unit in units if len(unit.files) == 1 and format_by_name(unit.files[0])]
    stems = defaultdict(list)
    series = defaultdict(set)
    for name in names:
        stems[re.sub(r"\.[A-Za-z]+$", "", without_compression(name))].append(name)
        if match := _NUMBERED.match(name):
            series[match[1], int(match[3])].add(int(match[2]))
    if twins := next((group for group in stems.values() if len(group) > 1), None):
        doubts.append(f"{some(twins)}: differ only in their suffix, so {split} may hold the same rows twice")
    for (start, count), numbers in series.items():
        if whole and len(numbers) < count:
            doubts.append(f"{start}*: only {len(numbers):,} of the {count:,} files that their names count are there")
    folders = {posixpath.dirname(name) for name in names if split_of(posixpath.basename(name)) and "=" not in name}
    if whole and not listed and len(folders) > 1 and split == DEFAULT_SPLIT:
        doubts.append(f"{split} joins the folders {some(sorted(folders))}. If they are subsets, name just one.")
    return doubts
