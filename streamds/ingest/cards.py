"""Dataset cards: the YAML at the top of a README.md, which lists a repository's subsets and the files of each."""

import glob
import posixpath
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from fsspec.utils import glob_translate

from streamds.errors import StreamdsError, suggest
from streamds.format.features import features_in_card
from streamds.ingest.splits import DEFAULT_SPLIT, check_split_name

CARD_FILES = ("README.md", ".huggingface.yaml")  # The second overrules the first.
DEFAULT_SUBSET = "default"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n]+(.*?)[\r\n]+---[ \t]*(?:[\r\n]|$)", re.DOTALL)
_DESCRIBES_DATA = re.compile(r"""^["']?(configs|dataset_info)["']?\s*:""", re.MULTILINE)
# What a config may tell the readers of ``datasets``: options that have a counterpart here, and those that have none.
_OPTIONS = {"sep": "delimiter", "column_names": "names", "skiprows": "skip_lines"}
_OPTIONS |= {name: name for name in ("delimiter", "names", "field", "encoding")}
_UNKNOWN_OPTIONS = {"filters", "columns", "usecols", "nrows", "comment", "quotechar", "escapechar", "sample_by"}
# No wildcard matches these files, or a folder whose name begins with two underscores.
_NO_DATA = re.compile(r"(^|/)(README\.md|config\.json|dataset_(infos?|dict)\.json|dummy_data\.zip)$")
_SPECIAL_FOLDER = re.compile(r"(?<![^/])__[^/]*/")


@dataclass(frozen=True)
class Subset:
    """What a card says of one subset, which it calls a config. Paths are relative to the card's folder."""

    name: str = DEFAULT_SUBSET
    known: tuple[str, ...] = (DEFAULT_SUBSET,)  # The names of all subsets of the card.
    folder: str = ""  # Where its files lie, with a slash at the end.
    patterns: dict[str, list[str]] = field(default_factory=dict)  # By split. Empty if the files' names are to tell.
    features: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # Fields of ``ReadOptions``.

    def folders(self) -> list[str]:
        """Folders that hold all of its files between them, so that a large repository need not be listed whole."""
        tops = sorted({f"{fixed_folder(pattern)}/".lstrip("/") for pattern in self._globs()})
        return [top.rstrip("/") for top in tops if not any(top != other and top.startswith(other) for other in tops)]

    def select(self, names: Collection[str]) -> list[str]:
        """Those of ``names`` that belong to the subset."""
        # A folder that ``save_to_disk`` wrote is known by files that no wildcard matches.
        own = [name for name in names if name.startswith(self.folder) and _NO_DATA.search(name) and not self.patterns]
        return matching(self._globs(), names) + [name for name in own if not name.endswith(".zip")]

    def _globs(self) -> list[str]:
        return [pattern for listed in self.patterns.values() for pattern in listed] or [f"{self.folder}**"]


def fixed_folder(pattern: str) -> str:
    """The folder above a pattern's first wildcard."""
    return "/".join(takewhile(lambda part: not glob.has_magic(part), pattern.split("/")[:-1]))


def matching(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """The names that match, each once, in the order of the patterns."""
    found: list[str] = []
    for pattern in patterns:
        if glob.has_magic(pattern):
            found += [
                name
                for name in filter(re.compile(glob_translate(pattern)).match, names)
                if len(_SPECIAL_FOLDER.findall(name)) <= len(_SPECIAL_FOLDER.findall(pattern))
                and (_NO_DATA.search(pattern) or not _NO_DATA.search(name))
            ]
        elif pattern in names:
            found.append(pattern)
    return list(dict.fromkeys(found))


def read_card(read: Callable[[str], str], present: Collection[str], subset: str | None, place: str) -> Subset | None:
    """The chosen subset of the card among the files ``present`` in a folder. None if no card describes the data."""
    texts = [read(name) for name in CARD_FILES if name in present]
    if CARD_FILES[0] in present:
        front = _FRONT_MATTER.match(texts[0])
        texts[0] = front[1] if front else ""
    if not (texts := list(filter(_DESCRIBES_DATA.search, texts))):
        return None
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # A card of a thousand subsets takes seconds without C.
    try:
        card = {key: value for text in texts for key, value in yaml.load(text, loader).items()}
        return _choose(_as_list(card.get("configs")), _as_list(card.get("dataset_info")), subset, place)
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise StreamdsError(
            f"The dataset card of {place} cannot be read: {reason}. Mend its README.md, or name the files by a glob."
        ) from None


def _as_list(value: object) -> list[dict[str, object]]:
    entries = value if isinstance(value, list) else [value] if value else []
    mappings = [entry for entry in entries if isinstance(entry, dict)]
    if len(mappings) < len(entries):
        raise ValueError("configs and dataset_info must be lists of mappings")
    return mappings


def _choose(listed: list[dict[str, object]], infos: list[dict[str, object]], name: str | None, place: str) -> Subset:
    configs = {str(config["config_name"]): config for config in listed} or {DEFAULT_SUBSET: {}}
    features = {str(info.get("config_name", DEFAULT_SUBSET)): info.get("features") for info in infos}
    if name is None:
        defaults = [n for n in configs if len(configs) == 1 or n == DEFAULT_SUBSET or configs[n].get("default")]
        if not defaults and len(features) == 1:
            defaults = list(features.keys() & configs.keys())
        if len(defaults) != 1:
            raise StreamdsError(
                f"{place} has several subsets, and no one default. Choose one with subset=. " + suggest("", configs)
            )
        name = defaults[0]
    if name not in configs:
        raise StreamdsError(f"{place} has no subset {name!r}. {suggest(name, configs)}")
    config = configs[name]
    if unknown := sorted(_UNKNOWN_OPTIONS & config.keys()):
        raise ValueError(f"it sets {unknown[0]}, which changes the rows and which only Hugging Face datasets applies")
    options = {ours: config[theirs] for theirs, ours in _OPTIONS.items() if theirs in config}
    if "header" in config or "names" in options:  # As in pandas, names mean that there is no header.
        options["header"] = config.get("header") is not None
    folder = f"{posixpath.normpath(str(config.get('data_dir') or '.'))}/".removeprefix("./")
    return Subset(
        name,
        tuple(configs),
        folder,
        _patterns(config.get("data_files"), folder),
        features_in_card(config.get("features") or features.get(name)),
        options,
    )


def _patterns(data_files: object, folder: str) -> dict[str, list[str]]:
    """``data_files`` is a glob, a list of globs, or a list of splits that each have a glob or a list of them."""
    entries = data_files if isinstance(data_files, list) else [data_files] if data_files else []
    patterns: dict[str, list[str]] = {}
    for entry in entries:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else (DEFAULT_SPLIT, entry)
        for path in map(str, paths if isinstance(paths, list) else [paths]):
            pattern = posixpath.normpath(posixpath.join(folder, path))
            if "://" in path or pattern.startswith(("/", "../")):
                raise ValueError("it lists files outside its folder")
            glob_translate(pattern)  # Raises for a pattern that is not valid, such as "**.csv".
            patterns.setdefault(check_split_name(str(split)), []).append(pattern)
    return patterns
