"""What datasets, streams and loaders say of themselves. It comes from the index and the recipe: no row is read."""

from collections.abc import Iterator, Mapping, Sequence

from streamds.arguments import describe_size
from streamds.display import count, type_name
from streamds.inspection.page import Field, Fields, Note, Page, PageBlock, Table
from streamds.order.selection import Permutation
from streamds.recipe.indexing import indexed_source
from streamds.recipe.nodes import Mix, Node, Recipe, Source, batching_of, walk
from streamds.recipe.stage import RowStage
from streamds.recipe.trace import shortened
from streamds.storage import redact

_MOST_LISTED = 30
_DEFAULTS = {"side": "right", "multiple_of": 1, "too_long": "error", "by": "rows", "until": "all"}
_DEFAULTS |= {"schedule_by": "batches"}
_INTERNAL = ("tasks", "measured", "pad_id", "end_id", "start", "group_rows", "group_tokens", "splits_text", "fn_kwargs")


def describe_stream(recipe: Recipe) -> Page:
    node, epoch = recipe
    source, facts = indexed_source(node), steps(node)
    title = f"Dataset of {count(source.count, 'row')}" if source else "Stream of rows"
    if source and len(source.reader.splits) > 1:
        facts.append(("splits", _listed(source.reader.splits)))
    blocks: list[PageBlock] = [Fields(facts)]
    if batching_of(node):
        title = "Stream of batches"
    else:
        blocks += _columns(node)
    return Page(f"{title}, at epoch {epoch}" if epoch else title, blocks)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")


def _columns(node: Node) -> Iterator[PageBlock]:
    names, labels = node.traits.columns, node.traits.label_names
    if rows := [[name, _type_of(node, name), _listed(labels.get(name, ()))] for name in names[:_MOST_LISTED]]:
        yield Table(["column", "type", "labels" if labels else ""], rows)
    if len(names) > len(rows):
        yield Note(f"... and {len(names) - len(rows):,} more")
    if not node.traits.complete:
        yield Note("A function may add or change columns." if names else "Only the rows show their columns.")


def _type_of(node: Node, name: str) -> str:
    if isinstance(node, Source):
        return type_name(node.reader.schema.field(name).type) if name in node.reader.schema.names else "any"
    if isinstance(node, Mix):
        kinds = {_type_of(part, name) for part in node.parts if name in part.traits.columns} or {"string"}
        return kinds.pop() if len(kinds) == 1 else "any"
    if node.traits.tokens is not None and name in node.traits.tokens.inputs:
        return "token ids"
    if isinstance(node.stage, RowStage):
        if name in (node.stage.makes or ()):
            return node.stage.type_of(name) or "computed"
        name = node.stage.origin_of(name) or name
    return _type_of(node.before, name) if name in node.before.traits.columns else "computed"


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
    how = "converted into the cache" if reader.copy_folder else "read in place"
    version = f"version {reader.version}" if reader.file_map is None else how
    words = f"{reader.url}, split {reader.split}, {version}: {rows}, {describe_size(reader.stored_size)} stored"
    words = f"in memory: {rows}, {size}" if reader.url == "memory" else f"{words}, {size} unpacked"
    for step in source.selection.steps[:_MOST_LISTED]:
        if isinstance(step, slice):
            edges = (step.start, step.stop, step.step)[: 2 if step.step is None else 3]
            words += f"; [{':'.join('' if edge is None else str(edge) for edge in edges)}]"
        else:
            words += f"; permute({step.seed})" if isinstance(step, Permutation) else f"; {len(step):,} chosen"
    return words


def _keywords(given: Mapping[str, object]) -> str:
    shown = (name for name in given if name not in _INTERNAL and given[name] != _DEFAULTS.get(name))
    return ", ".join(f"{name}={shortened(given[name])}" for name in shown if given[name] or name == "count")
