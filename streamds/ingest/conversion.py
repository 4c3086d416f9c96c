"""The state of one conversion, from its first row to its commit."""

import contextlib
import json
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import pyarrow as pa
import xxhash
from fsspec import available_protocols

from streamds.arguments import one_of
from streamds.errors import StreamdsError, notice
from streamds.format import Contents, Destination, Shard
from streamds.format.intents import INTENTS
from streamds.format.schema import plain_schema
from streamds.format.upkeep import JOURNAL, remove_unneeded
from streamds.ingest.column_changes import Labels, extend_labels
from streamds.ingest.files import is_local, reading, replacing, size_if_present
from streamds.ingest.readers.base import BadRow
from streamds.ingest.settings import MODES, Mode, Settings
from streamds.ingest.splits import DEFAULT_SPLIT, check_split_name
from streamds.storage import Store, filesystem, redact
from streamds.storage.faults import Interrupted
from streamds.storage.filesystems import as_options, as_url, scheme_of


@dataclass
class Summary:
    """What a conversion did, and what it assumed."""

    version: int = 0
    changed: bool = False
    seconds: float = 0
    splits: list[str] = field(default_factory=list)  # Those that the source went to.
    rows_written: int = 0
    rows_rejected: int = 0
    bytes_read: int = 0
    files_converted: int = 0
    files_unchanged: int = 0
    files_removed: int = 0
    pieces_resumed: int = 0
    notes: list[str] = field(default_factory=list)


class BadRowMet(StreamdsError):
    """A conversion with no file for rejects has met a bad row."""


