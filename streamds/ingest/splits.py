"""Which split a file belongs to, going by its name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from streamds.errors import StreamdsError

DEFAULT_SPLIT = "train"

_WORDS = {
    "train": ("train", "training", "trainset"),
    "validation": ("validation", "valid", "val", "dev", "devset"),
    "test": ("test", "testing", "testset", "eval", "evaluation"),
}
_SPLITS = {word: split for split, words in _WORDS.items() for word in words}
_NUMBERING = re.compile(r"[-_. ]*\d+-of-\d+.*|([-_. ]*(part|shard|chunk)?[-_. ]*\d+)+$", re.IGNORECASE)
_SUFFIXES = re.compile(r"(\.[a-z][a-z0-9]*)?(\.(gz|gzip|zstd?|bz2|xz|lz4))?$", re.IGNORECASE)


def split_of(name: str) -> str | None:
    """The split that a relative path names, if any. A folder's word outranks the file's.

    >>> split_of("data/dev-00001.jsonl"), split_of("test/train_wheels.csv"), split_of("contest.csv")
    ('validation', 'test', None)
    """
    folder, file = posixpath.split(name)
    return _in_folders(folder) or _in_words(file)


def assign_splits(names: Iterable[str]) -> dict[str, str | None]:
    """``split_of`` for the files of one source. Unlike evaluation sets, as in dev_matched and dev_hard, stay apart."""
    splits = {name: split_of(name) for name in names}
    stems: dict[str, dict[str, str]] = defaultdict(dict)
    for name, split in splits.items():
        folder, file = posixpath.split(name)
        if split not in (None, DEFAULT_SPLIT) and not _in_folders(folder):
            stem = _SUFFIXES.sub("", file, count=1)
            stems[split][name] = _NUMBERING.sub("", stem if _in_words(stem) else file, count=1).lower()
    for members in stems.values():
        if len(set(members.values())) > 1:
            splits.update(members)
    return splits


def check_split_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise StreamdsError(f'A split\'s name must be text such as "train", not {name!r}.')
    return name


def _in_folders(folder: str) -> str | None:
    return next(filter(None, map(_in_words, reversed(folder.split("/")))), None)


def _in_words(text: str) -> str | None:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    found = {_SPLITS[word] for word in words if word in _SPLITS}
    return found.pop() if len(found) == 1 else None
