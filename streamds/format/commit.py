"""Making shards part of a dataset. Readers see nothing until the last step, which creates one file exclusively."""

import contextlib
import os
import random
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from xxhash import xxh3_128_hexdigest

from streamds.arguments import one_of
from streamds.columns.packing import packer
from streamds.errors import StreamdsError, notice
from streamds.format.documents import LEDGER, require, seal, unseal, untrusted
from streamds.format.index import Contents, SplitEntry, describe_split
from streamds.format.intents import INTENTS, Intent, read_intents, write_intent
from streamds.format.shards import Shard
from streamds.format.versions import Index, encode_index, newest_index, version_name, write_pointer
from streamds.storage import AlreadyExists, Missing, Store

_ATTEMPTS = 100
_FEW_FILES = 16  # Asking for so many is quicker than listing all.
_FINISHING_SECONDS = 3.0  # An append whose intent outlives its commit by this long was stopped.
_jitter = random.SystemRandom()  # The global generator is the user's.


def ledger_name(entry: SplitEntry) -> str:
    require(type(entry["ledger"]) is bytes and len(entry["ledger"]) == 16, "a ledger's digest is false")
    return f"ledgers/{entry['ledger'].hex()}.ledger"


def read_contents(store: Store, index: Index, split: str) -> Contents:
    """A split with the records of its shards. They are in its ledger, a file that only writers need."""
    checked = index.split(split)
    with untrusted(index.where):
        name = ledger_name(index.entries[split])
    data = store.read(name, limit=LEDGER.size, check=lambda data: xxh3_128_hexdigest(data) in name)
    with untrusted(store.locate(name)):
        ledger = unseal(data, LEDGER)
        shards = [shard | {"schema": ledger["schemas"][shard["schema"]]} for shard in ledger["shards"]]
        require([shard["name"] for shard in shards] == checked.names(), "it lists other shards than the index does")
        metadata = dict(ledger["metadata"])
        return Contents(shards, dict(checked.label_names), metadata, checked.schema, checked.features, checked.holdouts)