class Conversion:
    """One change to a dataset. ``convert_files`` and ``RowWriter`` add shards to it, and ``commit`` publishes them.

    As a context manager, it takes back what it wrote if the input turns out to be bad.
    """

    def __init__(
        self,
        dest: object,
        mode: str,
        settings: Settings,
        *,
        subset: str | None = None,
        rejects: object = None,
        storage_options: dict[str, object] | None = None,
        progress: bool | None = None,
    ) -> None:
        self._started = time.monotonic()
        self.dest = as_url(dest, "dest")
        self.mode: Mode = one_of("mode", mode, MODES)
        self.subset = subset
        self.rejects = None if rejects is None else as_url(rejects, "rejects")
        self.settings, self.progress, self._storage_options = settings, progress, as_options(storage_options)
        self.store = Store(self.dest, storage_options=self.options_for(self.dest))
        if not self.store.can_list:
            raise StreamdsError(
                f"{self.store.url} is on the web, which is read-only. Convert to a folder and upload that."
            )
        self.fs, root = filesystem(self.dest, self.options_for(self.dest))
        if is_local(self.fs) and os.path.isfile(root):
            raise StreamdsError(f"{root} is a file, but a dataset is a folder. Is the destination missing or first?")
        made = (f"{root}/{INTENTS}", f"{root}/shards", root)
        folders = [f"{root}/{JOURNAL}", *(path for path in made if not os.path.exists(path))]
        self._new_folders = folders if is_local(self.fs) else []
        self.destination = Destination(self.store, "overwrite" if mode == "sync" else mode)
        self._check_rejects()
        self.summary = Summary()
        self.changes: dict[str, Contents] = {}  # What each split is to hold or, in an append, to gain.
        self.removed: set[str] = set()  # Splits that go, unless they have a change.
        self.counts: Counter[str] = Counter()  # Sentences with "{}" for the number.
        self.columns: dict[str, None] = {}  # Those seen in the source.
        self.written: set[str] = set()  # Shards, whether or not they end up in the dataset.
        self.journal_keys: set[str] = set()
        self.shuffled_rows = xxhash.xxh3_128()  # Of those from Python, as they came. The rerun of an append has it too.
        self.resumable = False  # Whether a next run could use the shards, should this one be interrupted.
        self._input_is_good = False
        self._old: dict[str, Contents | None] = {}
        self._first_rejected = ""
        self.label_names = self._known_labels()

    def options_for(self, url: str) -> dict[str, object]:
        """Options may be nested by scheme. Flat ones are a remote destination's, and go to no other kind of store."""
        options, scheme, dest_scheme = self._storage_options, scheme_of(url), scheme_of(self.dest)
        if "::" not in scheme and options and options.keys() <= set(available_protocols()):
            return as_options(options.get(scheme))
        return options if scheme.endswith(dest_scheme) else {}

    def refresh(self) -> None:
        """Take in what other writers have committed since this conversion was set up."""
        self.destination.refresh()
        self._old.clear()
        self.label_names = self._known_labels()

    def old(self, split: str) -> Contents | None:
        """What the split holds now, if that is to be built upon."""
        if split not in self._old:
            self._old[split] = self.destination.contents(split) if self.mode in ("append", "sync") else None
        return self._old[split]

    @property
    def default_split(self) -> str:
        """Where ``open`` would look."""
        splits = self.destination.splits
        return splits[0] if self.mode == "append" and len(splits) == 1 else DEFAULT_SPLIT

    def claim(self, splits: Iterable[str], chosen: bool) -> None:
        """Begin these splits. Unless the user has ``chosen`` them, they are the whole of an overwritten dataset."""
        names = list(map(check_split_name, splits))
        self.destination.check(names)
        if self.mode == "overwrite" and not chosen:
            self.removed |= set(self.destination.splits)
        self.changes |= {name: Contents([]) for name in names}
        self.summary.splits += names

    def add(self, split: str, shards: list[Shard], unit: str | None = None) -> None:
        """Put new shards at the end of a split. Shards that come from files are marked with their ``unit``."""
        self.changes[split].shards.extend(shard if unit is None else shard | {"unit": unit} for shard in shards)
        self.summary.rows_written += sum(shard["rows"] for shard in shards)

    def describe_empty(self, split: str, source: pa.Schema) -> None:
        """Give a split that has no rows the columns that its source would have filled."""
        asked = self.settings.column_changes
        self.columns.update(dict.fromkeys(source.names))
        types = asked.renamed({column.name: column.type for column in plain_schema(source)})
        self.changes[split].schema = pa.schema({name: asked.types.get(name, kind) for name, kind in types.items()})

    def adopt_labels(self, own: Labels, split: str) -> None:
        """Take over a source's class names, after those that its split has, unless the user has given some."""
        asked, old = self.settings.column_changes, self.old(split)
        for column, names in asked.renamed(own).items():
            if not asked.labels.get(column):
                extend_labels(self.label_names, column, [*(old.label_names.get(column, ()) if old else ()), *names])

    def reject(self, row: BadRow, where: str, /, **facts: object) -> None:
        """Set a bad row aside with ``facts`` on its place, or raise if there is no file for rejects."""
        if self.rejects is None:
            hint = "To set bad rows aside and go on, name a file for them with rejects=."
            raise BadRowMet(f"{where}: {row.reason}\n{hint}")
        line = json.dumps(facts | {"reason": row.reason, "text": row.text}, ensure_ascii=False)
        self._rejected.write(line.encode(errors="backslashreplace") + b"\n")
        self._first_rejected = self._first_rejected or f"{where}: {row.reason}"
        self.summary.rows_rejected += 1

    def commit(self) -> Summary:
        summary = self.summary
        if self.rejects is not None:
            with replacing(self.rejects, self.options_for(self.rejects)) as file:
                self._rejected.seek(0)
                file.writelines(self._rejected)
        if summary.rows_rejected and not summary.rows_written and not summary.files_unchanged:
            raise StreamdsError(f"All {summary.rows_rejected:,} rows are bad. The first is {self._first_rejected}")
        if self.columns:
            self.settings.column_changes.check_found(list(self.columns))
        changes: dict[str, Contents | None] = dict.fromkeys(sorted(self.removed - set(self.changes)))
        summary.notes += [f"The split {split!r} was removed, as the source has nothing for it." for split in changes]
        for split, change in self.changes.items():
            labels = change.label_names | {name: names for name, names in self.label_names.items() if names}
            changes[split] = replace(change, label_names=labels)
        before, self._input_is_good = self.destination.version, True
        is_hashed = self.settings.shuffle is not None and not summary.files_converted
        rows_hash = self.shuffled_rows.hexdigest() if is_hashed else None
        summary.version = self.destination.commit(changes, self._finish, rows_hash)
        summary.changed = summary.version != before
        if self.destination.was_rerun:
            summary.rows_written = 0
            notice("An earlier run of this append was stopped after it had committed, so no rows are added again.")
        summary.notes += [text.replace("{}", f"{count:,}", 1) for text, count in self.counts.items() if count]
        if summary.rows_rejected:
            summary.notes.append(f"Bad rows set aside: {summary.rows_rejected:,}, in {redact(str(self.rejects))}")
        summary.seconds = time.monotonic() - self._started
        return summary

    def __enter__(self) -> "Conversion":
        self._rejected = tempfile.SpooledTemporaryFile(1 << 20)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._rejected.close()
        bad_input = isinstance(error, StreamdsError) and not (isinstance(error, Interrupted) or self._input_is_good)
        if error is not None and (bad_input or not self.resumable):
            self._tidy()

    def _known_labels(self) -> dict[str, list[str]]:
        """The class names to start from: the user's, and else those that the dataset has."""
        asked = self.settings.column_changes.labels
        known: dict[str, list[str]] = {}
        for split in self.destination.splits:
            # Another split's names are taken up too, so that a number means one class throughout the dataset.
            if self.mode == "append" or (asked and self.mode != "overwrite"):
                contents = self.old(split) or self.destination.contents(split)
                for name, names in contents.label_names.items() if contents else ():
                    if (self.mode == "append" or name in asked) and len(names) > len(known.get(name, ())):
                        known[name] = list(names)
        return known | {name: names or known.get(name, []) for name, names in asked.items()}

    def _check_rejects(self) -> None:
        """Each run replaces that file, so a slip in its name must not cost the user another, such as the source."""
        if self.rejects is None:
            return
        fs, path = filesystem(self.rejects, self.options_for(self.rejects))
        with reading(self.rejects, fs, "written"):
            start = fs.cat_file(path, start=0, end=4096) if size_if_present(fs, path) else None
        if start is not None and not re.match(rb'\{"(file|split)": .*"reason": ', start):
            raise StreamdsError(f"{redact(self.rejects)} exists and holds no bad rows. Name a new file for them.")

    def _finish(self) -> None:
        if not self.destination.was_rerun:
            self.written -= {shard["name"] for change in self.changes.values() for shard in change.shards}
        self._tidy()

    def _tidy(self) -> None:
        """Remove this run's notes, and those of its shards that no version needs: equal shards share a name."""
        with contextlib.suppress(StreamdsError):  # Whatever is left harms nobody, and gc removes it.
            if self.journal_keys:
                notes = (note.name for note in self.store.list(JOURNAL))
                self.store.delete(name for name in notes if name.partition("-")[0] in self.journal_keys)
            remove_unneeded(self.store, self.written)
        for folder in self._new_folders:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
