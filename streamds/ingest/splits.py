"""Which split a file belongs to, going by its name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from streamds.errors import StreamdsError

DEFAULT_SPLIT = "train"
ALL = "all"  # Asks for all files as one split, as it does in Hugging Face datasets.

_WORDS = {
    "train": ("train", "training", "trainset"),
    "validation": ("validation", "valid", "val", "dev", "devset"),
    "test": ("test", "testing", "testset", "eval", "evaluation"),
}
_SPLITS = {word: split for split, words in _WORDS.items() for word in words}
_HOLDOUT = re.compile(r"\bh[eo]ld ?out(s|set)?\b")
_NUMBERING = re.compile(r"[-_. ]*\d+-of-\d+.*|([-_. ]*(part|shard|chunk)?[-_. ]*\d+)+$", re.IGNORECASE)
_SUFFIXES = re.compile(r"(\.[a-z][a-z0-9]*)?(\.(gz|gzip|zstd?|bz2|xz|lz4))?$", re.IGNORECASE)

# The patterns of Hugging Face datasets. It knows fewer words, in lower case only, and any name in a sharded layout.
_SHARD = r"([^/]*)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*"
_HUB_WORDS = {split: "|".join(word for word in words if not word.endswith("set")) for split, words in _WORDS.items()}
_HUB_PATTERNS = (r"(^|[-._ 0-9/])(WORDS)([-._ 0-9][^/]*)?/", r"(^|[-._ 0-9/])(WORDS)[-._ 0-9][^/]*$")


def split_of(name: str) -> str | None:
    """The split that a relative path names, if any. A folder's word outranks the file's.

    >>> split_of("data/dev-00001.jsonl"), split_of("test/train_wheels.csv"), split_of("contest.csv")
    ('validation', 'test', None)
    """
    folder, file = posixpath.split(name)
    return _in_folders(folder) or _in_words(file)


def contradicts_folder(name: str) -> bool:
    """As "training/test.jsonl" does."""
    return _in_words(posixpath.basename(name)) not in (None, split_of(name))


def assign_splits(names: Sequence[str]) -> dict[str, str | None]:
    """``split_of`` for the files of one source. Unlike evaluation sets, as in dev_matched and dev_hard, stay apart."""
    if sharded := sharded_splits(names):
        return {name: sharded.get(name) for name in names}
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
    held = [name for name in names if not splits[name] and _HOLDOUT.search(" ".join(_words(name)))]
    if len(held) < len(names):  # The word sets files apart from others, but says neither "validation" nor "test".
        splits |= dict.fromkeys(held, "holdout")
    # Beside train-00000-of-00001.parquet, any other word in that place is a split too.
    shards = {name: match for name in splits if (match := re.fullmatch(f"(.*/|){_SHARD}", name))}
    folders = {match[1] for match in shards.values() if match[2] == DEFAULT_SPLIT}
    return splits | {name: match[2] for name, match in shards.items() if match[1] in folders and not splits[name]}


def sharded_splits(names: Sequence[str]) -> dict[str, str]:
    """The splits of the files that are named as ``push_to_hub`` names them: data/SPLIT-00000-of-00001.parquet."""
    matches = (re.fullmatch(f"data/{_SHARD}", name) for name in names)
    return {match[0]: match[1] for match in matches if match and re.fullmatch(r"\w+(\.\w+)*", match[1])}


def hub_splits(names: Sequence[str]) -> dict[str, list[str]]:
    """The splits of each file as Hugging Face datasets finds them: by the sharded layout, folders, or else files.

    >>> hub_splits(["train/a.csv", "test.csv"])
    {'train/a.csv': ['train'], 'test.csv': []}
    """
    if sharded := sharded_splits(names):
        return {name: [sharded[name]] if name in sharded else [] for name in names}
    for pattern in _HUB_PATTERNS:
        searches = {split: re.compile(pattern.replace("WORDS", words)).search for split, words in _HUB_WORDS.items()}
        splits = {name: [split for split, search in searches.items() if search(name)] for name in names}
        if any(splits.values()):
            return splits
    return {name: [DEFAULT_SPLIT] for name in names}


def without_split_word(name: str) -> str:
    """The other words of a name: "seg" for "seg_train", and "" for "train2017"."""
    return " ".join(word for word in _words(name) if word not in _SPLITS)


def check_split_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise StreamdsError(f'A split\'s name must be text such as "train", not {name!r}.')
    return name


def _in_folders(folder: str) -> str | None:
    return next(filter(None, map(_in_words, reversed(folder.split("/")))), None)


def _in_words(text: str) -> str | None:
    found = {_SPLITS[word] for word in _words(text) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
