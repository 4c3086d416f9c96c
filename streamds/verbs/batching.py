"""The verbs that make rows into what a model takes: ``pack``, ``batch`` and ``to_tf``."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from streamds.stages.batch.options import batch_stage
from streamds.stages.pack import pack_stage
from streamds.verbs.base import Verbs

if TYPE_CHECKING:
    from streamds.stream import Stream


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
        stage = pack_stage(self._traits, length, whole, isolate, cu_seqlens, too_long, window, end_id)
        return cast("Stream", self._then(stage))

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
        stage = batch_stage(
            self._traits,
            size,
            keep=keep,
            drop_last=drop_last,
            pad_values=pad_values,
            collate=collate,
            max_tokens=max_tokens,
            bucket=bucket,
            group_by=group_by,
            window=window,
            length=length,
            multiple_of=multiple_of,
            side=side,
            too_long=too_long,
            dtypes=dtypes,
            table=table,
            lines=lines,
        )
        return cast("Stream", self._then(stage))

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
