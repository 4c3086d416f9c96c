"""``Stream``: an immutable recipe for rows or batches.

This file holds the signature and the documentation of every verb. The work is done elsewhere: a verb that returns a
stream builds a stage from ``stages/``, and one that runs the stream hands its ``Recipe`` to a lower package. A
verb with many arguments hands over its ``locals()``, so that they are listed only here.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any, Literal, Self, cast

import pyarrow.compute as pc
from numpy.typing import DTypeLike

from streamds.arguments import distinct_names, whole_number
from streamds.errors import StreamdsError, UnknownLength
from streamds.habits import StreamType, explain_methods, missing_attribute
from streamds.inspection.reprs import describe_stream
from streamds.loader import whole_loop
from streamds.recipe.indexing import indexed_source
from streamds.recipe.nodes import Node, Recipe, followed_by
from streamds.recipe.stage import Stage
from streamds.recipe.style import Side
from streamds.recipe.traits import Traits
from streamds.stages.batch.options import batch_stage
from streamds.stages.decode import Decode
from streamds.stages.filters import ExpressionFilter, Filter
from streamds.stages.functions import FlatMap, Map, MapBatches
from streamds.stages.holdout import Holdout
from streamds.stages.media.late import packing_media
from streamds.stages.ordering import Repeat, Shuffle, Skip, Take
from streamds.stages.pack.options import pack_stage
from streamds.stages.reshape import DropColumns, Rename, Select
from streamds.stages.with_format import WithFormat
from streamds.storage import pickling
from streamds.tables.column import NOT_INDEXED, Column, column, column_in_brackets
from streamds.tables.examples import guarded_by_holdout, require_guarded_rest, within_slice
from streamds.tables.rows import HeldRowsCheck, first_columns, search_columns

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    import tensorflow as tf
    from torch.distributed import ProcessGroup

    from streamds.adapters.torch import TorchStream
    from streamds.dataset import Dataset
    from streamds.inspection.forecast import Forecast
    from streamds.inspection.preview import Preview
    from streamds.inspection.profile import Profile
    from streamds.stages.prompt.stage import Field


@explain_methods
class Stream(metaclass=StreamType):
    """A lazy recipe. Every verb returns a new stream; iterating one yields a whole epoch, in this process.

    >>> import streamds as sds
    >>> stream = sds.from_rows([{"id": n} for n in range(9)]).filter(lambda row: row["id"] % 2).take(2)
    >>> list(stream)
    [{'id': 1}, {'id': 3}]
    """

    _node: Node
    _epoch: int

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise StreamdsError("Streams and datasets come from sds.open, sds.convert, sds.from_rows and sds.mix.")

    # Columns and functions.

    @property
    def column_names(self) -> list[str]:
        """The names of the rows' columns. Those that a function adds are judged by the first rows."""
        return first_columns(self._recipe)

    def select(self, *columns: str | Iterable[str]) -> Self:
        """Keep only these columns, in this order: ``ds.select("text", "label")``."""
        return self._then(Select(self._traits, columns))

    def drop(self, *columns: str | Iterable[str]) -> Self:
        """Leave out these columns: ``ds.drop("url")``."""
        return self._then(DropColumns(self._traits, columns, partial(search_columns, self._recipe)))

    def rename(self, names: Mapping[str, str] | str | None = None, new: str | None = None, /, **more: str) -> Self:
        """Give columns new names: ``rename(old="new")``, ``rename({"old": "new"})`` or ``rename("old", "new")``."""
        return self._then(Rename(self._traits, names, new, more))

    def remove_columns(self, column_names: str | Iterable[str]) -> Self:
        """Hugging Face's name for ``drop``: ``ds.remove_columns(["url", "date"])``."""
        return self.drop(distinct_names("remove_columns", column_names))

    def map(
        self,
        function: Callable[..., Mapping[str, object]],
        *,
        batched: bool = False,
        batch_size: int = 1000,
        remove_columns: str | Iterable[str] | None = None,
        with_indices: bool = False,
        fn_kwargs: Mapping[str, object] | None = None,
        with_rng: bool = False,
        seed: int = 0,
    ) -> Self:
        """Merge the dict that ``function(row)`` returns into each row. The function runs whenever a row is read.

        It sees its variables as they are now. A key that it deletes from ``row`` is removed.

        >>> import streamds as sds
        >>> sds.from_rows([{"text": "Hi"}]).map(lambda row: {"size": len(row["text"])})[0]
        {'text': 'Hi', 'size': 2}

        Args:
            batched: Call the function as ``map_batches`` does, with at most ``batch_size`` rows.
            remove_columns: Columns that the function sees, and that are then left out unless it returns them in a
                new dict.
            with_indices: Also pass the row's index in this dataset. A row keeps it through a shuffle or a filter.
            fn_kwargs: Keywords for the function.
            with_rng: Also pass a NumPy generator, seeded by ``seed``, the row and the epoch.
        """
        given, stage = SimpleNamespace(**locals()), MapBatches if batched else Map
        return self._then(stage(self._node, given, partial(search_columns, self._recipe)))

    def filter(
        self, function: Callable[..., object] | pc.Expression, *, with_rng: bool = False, seed: int = 0
    ) -> "Stream":
        """Keep the rows for which ``function(row)`` is true: ``ds.filter(lambda row: len(row["text"]) > 20)``.

        An Arrow expression in place of the function reads only the columns that it names, and runs no Python. On
        Parquet that is opened where it lies, it skips the row groups that statistics rule out.

        >>> import pyarrow.compute as pc, streamds as sds
        >>> list(sds.from_rows([{"score": 2}, {"score": 4}]).filter(pc.field("score") >= 3))
        [{'score': 4}]
        """
        if isinstance(function, pc.Expression):
            return self._then(ExpressionFilter(self._traits, function, with_rng))
        return self._then(Filter(self._node, function, with_rng, seed))

    def flat_map(
        self, function: Callable[..., Iterable[Mapping[str, object]]], *, with_rng: bool = False, seed: int = 0
    ) -> "Stream":
        """Replace each row by the dicts, any number of them, that ``function(row)`` returns or yields.

        >>> import streamds as sds
        >>> list(sds.from_rows([{"text": "a b"}]).flat_map(lambda row: [{"word": w} for w in row["text"].split()]))
        [{'word': 'a'}, {'word': 'b'}]
        """
        return self._then(FlatMap(self._node, function, with_rng, seed))

    def map_batches(self, function: Callable[[dict[str, list[Any]]], Mapping[str, object]], size: int = 1000) -> Self:
        """Give ``function`` a dict of lists, at most ``size`` rows, and merge in the lists or arrays it returns.

        >>> import streamds as sds
        >>> sds.from_rows([{"text": "Hi"}]).map_batches(lambda rows: {"size": [len(t) for t in rows["text"]]})[0]
        {'text': 'Hi', 'size': 2}
        """
        return self.map(function, batched=True, batch_size=whole_number("size", size, 1))

    def decode(
        self,
        column: str | Sequence[str],
        *,
        mode: str | None = None,
        sampling_rate: int | None = None,
        mono: bool = True,
    ) -> Self:
        """Turn images into PIL images and sounds into float32 arrays: ``ds.decode("image", mode="RGB")``.

        A value is a file's bytes, its path in the dataset, a record of ``bytes`` and ``path``, or a list of these. It
        needs the ``media`` extra.

        Args:
            mode: Convert images to this mode of Pillow's. 16 bits are scaled, and transparent pixels turn white.
            sampling_rate: Resample sounds to this rate. Without it they have the rate that the dataset declares, or
                else their own, and a column ``<name>_sampling_rate`` holds it.
            mono: Average a sound's channels. Otherwise one with several has the shape (samples, channels).
        """
        return self._then(Decode(self._traits, column, mode, sampling_rate, mono))

    def with_format(self, format: Literal["numpy", "np", "torch", "pytorch", "pt"]) -> Self:
        """Give each row's numbers, and lists of them, as ``"numpy"`` or ``"torch"`` values. Text stays text.

        >>> import streamds as sds
        >>> sds.from_rows([{"ids": [1, 2], "text": "Hi"}]).with_format("numpy")[0]
        {'ids': array([1, 2]), 'text': 'Hi'}
        """
        return self._then(WithFormat(self._node, format))

    # Which rows come, and in what order.

    def shuffle(self, *, buffer: int | str | None = None, seed: int = 0) -> "Stream":
        """Shuffle anew in each epoch: ``ds.shuffle(buffer=50_000, seed=0)``.

        ``buffer`` is rows (a number) or bytes (by default ``"64MiB"``) for each lane, shared among the sources. Larger
        data in too few pieces to mix, such as one ``.jsonl.gz``, is converted into the disk cache on first use. Where
        that is not allowed, naming a ``buffer`` accepts the weak mixing.
        """
        return self._then(Shuffle.of(self._node, buffer, seed))

    def take(self, count: int) -> "Stream":
        """The first rows, or batches after ``batch``, of the whole stream, not of each rank: ``stream.take(100)``.

        Of shuffled rows it is one sample, in one order, in every epoch. After ``repeat`` it is not.
        """
        take = Take.of(self._node, count)
        return self._sliced(slice(take.count))._then(take)

    def skip(self, count: int) -> "Stream":
        """All but the first rows, or batches after ``batch``, of the whole stream: ``stream.skip(100)``."""
        skip = Skip.of(self._node, count)
        if skip.count:
            require_guarded_rest(self._node)
        return self._sliced(slice(skip.count, None))._then(skip)

    def repeat(self, times: int | None = None) -> "Stream":
        """Pass over the stream so many times, or without end, with new shuffles and draws: ``stream.repeat()``."""
        return self._then(Repeat(None if times is None else whole_number("times", times)))

    def holdout(
        self, fraction: float, seed: int = 0, *, by: str | Sequence[str] | None = None
    ) -> tuple["Stream", "Stream"]:
        """Split into (rest, held) by a hash of each row's stored values: ``train, valid = ds.holdout(0.01)``.

        Copies of a row share a side, and no shuffle, epoch, append or change of format moves one. With ``by``, only
        those columns are hashed, so ``by="user"`` keeps each user's rows together.
        """
        rest, held = Holdout.sides(self._node, fraction, seed, by)
        before = self._from(guarded_by_holdout(self._node, rest), self._epoch)
        return before._then(rest), before._then(replace(held, check=HeldRowsCheck(before._then(held)._recipe)))

    def at_epoch(self, epoch: int) -> Self:
        """The stream with this epoch's shuffle and random draws: ``for row in stream.at_epoch(3): ...``."""
        return self._from(self._node, whole_number("epoch", epoch))

    # Text and ids. These import their stages when called, so that a program without text loads no Jinja or tokenizers.

    def prompt(
        self,
        *,
        seed: int = 0,
        examples: "Stream | None" = None,
        shots: int | None = None,
        **fields: "Field | Sequence[Field]",
    ) -> Self:
        """Add fields made by templates, as each row is read.

        A field is a Jinja template, a ``pathlib.Path`` to one, a function of the row, or a list of these. One index
        is drawn per row and epoch for all lists, so they pair up and must be equally long.

        With ``shots``, templates also see ``examples``: that many rows, drawn per row and epoch from the dataset
        given as ``examples`` (by default this one), never the row itself or a held-out one. A later ``tokenize``
        leaves some out where the prompt would pass its ``max_length``.

        >>> import streamds as sds
        >>> reviews = sds.from_rows([{"sentence": "A joy.", "label": 1}])
        >>> reviews.prompt(input="Is this positive? {{ sentence }}", target="{{ ['no', 'yes'][label] }}")[0]
        {'sentence': 'A joy.', 'label': 1, 'input': 'Is this positive? A joy.', 'target': 'yes'}
        """
        from streamds.dataset import example_source
        from streamds.stages.prompt.stage import Prompt

        return self._then(Prompt(fields, self._traits, seed, example_source(self, examples, shots), shots))

    def tokenize(
        self,
        tokenizer: object,
        text: str | None = None,
        *,
        pair: str | None = None,
        target: str | None = None,
        messages: str | None = None,
        images: str | Sequence[str] | None = None,
        audio: str | Sequence[str] | None = None,
        word_labels: str | None = None,
        answers: str | None = None,
        offsets: bool = False,
        token_type_ids: bool | None = None,
        columns: Mapping[str, int | None] | Sequence[str] | None = None,
        style: Literal["seq2seq", "causal"] | None = None,
        max_length: int | None = None,
        max_target_length: int | None = None,
        truncation: str | bool | None = None,
        truncation_side: Side | Mapping[str, Side] | None = None,
        overlap: int | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        label_all_tokens: bool = False,
        decoder_start_id: int | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        tools: str | Sequence[Mapping[str, object]] | None = None,
        system: str | Literal[False] | None = None,
        train_on: Literal["assistant", "last", "each", "all"] | None = None,
        add_generation_prompt: bool = False,
        chat_template: str | os.PathLike | None = None,
        chat_options: Mapping[str, object] | None = None,
        engine: Literal["auto", "reference"] = "auto",
    ) -> Self:
        """Add unpadded ``input_ids``, with ``token_type_ids`` for pairs and ``labels`` for targets.

        >>> import streamds as sds
        >>> sds.from_rows([{"q": "1+1=", "a": "2"}]).tokenize("bytes", "q", target="a", style="causal")[0]["labels"]
        [-100, -100, -100, -100, 50, 257]

        Args:
            tokenizer: A hub name, a path, ``"bytes"``, a function from text to ids, or an object of ``tokenizers``,
                ``transformers``, ``sentencepiece``, ``tiktoken`` or ``mistral_common``. With a
                ``transformers`` processor, the media of a chat or of a text with a target reach the model.
            text: The column to encode, ``"text"`` by default. ``"translation.en"`` reaches into a record.
            pair: A second text, laid out with the first as the tokenizer does for pairs.
            target: The text to train on. It needs a ``style``.
            messages: A column of conversations, for the tokenizer's chat template. Labels are the assistant's tokens.
            images: For a processor, the column or columns of pictures: by default ``"images"`` or ``"image"``.
            audio: The same for sounds, ``"audio"`` by default. Media may also lie in the messages.
            word_labels: A column of one label a word. ``text`` is then a column of lists of words.
            answers: A column of SQuAD-style answers, whose first becomes ``start_positions`` and ``end_positions``.
                They lie in the text that ``truncation`` cuts, which by default is ``pair``.
            offsets: Add ``offset_mapping``: each token's start and end in its text, in characters.
            token_type_ids: Whether to add them. By default pairs have them if the tokenizer's model takes them, and a
                single text has them if they are not all 0.
            columns: Several columns to encode apart, each into ``<name>_ids``, or a mapping from each to its own max
                length. A column of a ragged table, such as ``"lines.name"``, gets one list of ids a line.
            style: ``"seq2seq"`` makes the target the ``labels``. ``"causal"`` joins text and target, and trains on
                the target and the end token.
            max_length: The most ids in a row, special ones included. None never truncates.
            max_target_length: The same for ``"seq2seq"`` labels. The default is ``max_length``.
            truncation: Which of two texts to cut: one by its name, ``"longest_first"``, ``"only_first"`` or
                ``"only_second"``. ``"error"`` refuses rows that are too long. By default, the prompt of a chat or of a
                causal target loses its beginning before the answer is cut.
            truncation_side: ``"right"`` drops the end and ``"left"`` the beginning. A mapping gives a side by column.
            overlap: Instead of cutting a long row, make it several that share this many tokens.
            add_special_tokens: Whether to put the tokenizer's special ids around the text.
            split_special_tokens: Keep text such as ``"</s>"`` in the data as text. In a chat, turn markers always are.
            label_all_tokens: Give a word's label to all of its tokens, not just the first.
            decoder_start_id: The first of ``decoder_input_ids``; by default from the model's config. If that has
                none, or this is False, the model is left to make them.
            source_language: The token that marks an input's language, for tokenizers such as mBART's.
            target_language: The same for targets.
            tools: A column of JSON schemas for the chat template (``"tools"`` by default), or one list for all rows.
            system: A column of system prompts for chats (``"system"`` by default). False uses none.
            train_on: The turns of a chat to train on: ``"assistant"`` (the default), ``"last"`` or ``"all"``.
                ``"each"`` makes a row for each answer, so that each is trained with its own reasoning.
            add_generation_prompt: End each chat with the assistant's header and make no labels, for generating.
            chat_template: Jinja text, or a ``pathlib.Path`` to it, to use in place of the tokenizer's own.
            chat_options: More variables for the chat template, such as ``{"enable_thinking": False}``.
            engine: ``"reference"`` uses the ``tokenizers`` library alone. The ids are the same.
        """
        from streamds.stages.tokenize.options import TokenizeOptions

        return self._then(*TokenizeOptions(**locals()).stages(self._traits))

    def tokenize_completions(
        self,
        tokenizer: object,
        prompt: str | None = "prompt",
        completions: str | Sequence[str] = ("chosen", "rejected"),
        *,
        max_length: int | None = None,
        truncation: Literal["prompt", "completions", "error"] = "prompt",
        end_token: bool = True,
        style: Literal["seq2seq", "causal"] | None = None,
        add_special_tokens: bool = True,
        tools: str | Sequence[Mapping[str, object]] | None = None,
        system: str | Literal[False] | None = None,
        chat_template: str | os.PathLike | None = None,
        chat_options: Mapping[str, object] | None = None,
        engine: Literal["auto", "reference"] = "auto",
    ) -> Self:
        """Add ``input_ids`` and ``labels`` for a prompt with each of several answers, as texts or as chats.

        A batch has one line for each answer, with the first answers of all its rows first. Labels are -100 off the
        answers. The arguments that are not described here are those of ``tokenize``.

        >>> import streamds as sds
        >>> pairs = sds.from_rows([{"prompt": "1+1=", "chosen": "2", "rejected": "11"}])
        >>> next(iter(pairs.tokenize_completions("bytes").batch(1)))["labels"].tolist()
        [[-100, -100, -100, -100, 50, 257, -100], [-100, -100, -100, -100, 49, 49, 257]]

        Args:
            prompt: The column of prompts. With None, each completion is a whole conversation or text, and the prompt
                is the beginning that they share.
            completions: Several columns that hold one answer each, or one column that holds a list of answers. With
                a list, a batch's ``example_index`` says which of its rows each line belongs to.
            max_length: The most ids in a line. A prompt loses its beginning, alike for all its answers, and an
                answer loses its end. None never truncates.
            truncation: Which is cut first, ``"prompt"`` or ``"completions"``. Where that would leave nothing of it,
                both are cut. ``"error"`` refuses rows that are too long.
            end_token: End each answer as a model should learn to. Pass False to score choices.
            style: With ``"seq2seq"`` the prompt alone is ``input_ids``, and each answer is ``labels``. That is the
                default for the tokenizer of an encoder and decoder, such as T5's.
        """
        from streamds.stages.tokenize.completions import completions_stage

        return self._then(completions_stage(self._traits, SimpleNamespace(**locals())))

    def mask_tokens(self, rate: float = 0.15, *, mask: float = 0.8, random: float = 0.1, seed: int = 0) -> Self:
        """Masked language modelling, after ``tokenize`` or ``pack``, drawn anew for each row and epoch.

        Each token that is not special becomes a label with probability ``rate``. In the input, a share ``mask`` of
        these become the mask token and a share ``random`` a random token. The rest stay as they are.

        >>> import streamds as sds
        >>> sds.from_rows([{"text": "ab"}]).tokenize("bytes").mask_tokens(1.0, mask=1.0, random=0.0)[0]
        {'text': 'ab', 'input_ids': [258, 258, 257], 'labels': [97, 98, -100]}
        """
        from streamds.stages.objectives import MaskTokens

        return self._then(MaskTokens(self._traits, rate, mask, random, seed))

    def corrupt_spans(
        self, rate: float = 0.15, *, mean_span: float = 3.0, seed: int = 0, decoder_start_id: int | None = None
    ) -> Self:
        """T5's span corruption, after ``tokenize`` or ``pack``, drawn anew for each row and epoch.

        A share ``rate`` of each row's tokens is hidden, in spans of ``mean_span`` tokens on average. In the input a
        sentinel (``<extra_id_0>`` and so on) stands for each span; the labels are each sentinel and its span.
        ``decoder_start_id`` is as for ``tokenize``.

        >>> import streamds as sds
        >>> row = sds.from_rows([{"text": "twenty letters here."}]).tokenize("bytes").corrupt_spans()[0]
        >>> len(row["input_ids"]), len(row["labels"])
        (19, 5)
        """
        from streamds.stages.objectives import CorruptSpans

        return self._then(CorruptSpans(self._traits, rate, mean_span, seed, decoder_start_id))

    def pack(
        self,
        length: int,
        *,
        whole: bool | None = None,
        isolate: bool = False,
        cu_seqlens: bool = False,
        seq_idx: bool = False,
        keep: str | Iterable[str] = (),
        too_long: Literal["drop", "truncate", "split", "error"] | None = None,
        window: int | None = None,
        window_packs: int | None = None,
        end_id: int | None = None,
        start_id: int | None = None,
        shift: bool = False,
        task_ids: bool = False,
    ) -> "Stream":
        """Rows of exactly ``length`` tokens, for a causal language model. Columns not in ``keep`` are left behind.

        Plain text is joined with the end token and cut, giving ``input_ids``, ``attention_mask`` and ``labels``.
        Examples with targets stay whole and are fitted together, giving ``input_ids``, ``labels`` and
        ``position_ids`` that restart at each example. Their batches hold ``use_cache``, which is false, so that
        ``model(**batch)`` keeps them from attending to each other. A stored ``attention_mask`` or loss mask is obeyed.

        >>> import streamds as sds
        >>> [row["input_ids"] for row in sds.from_rows([{"text": "ab"}, {"text": "cde"}]).tokenize("bytes").pack(4)]
        [[97, 98, 257, 99], [100, 101, 257, 256]]

        Args:
            whole: Keep rows whole. By default, those with targets are.
            isolate: Give cut text restarting ``position_ids`` in place of a mask, as whole examples have.
            cu_seqlens: Isolate, and have ``batch`` add flash attention's ``cu_seq_lens_q/k`` and ``max_length_q/k``.
            seq_idx: Isolate, and add ``seq_idx``, which numbers the sequences for convolution and recurrent layers.
            keep: Columns with a number for each token, such as weights, to pack along. ``batch`` holds them too.
            too_long: For an example with targets that is longer than a pack: ``"error"``, the default, or ``"drop"`` or
                ``"truncate"``, both counted in ``Loader.stats``. ``"split"`` cuts it into full packs and a tail. Plain
                text is split, unless there is nothing else and both this and ``whole=True`` are given.
            window: How many whole examples are fitted at a time. By default, those of 16 to 256 packs.
            window_packs: In place of ``window``, fit enough examples at a time to fill so many packs.
            end_id: The id that ends each document, if not the tokenizer's. It is never doubled, nor added to a row
                that has labels of its own. Token files need none, and the rows of flat ones never get one.
            start_id: The id that begins each document, or True for the tokenizer's own. It is never doubled.
            shift: Make each label the next token, for a loss that does not shift labels itself. The last label of a
                pack is the first token of the next. Not for a transformers model, which shifts them.
            task_ids: Add ``task_ids``: each token's task, as its place in ``Loader.stats["tasks"]``. Padding has -1.
        """
        checks, given = packing_media(self._traits, SimpleNamespace(**locals()))
        return self._then(*checks, pack_stage(self._traits, given))

    # Batches and frameworks.

    def batch(
        self,
        size: int | None = None,
        *,
        keep: str | Iterable[str] | None = None,
        drop: str | Iterable[str] = (),
        drop_last: bool = False,
        pad_values: Mapping[str, float] | None = None,
        collate: Callable[[list[dict[str, Any]]], object] | None = None,
        max_tokens: int | None = None,
        bucket: bool | str = False,
        group_by: str | None = None,
        distinct: str | Iterable[str] = (),
        window: int | None = None,
        length: int | Mapping[str, int] | None = None,
        multiple_of: int = 1,
        side: Side | None = None,
        too_long: Literal["error", "truncate"] = "error",
        dtypes: Mapping[str, DTypeLike] | None = None,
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
            size: The rows in a batch; with ``max_tokens``, ``group_by`` or ``distinct``, the most it may have.
            drop: Columns that the batch should not hold, such as one that serves only ``bucket`` or ``group_by``.
            drop_last: Leave out a last batch that is short, and count its rows in ``Loader.stats``.
            pad_values: By column, what fills padding and nulls. Ids pad with the tokenizer's pad id, ``labels``
                with -100 and the rest with 0. Numbers with nulls stay a list unless they are named here.
            collate: A function from a list of rows to a batch of any kind, in place of padding. It gets all
                columns, or only the model's inputs and ``keep`` if that is given.
            max_tokens: The most tokens in a batch, padding and seq2seq labels included.
            bucket: Put rows of like length together, and such batches in a random order. Goes by ``input_ids``,
                or by the column named.
            group_by: A column whose value all rows of a batch share.
            distinct: Columns in which no two rows of a batch may agree, for in-batch negatives.
            window: How many rows ``bucket``, ``group_by``, ``distinct`` and ``max_tokens`` look at together. By
                default 100 batches, or 4,096 rows.
            length: Pad to this and not to the batch's longest: one number, or a dict by column.
            multiple_of: Round the padded length up to a multiple of this, where it is not fixed.
            side: ``"left"`` pads before the tokens, for generation. The default is the
                tokenizer's ``padding_side``, or the left for chats with ``add_generation_prompt``.
            too_long: For a list longer than ``length`` or ``lines``: ``"error"``, or ``"truncate"`` and count it.
            dtypes: By name in the batch, a NumPy type, as in ``{"input_ids": "int32"}``.
            table: The number columns of a ragged table: parallel lists, or fields such as ``"lines.price"``.
            lines: Pad tables to this many lines and not to the batch's longest.
        """
        return self._then(batch_stage(self._traits, SimpleNamespace(**locals())))

    def to_torch(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: "ProcessGroup | None" = None,
        uneven: Literal["pad", "drop", "keep"] | None = None,
        format: Literal["torch", "numpy"] = "torch",
    ) -> "TorchStream":
        """An ``IterableDataset`` that splits the stream among ranks, then among a ``DataLoader``'s workers.

        Each pass over it is the next epoch. It resumes exactly under torchdata's ``StatefulDataLoader``, on the
        same numbers of ranks and workers, on which its order also depends. ``Loader`` has neither limit.

        >>> import streamds as sds
        >>> from torch.utils.data import DataLoader
        >>> stream = sds.from_rows([{"id": n} for n in range(5)]).batch(2)
        >>> [batch["id"].tolist() for batch in DataLoader(stream.to_torch(), batch_size=None)]
        [[0, 1], [2, 3], [4]]

        Args:
            rank, world_size: By default those of ``group``, of torch.distributed, or of torchrun's variables. Where
                Accelerate splits the dataset, leave them out.
            uneven: ``"pad"``, ``"drop"`` or ``"keep"``, as for ``Loader``. The first is the default, and the first
                two need a stream whose length is known.
            format: ``"torch"`` or ``"numpy"``, for the arrays of batches.
        """
        from streamds.adapters.torch import TorchStream

        return TorchStream(self._recipe, rank, world_size, group, uneven, format)

    def to_tf(
        self, *, labels: str | Iterable[str] | None = None, element_spec: "Mapping[str, tf.TensorSpec] | None" = None
    ) -> "tf.data.Dataset":
        """These batches as a ``tf.data.Dataset``. Needs the ``tensorflow`` extra.

        Each pass over it is the next epoch. For workers, ranks and saved states, use ``Loader.to_tf``.

        Args:
            labels: Yield ``(inputs, labels)`` as Keras takes them, with this column, or a dict of these, as labels.
            element_spec: By name, a ``tf.TensorSpec`` in place of the one inferred from the first batches.

        Example::

            model.fit(stream.batch(32).to_tf(labels="labels"), epochs=3)
        """
        from streamds.adapters.tensorflow import to_tf

        return to_tf(self._recipe, labels=labels, element_spec=element_spec)

    # Looking at rows.

    def column(self, name: str, *, workers: int | None = None) -> Column:
        """One column: stored, nested (``"translation.en"``) or computed.

        ``workers`` is the number of threads for a stored column and of processes for a computed one. By default all
        cores are used where the data is large enough to gain from it.

        >>> import streamds as sds
        >>> sds.from_rows([{"text": "a"}, {"text": "abc"}]).tokenize("bytes").column("input_ids").lengths().max()
        4
        """
        return column(self._recipe, name, workers)

    def preview(self, n: int = 3, *, full: bool = False) -> "Preview":
        """The first rows as a model gets them: source, prompt, tokens, which are trained on and which were cut.

        Print the result, or let a notebook show it. Long values are shortened unless ``full``.

        >>> import streamds as sds
        >>> row = sds.from_rows([{"text": "abcd"}]).tokenize("bytes", max_length=3).preview(1).rows[0]
        >>> row.tokens, row.cut
        ({'input_ids': ['a', 'b', '</s>']}, {'text': ['c', 'd']})
        """
        from streamds.inspection.preview import preview

        return preview(self._recipe, n, full)

    def profile(self, sample: int | str | None = "16MiB") -> "Profile":
        """Token lengths, label balance, task shares, padding and the time of each stage.

        ``sample`` is how much to read: rows, stored bytes (then at most 100,000 rows), or None for the whole epoch.

        >>> import streamds as sds
        >>> profile = sds.from_rows([{"text": "a"}, {"text": "abcde"}]).tokenize("bytes").batch(2).profile()
        >>> profile.lengths[0].max, round(profile.padding, 2), profile.sampled
        (6, 0.33, False)
        """
        from streamds.inspection.profile import profile

        return profile(self._recipe, sample)

    def plan(self, *, tokens: float | None = None, steps: int | None = None, world_size: int = 1) -> "Forecast":
        """Forecast a run of so many ``tokens`` or ``steps``, or else of one epoch, from a sample of each task.

        The result has ``steps``, ``tokens`` and their likely ``error``, and in ``tasks[name]`` each task's ``tokens``
        and ``passes``. Tokens are counted over all ``world_size`` ranks, without padding.

        >>> import streamds as sds
        >>> stream = sds.from_rows([{"text": "abc"}] * 100).tokenize("bytes").repeat().pack(40).batch(2)
        >>> plan = stream.plan(tokens=1600, world_size=4)
        >>> plan.steps, plan.tasks[""].passes
        (5, 4.0)
        """
        from streamds.inspection.forecast import forecast

        return forecast(self._node, tokens, steps, world_size)

    # Keeping rows.

    def save(self, dest: str | os.PathLike[str], **options: Any) -> "Dataset":
        """Write this stream's rows as a new dataset, and return that. ``options`` are those of ``convert``.

        Random choices, such as which template a row gets, are made once and kept.

        >>> import streamds as sds, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     list(sds.from_rows([{"n": 1}, {"n": 2}]).filter(lambda row: row["n"] > 1).save(folder))
        [{'n': 2}]
        """
        from streamds.writing import convert

        return convert(self, dest, **options)

    def export(
        self,
        dest: str | os.PathLike[str] | IO[bytes],
        *,
        format: Literal["parquet", "jsonl", "csv", "tsv"] | None = None,
        raw: bool = False,
        overwrite: bool = False,
        storage_options: dict[str, object] | None = None,
    ) -> int:
        """Write this stream's rows to one file, and return how many there were.

        ``format`` is "parquet", "jsonl", "csv" or "tsv"; by default the name says, and ``.gz`` or ``.zst`` compresses.
        In CSV, text that a spreadsheet would run as a formula gets a leading ``'``, unless ``raw``.

        >>> import streamds as sds, io
        >>> file = io.BytesIO()
        >>> sds.from_rows([{"text": "=1+1", "n": -2}]).export(file, format="csv"), file.getvalue()
        (1, b"text,n\\n'=1+1,-2\\n")
        """
        from streamds.ingest.exporting import export
        from streamds.tables.frames import saved_rows

        return export(saved_rows(self._recipe), dest, format, raw, overwrite, storage_options)

    def in_memory(self) -> "Dataset":
        """Run the stream once, and hold its rows in memory. Random choices are made once and kept.

        >>> import streamds as sds
        >>> len(sds.from_rows([{"n": 1}, {"n": 2}]).filter(lambda row: row["n"] > 1).in_memory())
        1
        """
        from streamds.dataset import Dataset
        from streamds.tables.frames import in_memory

        return Dataset._from(in_memory(self._recipe))

    def to_arrow(self) -> "pa.Table":
        """All rows as a table, with label names in its metadata: ``ds.to_arrow()``."""
        from streamds.tables.frames import to_arrow

        return to_arrow(self._recipe)

    def to_pandas(self, *, label_names: bool = True) -> "pd.DataFrame":
        """All rows as a DataFrame: ``ds[:1000].to_pandas()``. Labels are categories, unless ``label_names=False``."""
        from streamds.tables.frames import to_pandas

        return to_pandas(self._recipe, label_names)

    def to_polars(self, *, label_names: bool = True) -> "pl.DataFrame":
        """All rows as a DataFrame: ``ds[:1000].to_polars()``. Labels are Enums, unless ``label_names=False``."""
        from streamds.tables.frames import to_polars

        return to_polars(self._recipe, label_names)

    # Python's and Arrow's protocols.

    def __iter__(self) -> Iterator[Any]:
        return whole_loop(self)

    def __len__(self) -> int:
        raise UnknownLength(NOT_INDEXED)

    def __getitem__(self, index: Any) -> object:
        """``stream["text"]`` is ``stream.column("text")``."""
        return column_in_brackets(self._recipe, index)

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> object:
            return missing_attribute(self, "Stream", name)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (type(self), pickling.dumps(self._node), self._epoch)

    def __repr__(self) -> str:
        return str(describe_stream(self._recipe))

    def _repr_html_(self) -> str:
        return describe_stream(self._recipe)._repr_html_()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        from streamds.tables.frames import arrow_stream

        return arrow_stream(self._recipe).__arrow_c_stream__(requested_schema)

    def __arrow_c_schema__(self) -> object:
        # Without this DuckDB goes by ``schema``, whose types for computed and untyped columns are not the stream's.
        from streamds.tables.frames import arrow_stream

        return arrow_stream(self._recipe).schema.__arrow_c_schema__()

    # Internal.

    @classmethod
    def _from(cls, node: Node, epoch: int = 0) -> Self:
        stream = cls.__new__(cls)
        stream._node, stream._epoch = node, epoch
        return stream

    @property
    def _recipe(self) -> Recipe:
        """All that the packages below this file are given of a stream."""
        return Recipe(self._node, self._epoch)

    @property
    def _traits(self) -> Traits:
        return self._node.traits

    def _sliced(self, cut: slice | None) -> Self:
        from streamds.dataset import Dataset

        return self._from(within_slice(self._node, cut, self._epoch, Dataset._from), self._epoch)

    def _then(self, *stages: Stage) -> Self:
        """This stream followed by ``stages``. A ``Dataset`` stays one only if they keep rows one for one."""
        node = followed_by(self._node, stages)
        kind = Stream if indexed_source(node) is None else type(self)
        return cast(Self, kind._from(node, self._epoch))


def _unpickle(kind: type[Stream], node: bytes, epoch: int) -> Stream:
    return kind._from(pickling.loads(node), epoch)
