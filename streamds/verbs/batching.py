"""The verbs that make rows into what a model takes: ``pack``, ``batch`` and ``to_tf``."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from streamds.arguments import one_of, whole_number
from streamds.errors import StreamdsError
from streamds.recipe.traits import Tokens, Traits
from streamds.stages.batch.grouping import Grouping
from streamds.stages.batch.padding import Padding
from streamds.stages.batch.stage import Batcher
from streamds.stages.calls import require_function
from streamds.stages.ids import may_gain
from streamds.stages.pack import BestFit, JoinAndCut
from streamds.stages.provenance import token_columns
from streamds.verbs.base import Verbs

if TYPE_CHECKING:
    from streamds.stream import Stream

# Default windows decide the order of batches, so changing one would change what saved states mean.
_WINDOW_BATCHES = 100
_WINDOW_ROWS = 4096
_PACK_WINDOW_ROWS = (1024, 8192)


class BatchingVerbs(Verbs):
    def pack(
        self,
        length: int,
        *,
        whole: bool | None = None,
        isolate: bool = False,
        cu_seqlens: bool = False,
        too_long: str = "drop",
        window: int | None = None,
        end_id: int | None = None,
    ) -> "Stream":
        """Rows of exactly ``length`` tokens, for a causal language model. Other columns are left behind.

        Plain text is joined with the end token and cut, giving ``input_ids``, ``attention_mask`` and ``labels``.
        Examples with targets stay whole and are fitted together, giving ``input_ids``, ``labels`` and
        ``position_ids`` that restart at each example. A transformers model keeps them from attending to each other
        only with ``use_cache=False``, which ``Trainer`` sets and a loop of your own must.

        >>> import streamds as sds
        >>> [row["input_ids"] for row in sds.from_rows([{"text": "ab"}, {"text": "cde"}]).tokenize("bytes").pack(4)]
        [[97, 98, 257, 99], [100, 101, 257, 256]]

        Args:
            whole: Keep rows whole. By default, those with targets are.
            isolate: Give cut text restarting ``position_ids`` in place of a mask, as whole examples have.
            cu_seqlens: Isolate, and have ``batch`` add flash attention's ``cu_seq_lens_q/k`` and ``max_length_q/k``.
            too_long: For a whole example longer than a pack: ``"drop"`` or ``"truncate"``, both counted in
                ``Loader.stats`` with a notice, or ``"error"``.
            window: How many whole examples are fitted at a time. By default ``length``, within 1,024 to 8,192.
            end_id: The id that ends each document, if not the tokenizer's. It is never doubled, nor added to a row
                that has labels of its own.
        """
        traits, tokens = self._traits, self._traits.tokens
        length = whole_number("length", length, 1)
        one_of("whole", whole, (None, True, False))
        one_of("too_long", too_long, ("drop", "truncate", "error"))
        _require_packable(traits)
        has_labels = tokens.has_targets if tokens else "labels" in traits.columns
        unannounced = may_gain(traits, "labels")
        is_whole = has_labels if whole is None else whole

        ending = _end_id(tokens) if end_id is None else whole_number("end_id", end_id)
        pad_id = None if tokens is None else tokens.tokenizer.pad_id
        pad_id = (ending or 0) if pad_id is None else pad_id
        if not is_whole:
            if ending is None:
                raise StreamdsError(
                    "pack joins documents with an end token, and knows of none for these ids. Pass end_id=."
                )
            guard = whole is None and unannounced
            cut = JoinAndCut(length, ending, pad_id, bool(isolate or cu_seqlens), bool(cu_seqlens), guard)
            return cast("Stream", self._then(cut))
        least, most = _PACK_WINDOW_ROWS
        rows = min(max(length, least), most) if window is None else whole_number("window", window, 1)
        fit = BestFit(length, ending, pad_id, True, bool(cu_seqlens), has_labels or unannounced, rows, too_long)
        return cast("Stream", self._then(fit))

    def batch(
        self,
        size: int | None = None,
        *,
        keep: str | Iterable[str] | None = None,
        drop_last: bool = False,
        pad_values: Mapping[str, float] | None = None,
        collate: Callable[[list[dict[str, Any]]], Any] | None = None,
        max_tokens: int | None = None,
        bucket: bool | str = False,
        group_by: str | None = None,
        window: int | None = None,
        length: int | Mapping[str, int] | None = None,
        multiple_of: int = 1,
        side: str | None = None,
        too_long: str = "error",
        dtypes: Mapping[str, Any] | None = None,
        table: str | Iterable[str] = (),
        lines: int | None = None,
    ) -> "Stream":
        """Pad and stack rows into a ``Batch``.

        After ``tokenize`` a batch holds the model's inputs (``label`` becomes ``labels`` unless there are targets)
        and the columns in ``keep``; otherwise every column. Whole numbers become int64 and others float32, NumPy
        arrays keep their type, records become dicts, and text and bytes stay lists.

        >>> import streamds as sds
        >>> rows = sds.from_rows([{"text": "ab", "label": 1}, {"text": "c", "label": 0}])
        >>> {name: value.tolist() for name, value in next(iter(rows.tokenize("bytes").batch(2))).items()}
        {'input_ids': [[97, 98, 257], [99, 257, 256]], 'attention_mask': [[1, 1, 1], [1, 1, 0]], 'labels': [1, 0]}

        Args:
            size: The rows in a batch; with ``max_tokens`` or ``group_by``, the most it may have.
            drop_last: Leave out a last batch that is short, and count its rows in ``Loader.stats``.
            pad_values: By column, what fills padding and nulls. Ids pad with the tokenizer's pad id, ``labels``
                with -100 and the rest with 0. Numbers with nulls stay a list unless they are named here.
            collate: A function from a list of rows to a batch of any kind, in place of padding. It gets all
                columns, or only the model's inputs and ``keep`` if that is given.
            max_tokens: The most tokens in a batch, padding and seq2seq labels included.
            bucket: Put rows of like length together, and such batches in a random order. Goes by ``input_ids``,
                or by the column named.
            group_by: A column whose value all rows of a batch share.
            window: How many rows ``bucket``, ``group_by`` and ``max_tokens`` look at together. By default 100
                batches, or 4,096 rows.
            length: Pad to this and not to the batch's longest: one number, or a dict by column.
            multiple_of: Round the padded length up to a multiple of this, where it is not fixed.
            side: ``"left"`` pads before the tokens, for generation. The default is ``"right"``, or the
                ``padding_side`` of a transformers object given to ``tokenize``.
            too_long: For a list longer than ``length`` or ``lines``: ``"error"``, or ``"truncate"`` and count it.
            dtypes: By name in the batch, a NumPy type, as in ``{"input_ids": "int32"}``.
            table: The number columns of a ragged table: parallel lists, or fields such as ``"lines.price"``.
            lines: Pad tables to this many lines and not to the batch's longest.
        """
        if side is None:
            side = self._traits.tokens.padding_side if self._traits.tokens and collate is None else "right"
        padding = Padding(
            _by_name("pad_values", pad_values, _pad_value),
            _by_name("dtypes", dtypes, _dtype),
            _by_name("length", length, _positive) if isinstance(length, Mapping) else _optional("length", length),
            _optional("lines", lines),
            _positive("multiple_of", multiple_of),
            one_of("side", side, ("right", "left")),
            one_of("too_long", too_long, ("error", "truncate")),
        )
        kept, table = None if keep is None else _names("keep", keep), _names("table", table)
        if collate is not None:
            require_function("collate", collate)
            if padding != Padding() or table:
                raise StreamdsError(
                    "With collate, padding is up to your function. Leave out pad_values, length, multiple_of, side, "
                    "too_long, dtypes, table and lines."
                )
        grouping = _grouping(self._traits, size, max_tokens, bucket, group_by, bool(drop_last), window)
        return cast("Stream", self._then(Batcher(self._traits, grouping, padding, kept, table, collate)))

    def to_tf(self, *, labels: str | Iterable[str] | None = None, element_spec: Any = None) -> Any:
        """These batches as a ``tf.data.Dataset``. Needs the ``tensorflow`` extra.

        Each pass over it is the next epoch. For workers, ranks and saved states, use ``Loader.to_tf``.

        Args:
            labels: Yield ``(inputs, labels)`` as Keras takes them, with this column, or a dict of these, as labels.
            element_spec: By name, a ``tf.TensorSpec`` in place of the one inferred from the first batches.

        Example::

            model.fit(stream.batch(32).to_tf(labels="labels"), epochs=3)
        """
        from streamds.adapters.tensorflow import to_tf

        return to_tf(self, labels=labels, element_spec=element_spec)


def _require_packable(traits: Traits) -> None:
    tokens = traits.tokens
    if traits.packed:
        raise StreamdsError("This stream is packed already. Pack it once, to the length that you train on.")
    if "input_ids" not in traits.columns and (traits.complete or tokens is not None):
        raise StreamdsError("pack needs input_ids. Call tokenize first.")
    if tokens is not None and tokens.has_targets and tokens.style != "causal":
        kind = "seq2seq examples" if tokens.style == "seq2seq" else "examples for an encoder"
        raise StreamdsError(
            f"pack cannot keep {kind} from attending to each other; only causal models take position_ids as "
            "boundaries. To save on padding, use batch(..., bucket=True) or batch(max_tokens=...)."
        )


def _end_id(tokens: Tokens | None) -> int | None:
    """The end token, or else the one that closes every text, as BERT's separator does."""
    if tokens is None:
        return None
    from streamds.stages.tokenize.sequences import (
        ids_around,  # Loads ``tokenizers``, which ``import streamds`` must not.
    )

    closing = ids_around(tokens.tokenizer.layout())[1]
    return closing[-1] if tokens.tokenizer.eos_id is None and closing else tokens.tokenizer.eos_id


