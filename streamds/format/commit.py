"""Making shards part of a dataset. Readers see nothing until the last step, which creates one file exclusively."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from xxhash import xxh3_128_hexdigest

from streamds.arguments import is_name, one_of
from streamds.columns.packing import packer
from streamds.errors import StreamdsError, notice
from streamds.format.documents import LEDGER, require, seal, unseal, untrusted
from streamds.format.index import Contents, SplitEntry, describe_split
from streamds.format.shards import Shard
from streamds.format.versions import Index, encode_index, newest_index, version_name, write_pointer
from streamds.storage import AlreadyExists, Missing, Store

_ATTEMPTS = 100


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
        return Contents(shards, checked.label_names, dict(ledger["metadata"]), checked.schema)


class Destination:
    """A dataset about to change, or to come into being.

    ``create`` refuses splits that exist, ``append`` adds to them and ``overwrite`` replaces them. Other splits stay.

    >>> Destination(Store("memory://commit-example"), "overwrite").commit({"train": Contents([])})
    1
    """

    def __init__(self, store: Store, mode: str = "create") -> None:
        self._store, self._mode = store, one_of("mode", mode, ("create", "append", "overwrite"))
        self._base = self._newest()

    @property
    def version(self) -> int:
        return self._base.version

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self._base.entries)

    def check(self, splits: Iterable[str]) -> None:
        """Refuse now what ``commit`` would refuse after all the work."""
        for split in splits:
            if not split or not is_name(split):
                raise StreamdsError(f"A split's name must be text that is not empty, not {split!r}.")
            if self._mode == "create" and split in self._base.entries:
                raise AlreadyExists(
                    f"{self._store.url} already has a split {split!r}. Choose a mode: append adds rows, overwrite "
                    "replaces them, and sync converts the source files that changed."
                )

    def contents(self, split: str) -> Contents | None:
        return read_contents(self._store, self._base, split) if split in self._base.entries else None

    def write_number(self, split: str) -> int:
        """The origin that rows with no source file get. An overwrite counts from 0 again."""
        return self._writes(self._base, split)

    def commit(self, changes: Mapping[str, Contents | None]) -> int:
        """The version that holds these changes. None removes a split. For ``append``, pass only what is new."""
        self.check(changes)
        self._check_present([shard for contents in changes.values() if contents for shard in contents.shards])
        # A remote store tells its own repeated write from a rival's by the bytes, so equal appends must differ.
        mark = {"nonce": os.urandom(8)} if self._mode == "append" and not self._store.is_local else {}
        for _ in range(_ATTEMPTS):
            # Read afresh even at first: after a long conversion, the number next to the base may be used and cleaned.
            newest = self._newest()
            entries = dict(newest.entries)
            for split, contents in changes.items():
                if self._mode != "append" and _differ(entries.get(split), self._base.entries.get(split)):
                    raise AlreadyExists(
                        f"Another writer changed the split {split!r} of {self._store.url} meanwhile, so this write "
                        "was left out. Run it again if it is still wanted."
                    )
                if contents is None:
                    entries.pop(split, None)
                else:
                    entries[split] = self._entry(newest, split, contents)
            version = newest.version + (_differ(entries, newest.entries) or not newest.version)
            try:
                if version > newest.version:
                    self._store.write(version_name(version), encode_index(version, entries, **mark), exclusive=True)
            except AlreadyExists:
                continue
            self._base = Index(version, entries, self._store.locate(version_name(version)))
            try:
                write_pointer(self._store, version)
            except StreamdsError as error:  # To fail now would invite a second append of the same rows.
                notice(f"Version {version} is committed and can be read, but its pointer was not updated: {error}")
            return version
        raise StreamdsError(f"Other writers kept changing {self._store.url}, so this write was left out. Try again.")

    def _check_present(self, shards: Sequence[Shard]) -> None:
        present = {entry.name for entry in self._store.list("shards")} if shards else set()
        for shard in shards:
            if shard["name"] not in present:
                raise Missing(
                    f"{self._store.locate(shard['name'])} was removed before this write could be committed, perhaps "
                    "by `streamds gc`. Convert again, with the mode overwrite if it is part of the dataset already."
                )

    def _newest(self) -> Index:
        return newest_index(self._store) or Index(0, {}, self._store.url)

    def _writes(self, index: Index, split: str) -> int:
        with untrusted(index.where):
            return int(index.entries[split]["writes"]) if self._mode == "append" and split in index.entries else 0

    def _entry(self, newest: Index, split: str, contents: Contents) -> SplitEntry:
        """Writes the split's ledger, and returns its entry."""
        number = self._writes(newest, split)
        contents = replace(contents, shards=[_numbered(shard, number) for shard in contents.shards])
        _check_labels(contents.label_names)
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
        return Contents([*old.shards, *new.shards], labels, metadata, old.schema or new.schema)


def _differ(first: object, second: object) -> bool:
    return packer()(first) != packer()(second)  # Not !=, since a sum can be NaN.


def _numbered(shard: Shard, number: int) -> Shard:
    segments = [[number if origin is None else origin, first, count] for origin, first, count in shard["segments"]]
    return shard | {"segments": segments}


def _check_labels(label_names: Mapping[str, Sequence[str]]) -> None:
    for column, names in label_names.items():
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise StreamdsError(f"The label names of {column!r} must be a list of texts, not {str(names)[:80]}.")
