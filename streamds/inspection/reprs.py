"""What datasets, streams and loaders say of themselves. It comes from the index and the recipe: no row is read."""

from collections.abc import Iterator, Mapping

from streamds.arguments import describe_size
from streamds.display.terminal import count, type_name
from streamds.inspection.page import Field, Fields, Note, Page, PageBlock, Table
from streamds.order.selection import Permutation
from streamds.recipe.indexing import indexed_source
from streamds.recipe.nodes import Mix, Node, Recipe, Source, Step, batching_of, walk
from streamds.recipe.stage import RowStage
from streamds.recipe.trace import shortened
from streamds.storage import redact
from streamds.tables.scan import stored_column

_MOST_LISTED = 30
_DEFAULTS = {"side": "right", "multiple_of": 1, "too_long": "error", "by": "rows", "until": "all"}
_DEFAULTS |= {"schedule_by": "batches"}
_INTERNAL = ("tasks", "measured", "pad_id", "end_id", "start", "group_rows", "group_tokens", "splits_text", "fn_kwargs")


def describe_stream(recipe: Recipe) -> Page:
    node, epoch = recipe
    source, facts = indexed_source(node), steps(node)
    if source is not None:
        title = f"Dataset of {count(source.count, 'row')}"
        if len(source.reader.splits) > 1:
            facts.append(("splits", ", ".join(list(source.reader.splits)[:_MOST_LISTED])))
    else:
        title = "Stream of batches" if batching_of(node) else "Stream of rows"
    blocks: list[PageBlock] = [Fields(facts)]
    if batching_of(node) is None:
        blocks += _columns(node)
    return Page(f"{title}, at epoch {epoch}" if epoch else title, blocks)


def _columns(node: Node) -> Iterator[PageBlock]:
    traits, rows = node.traits, []
    for name in traits.columns[:_MOST_LISTED]:
        labels = traits.label_names.get(name, ())
        if len(labels) > _MOST_LISTED:
            labels = (*labels[:_MOST_LISTED], "...")
        rows.append([name, _type_of(node, name), ", ".join(labels)])
    shown = 3 if traits.label_names else 2
    if rows:
        yield Table(["column", "type", "labels"][:shown], [row[:shown] for row in rows])
    if len(traits.columns) > len(rows):
        yield Note(f"... and {len(traits.columns) - len(rows):,} more")
    if not traits.complete:
        yield Note("A function may add or change columns." if traits.columns else "Only the rows show their columns.")


def _type_of(node: Node, name: str) -> str:
    if stored := stored_column(node, name):
        return type_name(stored[0].reader.schema.field(stored[1]).type)
    if isinstance(node, Mix):
        kinds = {_type_of(part, name) for part in node.parts if name in part.traits.columns} or {"string"}
        return kinds.pop() if len(kinds) == 1 else "any"
    if isinstance(node, Step):
        if isinstance(node.stage, RowStage):
            if made := node.stage.type_of(name):
                return made
            name = node.stage.origin_of(name) or name
        if node.traits.tokens is not None and name in node.traits.tokens.inputs:
            return "token ids"
        if name in node.before.traits.columns:
            return _type_of(node.before, name)
    return "computed"


def steps(node: Node) -> list[Field]:
    """The sources and stages in order, each as its verb and its arguments."""
    listed: list[Field] = []
    for path, found in walk(node):
        if isinstance(found, Source):
            verb, words = "data", describe_source(found)
        elif isinstance(found, Mix):
            verb, words = "mix", ", ".join(found.mixture.names)
            words += f"; {given}" if (given := _keywords(found.mixture.arguments())) else ""
        else:
            first, keywords = found.stage.describe()
            verb, words = found.stage.verb, ", ".join(filter(None, [*first, _keywords(keywords)]))
        if path:
            listed += [("task", path)] if isinstance(found, Source) else []
            verb = f"  {verb}"
        listed.append((verb, redact(words)))
    return listed


def describe_source(source: Source) -> str:
    reader = source.reader
    if not reader.is_exact:
        return f"{reader.url}, split {reader.split}, read in place: {describe_size(reader.stored_size)} stored"
    rows, size = count(reader.num_rows, "row"), describe_size(int(reader.shard_sizes.sum()))
    if reader.url == "memory":
        words = f"in memory: {rows}, {size}"
    else:
        how = "converted into the cache" if reader.copy_folder else "read in place"
        version = f"version {reader.version}" if reader.file_map is None else how
        words = f"{reader.url}, split {reader.split}, {version}: {rows}"
        words += f", {describe_size(reader.stored_size)} stored, {size} unpacked"
    for step in source.selection.steps[:_MOST_LISTED]:
        if isinstance(step, slice):
            edges = (step.start, step.stop, step.step)[: 2 if step.step is None else 3]
            words += f"; [{':'.join('' if edge is None else str(edge) for edge in edges)}]"
        else:
            words += f"; permute({step.seed})" if isinstance(step, Permutation) else f"; {len(step):,} chosen"
    return words


def _keywords(given: Mapping[str, object]) -> str:
    shown = {
        name: value
        for name, value in given.items()
        if (value or name == "count") and name not in _INTERNAL and value != _DEFAULTS.get(name)
    }
    return ", ".join(f"{name}={shortened(value)}" for name, value in shown.items())