def _grouping(
    traits: Traits, size: Any, max_tokens: Any, bucket: Any, group_by: Any, drop_last: bool, window: Any
) -> Grouping:
    size, max_tokens, window = _optional("size", size), _optional("max_tokens", max_tokens), _optional("window", window)
    if size is None and max_tokens is None:
        raise StreamdsError("batch needs a size, as in batch(32), or a budget, as in batch(max_tokens=4096).")
    if max_tokens is not None and drop_last:
        raise StreamdsError("With max_tokens batches vary in size, so none is the short one. Leave out drop_last.")
    if not isinstance(bucket, bool | str):
        raise StreamdsError(f"bucket is True or a column's name, not {bucket!r}. Its reach in rows is window=.")
    if not isinstance(group_by, str | None):
        raise StreamdsError(f"group_by is a column's name, not {group_by!r}. Make such a column with map.")
    ids = token_columns(traits.tokens)
    sorted_by = (bucket,) if isinstance(bucket, str) else ids if bucket else ()
    measured = () if max_tokens is None else ids if "input_ids" in traits.columns else sorted_by or ids
    if "input_ids" in (*measured, *sorted_by) and "input_ids" not in traits.columns and traits.complete:
        raise StreamdsError(
            'bucket and max_tokens measure input_ids. Call tokenize first, or name a column, as in bucket="audio".'
        )
    if not measured and not sorted_by and group_by is None:
        if window is not None:
            raise StreamdsError("window has no effect without bucket, group_by or max_tokens.")
    elif max_tokens is not None or size is None:
        window = window or _WINDOW_ROWS
    else:
        window = -(-(window or _WINDOW_BATCHES * size) // size) * size
    return Grouping(size, max_tokens, measured, sorted_by, group_by, drop_last, window)


def _positive(name: str, value: Any) -> int:
    return whole_number(name, value, 1)


def _optional(name: str, value: Any) -> int | None:
    return None if value is None else _positive(name, value)


def _names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(each, str) for each in names):
        raise StreamdsError(f"{name} must be a column's name or a list of them, not {value!r}.")
    return tuple(sorted(names) if isinstance(value, set | frozenset) else dict.fromkeys(names))


def _by_name(name: str, values: Any, check: Callable[[str, Any], Any]) -> dict[str, Any]:
    if values is not None and not (isinstance(values, Mapping) and all(isinstance(key, str) for key in values)):
        raise StreamdsError(f'{name} must be a dict by column, as in {{"input_ids": ...}}, not {values!r}.')
    return {key: check(f"{name}[{key!r}]", value) for key, value in sorted((values or {}).items())}


def _pad_value(name: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if name.endswith("_ids']"):
        return whole_number(name, value, None)
    if not isinstance(value, numbers.Real):
        raise StreamdsError(f"{name} must be a number, not {value!r}.")
    return value


def _dtype(name: str, value: Any) -> str:
    try:
        # The types of torch and TensorFlow go by NumPy's names.
        dtype = np.dtype(getattr(value, "as_numpy_dtype", None) or _without_torch(value))
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "biuf":
        raise StreamdsError(f'{name} must be a NumPy type of numbers, such as "int32" or "float16", not {value!r}.')
    return dtype.name


def _without_torch(value: Any) -> Any:
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
