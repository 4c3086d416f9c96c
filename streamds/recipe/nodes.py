"""A recipe: the tree of sources, stages and mixtures that a stream stands for."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from streamds.columns.file_map import ReaderLink
from streamds.columns.span import SourceInfo
from streamds.errors import StreamdsError
from streamds.order.selection import Selection
from streamds.recipe.mixture import Mixture
from streamds.recipe.stage import BatchStage, RangeStage, RepeatStage, ShuffleStage, Stage
from streamds.recipe.traits import Traits
from streamds.sources import CountedReader, SplitReader
from streamds.storage.folder import Folder


@dataclass(frozen=True, eq=False)
class Source:
    """A leaf of a recipe: some rows and columns of one stored split."""

    reader: SplitReader
    traits: Traits
    selection: Selection

    def __post_init__(self) -> None:
        # The link lives as long as the recipe, so that it also leads back from the batches of a DataLoader's workers.
        object.__setattr__(self, "_held_link", self._link())

    def _link(self) -> ReaderLink:
        return ReaderLink.of((self.reader.url, self.reader.fingerprint, self.reader.revision), self.reader)

    @classmethod
    def of(cls, reader: SplitReader, columns: tuple[str, ...] | None = None, allow_outside: bool = False) -> "Source":
        """``allow_outside`` lets paths in the rows lead out of the reader's folder."""
        stored = Traits(tuple(reader.schema.names), complete=reader.is_exact)
        stored.require(columns or (), "open")
        names = stored.columns if columns is None else columns
        complete = stored.complete or columns is not None
        label_names = {name: labels for name, labels in reader.label_names.items() if name in names or not complete}
        features = {name: feature for name, feature in reader.features.items() if name in names or not complete}
        if reader.url == "memory":  # Such rows are the program's own, so their paths start from its folder.
            folders = {reader.fingerprint: Folder(os.getcwd(), True)} if allow_outside else {}
        else:
            folder = Folder.around(reader.url, reader.store, allow_outside)
            folders = {reader.url: folder} if folder else {}
        traits = Traits(names, complete, label_names, features=features, folders=folders, holdouts=reader.holdouts)
        return cls(reader, replace(traits, has_ends=reader.has_ends, has_running=bool(reader.running)), Selection())

    def info(self, task: str) -> SourceInfo:
        """What spans know of this source."""
        reader = self.reader
        rows = reader.num_rows if reader.is_exact else None  # An estimate would take a sample.
        return SourceInfo(task, reader.url, reader.fingerprint, reader.file_map, rows, self._link(), reader.running)

    @property
    def counted(self) -> CountedReader:
        """The reader, for a caller that reaches rows by number."""
        assert isinstance(self.reader, CountedReader)
        return self.reader

    @property
    def count(self) -> int:
        return self.selection.count(self.reader.num_rows)

    @property
    def windowed_rows(self) -> range | None:
        """The rows, if they are read in windows. Scattered rows and one small block are read by number instead.

        They are numbered as in the split, or as in the selection's ``subset`` if it has one.
        """
        reader = self.counted
        if reader.shard_blocks.sum() == 1 and reader.shard_sizes[0] <= (1 << 20):  # Part of the order.
            return None
        subset = self.selection.subset
        return self.selection.contiguous(reader.num_rows) if subset is None else range(len(subset))

    @property
    def row_size(self) -> float:
        """Stored uncompressed bytes of an average row, whichever columns are read."""
        return max(int(self.reader.shard_sizes.sum()) / max(self.reader.num_rows, 1), 1.0)


@dataclass(frozen=True, eq=False)
class Step:
    """A stage applied to a node. ``traits`` are those of its output."""

    before: "Node"
    stage: Stage
    traits: Traits


@dataclass(frozen=True, eq=False)
class Mix:
    """Several nodes interleaved, one for each task."""

    parts: tuple["Node", ...]
    mixture: Mixture
    traits: Traits


Node: TypeAlias = Source | Step | Mix


class Recipe(NamedTuple):
    """All that the lower layers know of a stream: its last node, and the epoch at which it begins."""

    node: Node
    epoch: int = 0


def task_path(outer: str, name: str) -> str:
    return f"{outer}/{name}" if outer else name


def walk(node: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """Every node with the name of the task it belongs to, inputs first."""
    if isinstance(node, Step):
        yield from walk(node.before, path)
    elif isinstance(node, Mix):
        for name, part in zip(node.mixture.names, node.parts, strict=True):
            yield from walk(part, task_path(path, name))
    yield path, node


def sources_of(node: Node) -> dict[str, Source]:
    return {path: found for path, found in walk(node) if isinstance(found, Source)}


def stages_of(node: Node) -> list[Stage]:
    return [found.stage for _, found in walk(node) if isinstance(found, Step)]


def batching_of(node: Node) -> BatchStage | None:
    return next((stage for stage in stages_of(node) if isinstance(stage, BatchStage)), None)


def followed_by(node: Node, stages: Iterable[Stage]) -> Node:
    """The recipe with more stages at its end. Each may refuse what comes before it."""
    for stage in stages:
        if batching_of(node) is not None and not isinstance(stage, RangeStage | RepeatStage):
            raise StreamdsError(
                f"{stage.verb} works on rows, so it cannot follow batch. Put it before batch, or give batch a collate=."
            )
        node = Step(node, stage, stage.traits(node.traits))
    return node


def mixture_of(node: Node) -> Mixture | None:
    """The outermost one."""
    while isinstance(node, Step):
        node = node.before
    return node.mixture if isinstance(node, Mix) else None


def is_mixed(node: Node) -> bool:
    return mixture_of(node) is not None


def with_inputs(node: Node, change: Callable[[Node], Node]) -> Node:
    """A copy of the node, with ``change`` applied to each of its direct inputs."""
    if isinstance(node, Step):
        return Step(change(node.before), node.stage, node.traits)
    return replace(node, parts=tuple(map(change, node.parts))) if isinstance(node, Mix) else replace(node)


def with_sources(node: Node, change: Callable[[str, Source], Source], path: str = "") -> Node:
    """The recipe with each source replaced by ``change(task, source)``."""
    if isinstance(node, Source):
        return change(path, node)
    if isinstance(node, Step):
        return replace(node, before=with_sources(node.before, change, path))
    named = zip(node.mixture.names, node.parts, strict=True)
    return replace(node, parts=tuple(with_sources(part, change, task_path(path, name)) for name, part in named))


def without_shuffles(node: Node) -> Node:
    """A recipe of the same rows, whose first need not wait for a buffer to fill. A shuffle that selects rows stays."""
    if isinstance(node, Step) and isinstance(node.stage, ShuffleStage):
        return without_shuffles(node.before)
    is_range = isinstance(node, Step) and isinstance(node.stage, RangeStage)
    return node if is_range else with_inputs(node, without_shuffles)


def revisions_of(node: Node) -> list[int]:
    """The revision of each line that ``describe`` gives."""
    return [
        (
            found.reader if isinstance(found, Source) else found.stage if isinstance(found, Step) else found.mixture
        ).revision
        for _, found in walk(node)
    ]


def describe(node: Node) -> list[list[object]]:
    """The recipe as JSON: task, verb and arguments of each stage. It leaves out which data the sources hold."""
    described: list[list[object]] = []
    for path, found in walk(node):
        if isinstance(found, Source):
            described.append([path, "open", {"rows": found.selection.describe()}])
        elif isinstance(found, Step):
            described.append([path, found.stage.verb, dict(found.stage.arguments())])
        else:
            described.append([path, "mix", found.mixture.arguments()])
    return described
