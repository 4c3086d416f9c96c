"""Folders of images, audio or video. A file's bytes are kept as they are, so nothing is decoded or loses quality."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from streamds.columns.values import ABSENT, decode_values
from streamds.errors import StreamdsError
from streamds.ingest.decoding import whole_text
from streamds.ingest.files import SourceFile, with_archives, without_compression
from streamds.ingest.readers.base import Report, Unit, WholeFiles, choose_readings, file_groups, grouped, reader_for
from streamds.ingest.readers.formats import MEDIA, format_by_name
from streamds.ingest.splits import DEFAULT_SPLIT, split_of, without_split_word


def media_units(files: dict[str, SourceFile]) -> list[Unit]:
    """Takes media out of ``files``, with their captions and the metadata files that list them."""
    media = [file for file in files.values() if format_by_name(file) in MEDIA]
    captions = {name: files[name] for name in map(_caption_name, media) if name in files}
    listings = {posixpath.dirname(name): file for name, file in files.items() if _is_listing(file)}
    folders = grouped(media, lambda file: posixpath.dirname(file.name))
    splits, classes = _splits_and_classes(folders)
    names = sorted(set(filter(None, classes.values())))
    units: list[Unit] = []
    described: dict[str, list[str]] = defaultdict(list)
    for folder, group in folders.items():
        above = sorted((top for top in listings if is_under(folder, top)), key=len)[-1:]
        for number, part in enumerate(file_groups(group)):
            extras = {name: captions[name] for name in map(_caption_name, part) if name in captions}
            members = (*part, *extras.values(), *map(listings.__getitem__, above))
            units.append(unit := Unit(posixpath.join(folder, f"files-{number}"), "media", members, splits[folder]))
            if classes[folder] and len(names) > 1 and not above:
                unit.details.update({"label": names.index(classes[folder]), "classes": names})
            if above and above[0] not in described:
                unit.details["described"] = described[above[0]]
        for top in above:
            described[top] += [file.name for file in group]
    for name in {file.name for unit in units for file in unit.files}:
        del files[name]
    return units


def is_under(folder: str, top: str) -> bool:
    return not top or f"{folder}/".startswith(f"{top}/")


def _is_listing(file: SourceFile) -> bool:
    return posixpath.basename(without_compression(file.name)) in ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def _caption_name(file: SourceFile) -> str:
    return posixpath.splitext(file.name)[0] + ".txt"


def _holds_splits(level: dict[str, str | None], has_classes_below: bool) -> bool:
    """Whether folders side by side are splits, given the split that each one's name points to.

    "train", "bullet_train" and "test_tube" can also be classes. So most names must be no more than a split's word and
    a number. Longer ones, such as "seg_train" and "seg_test", count if they differ only in that word or hold classes.
    """
    named = [name for name, split in level.items() if split]
    rests = [without_split_word(name) for name in named]
    alike = has_classes_below or (len(set(rests)) == 1 and len({level[name] for name in named}) > 1)
    return 2 * (len(named) if alike or len(level) == 1 else rests.count("")) > len(level)


def _splits_and_classes(folders: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The split and the class of each folder."""
    paths = {folder: folder.split("/") if folder else [] for folder in folders}
    splits = dict.fromkeys(paths, DEFAULT_SPLIT if any(split_of(f"{folder}/") for folder in paths) else "")
    for depth in range(max(map(len, paths.values()), default=0)):
        level = {path[depth]: split_of(f"{path[depth]}/") for path in paths.values() if len(path) > depth}
        has_classes_below = any(len(path) > depth + 1 for path in paths.values())
        if _holds_splits(level, has_classes_below):
            for folder, path in paths.items():
                name = path.pop(depth) if len(path) > depth else ""
                splits[folder] = level.get(name) or name
            break
    shared = len(posixpath.commonprefix([path for path in paths.values() if path]))
    return splits, {folder: "/".join(path[shared:]) for folder, path in paths.items()}


class MediaFiles(WholeFiles):
    """The unit has its media first, then their captions, then the metadata file that lists them, if there is one."""

    def inspect(self) -> None:
        if "classes" in self.unit.details:
            self.findings["labels"] = {"label": self.unit.details["classes"]}

    def rows(self, report: Report) -> Iterator[tuple[int, dict[str, object], int]]:
        details, last = self.unit.details, self.unit.files[-1]
        listed = self._listed(last) if _is_listing(last) else None
        if listed and "described" in details:
            for name in sorted(listed.keys() - set(details["described"])):
                report.reject(len(self.unit.files), f"it has a row for {name}, which is not there.")
        captions = {}
        for file, archive in with_archives(file for file in self.unit.files if format_by_name(file) == "text"):
            data = file.read(self.options.row_limit, archive)
            captions[file.name] = whole_text(data, self.options.encoding, file.url).rstrip("\r\n")
        for file, archive in with_archives(file for file in self.unit.files if format_by_name(file) in MEDIA):
            (place,) = report.advance(1)
            data = file.read(self.options.row_limit, archive)
            row: dict[str, object] = {str(format_by_name(file)): data, "file": file.name}
            if _caption_name(file) in captions:
                row["text"] = captions[_caption_name(file)]
            if "label" in details:
                row["label"] = details["label"]
            if not data:
                report.reject(place, "it is empty.")
            elif listed is None:
                yield place, row, len(data)
            elif file.name not in listed:
                report.reject(place, f"{last.name} has no row for it.")
            else:
                for fields in listed[file.name]:  # Such as one for each of an image's captions.
                    yield place, row | {f"{key}_2" if key in row else key: fields[key] for key in fields}, len(data)

    def _listed(self, listing: SourceFile) -> dict[str, list[dict[str, object]]]:
        """The rows of a metadata file that describe this unit's files. Other files that it names have none."""
        unit = Unit(listing.name, str(format_by_name(listing)), (listing,))
        reader = reader_for(unit, replace(self.options, as_text=(*self.options.as_text, "file_name")), {})
        reader.inspect()
        choose_readings([reader.findings])
        wanted, report = {file.name for file in self.unit.files}, Report(strict=False)
        found: dict[str, list[dict[str, object]]] = {}
        for rows in reader.rows_in(None, report):
            columns = {name: decode_values(column) for name, column in rows.columns.items()}
            if "file_name" not in columns:
                raise StreamdsError(f"{listing.url} needs a column 'file_name' to say which file each row describes.")
            for index, relative in enumerate(columns.pop("file_name")):
                name = posixpath.normpath(posixpath.join(posixpath.dirname(listing.name), str(relative)))
                found.setdefault(name, [])
                if name in wanted:
                    fields = {key: cells[index] for key, cells in columns.items() if cells[index] is not ABSENT}
                    found[name].append(fields)
        if report.bad_rows:
            raise StreamdsError(f"{reader.locate(report.bad_rows[0].place)}: {report.bad_rows[0].reason}")
        return found
