"""What is known of a stream's rows before any is read."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from streamds.columns.paths import columns_of
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError, suggest
from streamds.format.features import SHIFTED
from streamds.recipe.style import ATTENTION_MASK, INPUT_IDS, LABELS, POSITION_IDS, Side, Style

if TYPE_CHECKING:
    from streamds.recipe.stage import RowStage
    from streamds.storage.folder import Folder
    from streamds.text import Tokenizer

IGNORED_LABEL = -100  # The label that losses leave out.


class Cells(NamedTuple):
    """A text column that ``tokenize(columns=...)`` has turned into ids."""

    path: str  # Where the text is: a column, or a field of a list of records, as in "lines.name".
    column: str  # Where the ids are: a list for each line of a ragged table, or one list if the row has one text.
    max_length: int | None  # No cell has more ids than this.


@dataclass(frozen=True)
class Tokens:
    """What ``tokenize`` tells ``pack``, ``batch`` and the training objectives.

    Only ``tokenize`` makes one. Later stages change it with ``replace``, so they keep what they do not know about.
    """

    tokenizer: "Tokenizer"
    padding_side: Side  # Where ``batch`` pads, unless it is told.
    style: Style
    inputs: tuple[str, ...] = ()  # The columns that a model takes. ``batch`` adds the masks and ``decoder_input_ids``.
    has_targets: bool = False  # Rows have ``labels`` of their own, so they are packed whole.
    decoder_start_id: int | None = None  # If set, ``batch`` makes ``decoder_input_ids`` from ``labels``.
    cells: tuple[Cells, ...] = ()  # Their columns are among ``inputs``, which may then lack ``input_ids``.
    partial: frozenset[str] = frozenset()  # The ``inputs`` that only some tasks of a mixture have.
    masked: bool = False  # The ``labels`` are the tokens that ``mask_tokens`` hid in ``input_ids``.
    kept: tuple[str, ...] = ()  # Other columns that a batch holds without being told, such as those of ``pack(keep=)``.
    word_labels: tuple[str, ...] = ()  # The columns whose classes became the ``labels`` of words.

    def renamed(self, names: Mapping[str, str]) -> "Tokens | None":
        """As ``Traits.renamed``. Rows that lose their ``input_ids`` no longer count as tokenized."""
        # Under another name, a decoder's labels are a plain list, which is not as long as ``input_ids``.
        apart = (LABELS,) if self.style.has_target_sequence and names.get(LABELS) != LABELS else ()
        inputs = tuple(names[name] for name in self.inputs if name in names and name not in apart)
        if INPUT_IDS in self.inputs and INPUT_IDS not in inputs:
            return None
        has_targets = self.has_targets and LABELS in inputs
        cells = [each._replace(column=names[each.column]) for each in self.cells if each.column in names]
        return replace(
            self,
            inputs=inputs,
            has_targets=has_targets,
            decoder_start_id=self.decoder_start_id if has_targets else None,
            # Ids that are renamed to ``input_ids`` become the model's own sequence, with its ``attention_mask``.
            cells=tuple(each for each in cells if each.column != INPUT_IDS),
            partial=frozenset(names[name] for name in self.partial if name in names),
            kept=tuple(names[name] for name in (*self.kept, *apart) if name in names),
        )


def mixed_tokens(parts: Mapping[str, Tokens | None]) -> Tokens | None:
    """The tokens of a mixture, from those of its tasks by name. None unless every task is tokenized."""
    tokenized = {name: tokens for name, tokens in parts.items() if tokens is not None}
    if len(tokenized) < len(parts):
        return None
    (first_name, mixed), *others = tokenized.items()
    styled_by = first_name  # The task whose style the mixture has so far.
    for name, tokens in others:
        if tokens.tokenizer.fingerprint != mixed.tokenizer.fingerprint:
            raise StreamdsError(f"Tasks {first_name!r} and {name!r} have different tokenizers. Use one for both.")
        if not mixed.style.accepts(tokens.style):
            if not tokens.style.accepts(mixed.style):
                raise StreamdsError(
                    f"Task {styled_by!r} has {_describe(mixed.style)} and task {name!r} has {_describe(tokens.style)}, "
                    "so their rows cannot share a batch. Give both the same style."
                )
            styled_by = name
        if mixed.has_targets and tokens.has_targets and tokens.decoder_start_id != mixed.decoder_start_id:
            raise StreamdsError(
                f"Task {name!r} starts its decoder with {tokens.decoder_start_id}, and another with "
                f"{mixed.decoder_start_id}. Give all one decoder_start_id, or False to leave it to the model."
            )
        mixed = replace(
            mixed,
            style=tokenized[styled_by].style,
            inputs=tuple(dict.fromkeys(mixed.inputs + tokens.inputs)),
            has_targets=mixed.has_targets or tokens.has_targets,
            decoder_start_id=(mixed if mixed.has_targets else tokens).decoder_start_id,
            cells=mixed.cells + tuple(each for each in tokens.cells if each.column not in mixed.inputs),
            partial=mixed.partial | tokens.partial | (set(mixed.inputs) ^ set(tokens.inputs)),
            kept=tuple(dict.fromkeys(mixed.kept + tokens.kept)),
            word_labels=mixed.word_labels + tokens.word_labels,
        )
    return mixed


def _describe(style: Style) -> str:
    return "no style" if style.name is None else f'style="{style.name}"'


@dataclass(frozen=True)
class Traits:
    """What is known of a stream's rows before any is read."""

    columns: tuple[str, ...]
    complete: bool = True  # False once a user's function may have added columns.
    label_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Where the tasks of a mixture give a column's classes other numbers: by column, the names of each task.
    unlike_classes: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)
    features: Mapping[str, str] = field(default_factory=dict)  # Such as images; see format/features.py.
    tokens: Tokens | None = None
    some_tokens: Tokens | None = None  # Where only some tasks are tokenized, theirs, if they have one tokenizer.
    pad_values: Mapping[str, int] = field(default_factory=dict)  # For ids and labels that have been renamed.
    folders: Mapping[str, "Folder"] = field(default_factory=dict)  # By source, where paths in its rows start from.
    late: "RowStage | None" = None  # What is still to be done to the rows, once nothing holds many of them.
    has_ends: bool = False  # All rows are from token files, so ``pack`` needs no end token to join them.
    has_running: bool = False  # Some are running text: see ``SplitReader.running``.
    packed: bool = False  # Rows come from ``pack``.
    draws: int = 0  # How many stages so far draw at random. Each hashes its own number, so none repeats another.
    holdouts: int = 0  # Likewise for ``holdout``, or a second one would find nothing among the rest.

    @cached_property
    def column_set(self) -> frozenset[str]:
        """For look-ups, since there may be thousands of columns."""
        return frozenset(self.columns)

    @property
    def shifted(self) -> bool:
        return self.features.get(LABELS) == SHIFTED

    @property
    def has_packs(self) -> bool:
        """Whether rows come from ``pack``, or have the columns of saved packs whose examples are kept apart."""
        names = self.column_set & {INPUT_IDS, POSITION_IDS, LABELS, ATTENTION_MASK}
        return self.packed or (self.tokens is None and names == {INPUT_IDS, POSITION_IDS, LABELS})

    def require(self, names: Iterable[str], user: str) -> None:
        """Refuse a recipe in which ``user``, such as "select", names a column that the rows are known to lack."""
        for name in names:
            if self.complete and name not in self.column_set:
                raise StreamdsError(f"{user} needs a column {name!r}, but there is none. {suggest(name, self.columns)}")

    def require_path(self, path: str, user: str) -> None:
        """Likewise for the column that a dotted path starts from. Whether the rest is there, only the rows show."""
        if set(columns_of(path)).isdisjoint(self.columns):
            self.require([path.partition(".")[0]], user)

    def adding(self, names: Iterable[str]) -> "Traits":
        """With these columns made or replaced."""
        added = tuple(names)
        label_names = {name: labels for name, labels in self.label_names.items() if name not in added}
        pad_values = {name: value for name, value in self.pad_values.items() if name not in added}
        features = {name: feature for name, feature in self.features.items() if name not in added}
        columns = tuple(dict.fromkeys(self.columns + added))
        unlike = {name: tasks for name, tasks in self.unlike_classes.items() if name not in added}
        changed = replace(self, columns=columns, features=features, pad_values=pad_values)
        return replace(changed, label_names=label_names, unlike_classes=unlike)

    def without(self, names: Collection[str]) -> "Traits":
        return self.renamed({name: name for name in self.columns if name not in names})

    def renamed(self, names: Mapping[str, str]) -> "Traits":
        """With the columns in ``names`` under their new names, and without all others."""
        label_names = {names[name]: labels for name, labels in self.label_names.items() if name in names}
        tokens = None if self.tokens is None else self.tokens.renamed(names)
        known = dict(self.pad_values)
        if self.packed or (self.tokens is not None and self.tokens.has_targets):
            known[LABELS] = IGNORED_LABEL
        if self.tokens is not None and self.tokens.tokenizer.pad_id is not None:
            known[INPUT_IDS] = self.tokens.tokenizer.pad_id
        pad_values = {new: known[old] for old, new in names.items() if old in known and new not in (INPUT_IDS, LABELS)}
        features = {names[name]: feature for name, feature in self.features.items() if name in names}
        columns = tuple(names.values())
        unlike = {names[name]: tasks for name, tasks in self.unlike_classes.items() if name in names}
        changed = replace(self, columns=columns, features=features, tokens=tokens, pad_values=pad_values)
        return replace(changed, label_names=label_names, unlike_classes=unlike)
