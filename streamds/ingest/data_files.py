"""Which files of a source are data, and in which split. Opening, converting and indexing all ask here.

A source is read only if it has one reading. What plainly only accompanies the data is named in a note.
"""

import glob
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from streamds.errors import StreamdsError, suggest
from streamds.format.features import class_names, other_features
from streamds.ingest.ambiguity import Checks
from streamds.ingest.cards import Subset, matching
from streamds.ingest.files import SourceFile
from streamds.ingest.finding import FoundFiles, find_files
from streamds.ingest.readers.base import Details, Unit, grouped
from streamds.ingest.readers.formats import format_by_name
from streamds.ingest.readers.layouts import find_units, some
from streamds.ingest.readers.options import ReadOptions
from streamds.ingest.splits import ALL, DEFAULT_SPLIT, assign_splits, contradicts_folder, hub_splits, sharded_splits
from streamds.storage import Retry, redact


@dataclass(frozen=True)
class DataFiles:
    """The data of a source."""

    units: list[Unit]  # In order, each with its split. A card may put one file into several splits.
    root: str  # The URL of the folder from which they are named. On the Hub it holds the commit.
    commit: str | None  # Of a repository of the Hub.
    notes: list[str]  # What was left out or assumed, for the user.

    @property
    def splits(self) -> dict[str, list[Unit]]:
        return grouped(self.units, lambda unit: unit.split)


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
    syncing: bool = False,
) -> DataFiles:
    """The data in files, globs, brace patterns, folders or repositories. A file whose suffix tells is not opened.

    Args:
        options_for: Gives the storage options for a URL.
        subset: A config of the dataset card.
        split: The one split to take, or "all" for everything as one. Files that are named one by one, or that are all
            of one split, get this split whatever their names say.
        default_split: For files of which nothing says a split.
        only: A format. In a folder or a glob, files with another suffix than its own are passed over.
        output: A path that is being written, and is no data.
        syncing: Whether files may have been removed on purpose.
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
    checks = Checks(found.url, units, reading)
    if card:
        units = _described(units if card.patterns else _as_on_the_hub(units, card, notes, checks, found, split), card)
    elif split == ALL or (split and found.named):
        units = [replace(unit, split=split) for unit in units]
    else:
        units = _by_their_names(units, found, split or default_split, checks)
    if split is not None:
        units = _selected(units, split, found)
    data = DataFiles(units, found.url, found.commit, notes)
    for members in data.splits.values() if not found.named else ():
        checks.no_copies(members)
        if split != ALL:
            checks.one_format(members)
        if found.is_folder:  # With a glob, the user has said which files belong together.
            checks.no_gaps(members, counted_only=syncing)
            if split != ALL and not (card and card.patterns):
                checks.one_table(members)
            if split != ALL and not card:
                checks.one_subset(members)
    return data


def _selected(units: list[Unit], split: str, found: FoundFiles) -> list[Unit]:
    splits = grouped(units, lambda unit: unit.split)
    if split in splits and split != ALL:
        return splits[split]
    # A lone split may take another name, but a folder of evaluation files never becomes training data by it.
    if split != ALL and (len(splits) > 1 or (found.is_folder and split == DEFAULT_SPLIT)):
        raise StreamdsError(
            f'{redact(found.url)} has no split {split!r}. {suggest(split, splits)} split="{ALL}" takes everything.'
        )
    return list({unit.name: replace(unit, split=split) for unit in units}.values())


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


def _as_on_the_hub(
    units: list[Unit], card: Subset, notes: list[str], checks: Checks, found: FoundFiles, asked: str | None
) -> list[Unit]:
    """The splits that ``datasets`` finds where a card lists no files."""
    if all(unit.format == "media" or unit.split for unit in units):
        return _by_their_names(units, found, DEFAULT_SPLIT, checks)  # Their folders tell splits from classes.
    names = [unit.files[0].name.removeprefix(card.folder) for unit in units]
    splits = hub_splits(names)
    outside = {unit.name: name for unit, name in zip(units, names, strict=True) if not splits[name]}
    # A file that is like those of a split may well be data. Beside what push_to_hub wrote, it is left over from before.
    if outside and not sharded_splits(names) and (alike := checks.like_the_rest(outside)):
        if asked != ALL:
            groups = grouped(units, lambda unit: "+".join(splits[unit.files[0].name.removeprefix(card.folder)]))
            checks.refuse("only some of its files name a split", {k or "no split": own for k, own in groups.items()})
        splits |= {outside[name]: [ALL] for name in alike}
    if strays := [name for name in names if not splits[name]]:
        notes.append(f"Passed over, as in none of the splits: {some(strays)}. Name such a file to read it.")
    return [replace(unit, split=split) for unit, name in zip(units, names, strict=True) for split in splits[name]]


def _by_their_names(units: list[Unit], found: FoundFiles, default: str, checks: Checks) -> list[Unit]:
    """The splits of files that no card describes."""
    if odd := [unit.name for unit in units if not unit.split and contradicts_folder(unit.name)]:
        folders = grouped(units, lambda unit: posixpath.dirname(unit.name) or ".")
        checks.refuse(f"the name of {odd[0]} says one split, and its folder another", folders)
    named = assign_splits([unit.name for unit in units])
    units = [replace(unit, split=unit.split or named[unit.name] or "") for unit in units]
    splits = grouped(units, lambda unit: unit.split)
    if "" in splits and len(splits) > 1:
        # The files of a glob or of a partitioned table belong together, so the word "train" sets none apart.
        is_whole = not found.is_folder or all("constants" in unit.details for unit in units)
        if not found.named and not (is_whole and splits.keys() == {"", DEFAULT_SPLIT}):
            checks.one_format(units)
            checks.refuse("only some of its files name a split", {name or "no split": splits[name] for name in splits})
        default = DEFAULT_SPLIT
    return [replace(unit, split=unit.split or default) for unit in units]


def _described(units: list[Unit], card: Subset) -> list[Unit]:
    """The units with the card's features and reading options."""
    details: Details = {"options": card.options} if card.options else {}
    if labels := class_names(card.features):
        details["labels"] = labels
    if features := other_features(card.features):
        details["features"] = features
    return [unit if unit.format == "media" else replace(unit, details=unit.details | details) for unit in units]