class Destination:
    """A dataset about to change, or to come into being.

    ``create`` refuses splits that exist, ``append`` adds to them and ``overwrite`` replaces them. Other splits stay.
    Where a rival has made the very same change, as another rank of a job does, there is nothing to refuse.

    >>> Destination(Store("memory://commit-example"), "overwrite").commit({"train": Contents([])})
    1
    """

    def __init__(self, store: Store, mode: str = "create") -> None:
        self._store, self._mode = store, one_of("mode", mode, ("create", "append", "overwrite"))
        self._base = self._newest()
        self.was_rerun = False  # Whether the last commit found its rows appended already, by a run that was stopped.
        self.may_repeat = False  # If set, ``create`` refuses a split only once it is known to hold other rows.
        if store.url.startswith(("s3://", "s3a://")):
            self._require_exclusive_writes()

    @property
    def version(self) -> int:
        return self._base.version

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self._base.entries)

    def refresh(self) -> None:
        """Build on the version that is the newest now."""
        self._base = self._newest()

    def check(self, splits: Iterable[str]) -> None:
        """Refuse now what ``commit`` would refuse after all the work."""
        for split in splits:
            if self._mode == "create" and split in self._base.entries and not self.may_repeat:
                raise self._taken(split)

    def contents(self, split: str) -> Contents | None:
        while split in self._base.entries:
            try:
                return read_contents(self._store, self._base, split)
            except Missing:  # An append can build on any version, should gc have taken this one's ledger.
                if self._mode != "append" or (newest := self._newest()).version == self.version:
                    raise
                self._base = newest
        return None

    def write_number(self, split: str) -> int:
        """The origin that rows with no source file get. An overwrite counts from 0 again."""
        return self._writes(self._base, split)

    def commit(
        self,
        changes: Mapping[str, Contents | None],
        finish: Callable[[], object] = lambda: None,
        rows_hash: str | None = None,
    ) -> int:
        """The version that holds these changes. None removes a split. For ``append``, pass only what is new.

        ``finish`` is the caller's last work on the store. An append counts as stopped until that is done, and a rerun
        of a stopped append adds nothing. A rerun is known by its shards or, if it has one, by its ``rows_hash``.
        """
        self.check(changes)
        added = {split: [shard["name"] for shard in each.shards] for split, each in changes.items() if each}
        earlier = read_intents(self._store, "commit")
        same = {
            name: each
            for name, each in earlier.items()
            if {split: names for split, (_, names) in each.appended.items()} == added
            or (rows_hash and each.rows_hash == rows_hash)
        }
        self.was_rerun = self._mode == "append" and any(map(self._was_stopped_after_landing, same, same.values()))
        own = None
        if self.was_rerun:
            self.refresh()
        else:
            own = self._create_version(changes, added, rows_hash)
        try:
            write_pointer(self._store, self.version)
        except StreamdsError as error:  # To fail now would invite a second append of the same rows.
            notice(f"Version {self.version} is committed and can be read, but its pointer was not updated: {error}")
        finish()
        spent = {name: each for name, each in earlier.items() if each.version <= self.version}
        self._withdraw(*(name for name, each in spent.items() if name in same or not each.appended), own)
        return self.version

    def _was_stopped_after_landing(self, name: str, intent: Intent) -> bool:
        if not intent.has_landed(self._newest()):
            return False
        # An equal append that is still running withdraws its intent at once, and then both are meant.
        deadline = time.monotonic() + _FINISHING_SECONDS
        while self._store.exists(name):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.05)
        return False

    def _create_version(
        self, changes: Mapping[str, Contents | None], added: dict[str, list[str]], rows_hash: str | None
    ) -> str | None:
        """Makes the base a version that has the changes. Returns the name of the intent, if one was written."""
        # A remote store tells its own repeated write from a rival's by the bytes, so equal appends must differ.
        mark = {"nonce": os.urandom(8)} if self._mode == "append" and not self._store.is_local else {}
        for attempt in range(_ATTEMPTS):
            time.sleep(_jitter.uniform(0, 0.01 * attempt))
            newest = self._newest()
            try:
                entries = self._entries(newest, changes)
            except Missing:
                if self._newest().version > newest.version:  # A rival has committed, and gc has taken the old ledger.
                    continue
                raise
            files = {name for names in added.values() for name in names}
            if newest.version and not _differ(entries, newest.entries):
                self._check_present(files)
                self._base = newest
                return None
            version, appended = newest.version + 1, {}
            if self._mode == "append" and not all(map(_is_from_files, filter(None, changes.values()))):
                appended = {s: [len(newest.split(s).rows) if s in newest.entries else 0, added[s]] for s in added}
            files.update(ledger_name(entries[split]) for split in added)
            intent = write_intent(self._store, "commit", Intent(sorted(files), version, appended, rows_hash))
            may_have_landed = False
            try:
                self._check_present(files)
                may_have_landed = True
                self._store.write(version_name(version), encode_index(version, entries, **mark), exclusive=True)
            except AlreadyExists:
                self._withdraw(intent)
                continue
            except BaseException:
                if not (appended and may_have_landed):
                    self._withdraw(intent)
                raise
            self._base = Index(version, entries, self._store.locate(version_name(version)))
            return intent
        raise StreamdsError(f"Other writers kept changing {self._store.url}, so this write was left out. Try again.")

    def _entries(self, newest: Index, changes: Mapping[str, Contents | None]) -> dict[str, SplitEntry]:
        entries = dict(newest.entries)
        for split, contents in changes.items():
            if contents is None:
                entries.pop(split, None)
            else:
                entries[split] = self._entry(newest, split, contents)
            present = newest.entries.get(split)
            if self._mode == "append" or not _differ(present, entries.get(split)):
                continue
            if _differ(present, self._base.entries.get(split)):
                raise AlreadyExists(
                    f"Another writer changed the split {split!r} of {self._store.url} meanwhile, so this write "
                    "was left out. Run it again if it is still wanted."
                )
            if self._mode == "create" and present:
                raise self._taken(split)
        return entries

    def _taken(self, split: str) -> AlreadyExists:
        return AlreadyExists(
            f"{self._store.url} already has a split {split!r}. Choose a mode: append adds rows, overwrite replaces "
            "them, and sync converts the source files that changed."
        )

    def _withdraw(self, *intents: str | None) -> None:
        with contextlib.suppress(StreamdsError):  # The commit's outcome is settled, and must be the one reported.
            self._store.delete(filter(None, intents))

    def _check_present(self, files: set[str]) -> None:
        """Intents are read first, since a clean-up deletes its own only after the files that it names."""
        doomed = {name for intent in read_intents(self._store, "remove").values() for name in intent.files}
        if len(files) <= _FEW_FILES:
            present = set(filter(self._store.exists, files))
        else:
            present = {entry.name for folder in ("shards", "ledgers") for entry in self._store.list(folder)}
        if gone := files - (present - doomed):
            raise Missing(
                f"{self._store.locate(max(gone))} was removed before this write could be committed, perhaps by "
                "`streamds gc`. Let that finish, or run it again if it was stopped. Then convert again, with the mode "
                "overwrite if the file is part of the dataset already."
            )

    def _require_exclusive_writes(self) -> None:
        """Some S3 services have none, which would otherwise show only after all the work."""
        name = f"{INTENTS}/{os.urandom(16).hex()}.partial"
        try:
            self._store.write(name, b"probe", exclusive=True)
        except StreamdsError as error:
            if "HTTP 501" not in str(error):
                raise
            raise StreamdsError(
                f"The service at {self._store.url} does not support conditional writes (HTTP 501), without which a "
                "commit could replace another. Convert to a folder and copy that there; reading works."
            ) from None
        self._withdraw(name)

    def _newest(self) -> Index:
        return newest_index(self._store) or Index(0, {}, self._store.url)

    def _writes(self, index: Index, split: str) -> int:
        with untrusted(index.where):
            return int(index.entries[split]["writes"]) if self._mode == "append" and split in index.entries else 0

    def _entry(self, newest: Index, split: str, contents: Contents) -> SplitEntry:
        """Writes the split's ledger, and returns its entry."""
        number = self._writes(newest, split)
        contents = replace(contents, shards=[_numbered(shard, number) for shard in contents.shards])
        for column, names in contents.label_names.items():
            if not all(isinstance(name, str) for name in names):
                raise StreamdsError(f"The label names of {column!r} must be a list of texts, not {str(names)[:80]}.")
        if self._mode == "append" and split in newest.entries:
            contents = self._appended(read_contents(self._store, newest, split), contents)
        origins = [origin for shard in contents.shards for origin, _, _ in shard["segments"]]
        writes = max([number, *(origin + 1 for origin in origins if isinstance(origin, int))])
        schemas = {schema: place for place, schema in enumerate({shard["schema"]: 0 for shard in contents.shards})}
        records = [{**shard, "schema": schemas[shard["schema"]]} for shard in contents.shards]
        document = {"shards": records, "schemas": list(schemas), "metadata": dict(contents.metadata)}
        ledger = seal(document, LEDGER, f"The list of shards and sources of the split {split!r}")
        with untrusted(f"A shard's record for {self._store.url}"):
            entry = describe_split(contents) | {"writes": writes, "ledger": bytes.fromhex(xxh3_128_hexdigest(ledger))}
        kept = newest.entries.get(split, {})
        if contents.shards and all(kept.get(key) == entry.get(key) for key in ("ledger", "labels", "writes")):
            return kept  # An earlier release may have given the same shards other types, and its states rely on them.
        Index(0, {split: entry}, f"The new index of {self._store.url}").split(split)  # Never commit the unreadable.
        self._store.write(ledger_name(entry), ledger)
        return entry

    def _appended(self, old: Contents, new: Contents) -> Contents:
        stored = {(shard.get("unit"), shard["name"]) for shard in old.shards}
        if new.shards and _is_from_files(new) and stored >= {(each["unit"], each["name"]) for each in new.shards}:
            return old  # Another node has appended these very files.
        labels = dict(old.label_names)
        for column, names in new.label_names.items():
            kept = labels.get(column, ())
            if any(ours != theirs for ours, theirs in zip(kept, names, strict=False)):
                raise StreamdsError(
                    f"The labels of {column!r} in {self._store.url} are {list(kept)[:10]}, but the new rows' are "
                    f"{list(names)[:10]}, so the numbers would change their meaning. Give the same names in that order."
                )
            labels[column] = max(kept, names, key=len)
        metadata = dict(old.metadata)
        for key, value in new.metadata.items():
            both_maps = isinstance(value, dict) and isinstance(metadata.get(key), dict)
            metadata[key] = metadata[key] | value if both_maps else value
        features = {**old.features, **new.features}
        holdouts = (old if old.shards else new).holdouts  # An append moves no row to another side.
        return Contents([*old.shards, *new.shards], labels, metadata, old.schema or new.schema, features, holdouts)


def _is_from_files(contents: Contents) -> bool:
    """A dataset knows the files that it has, so appending them again adds nothing, with no help from an intent."""
    return all("unit" in shard for shard in contents.shards)


def _differ(first: object, second: object) -> bool:
    return packer()(first) != packer()(second)  # Not !=, since a sum can be NaN.


def _numbered(shard: Shard, number: int) -> Shard:
    segments = [[number if origin is None else origin, first, count] for origin, first, count in shard["segments"]]
    return shard | {"segments": segments}
