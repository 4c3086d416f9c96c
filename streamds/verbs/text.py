"""The verbs that turn rows into text, and text into ids."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from streamds.arguments import whole_number
from streamds.errors import StreamdsError
from streamds.verbs.base import Verbs

# Each verb imports its stage when it is called, so that a program without text loads neither Jinja nor tokenizers.


class TextVerbs(Verbs):
    def prompt(self, *, seed: int = 0, examples: Any = None, shots: int | None = None, **fields: Any) -> Self:
        """Add fields made by templates, as each row is read.

        A field is a Jinja template, a ``pathlib.Path`` to one, a function of the row, or a list of these. One index
        is drawn per row and epoch for all lists, so they pair up and must be equally long.

        With ``shots``, templates also see ``examples``: that many rows, drawn per row and epoch from the dataset
        given as ``examples`` (by default this one), never the row itself. A later ``tokenize`` leaves some out where
        the prompt would pass its ``max_length``.

        >>> import streamds as sds
        >>> reviews = sds.from_rows([{"sentence": "A joy.", "label": 1}])
        >>> reviews.prompt(input="Is this positive? {{ sentence }}", target="{{ ['no', 'yes'][label] }}")[0]
        {'sentence': 'A joy.', 'label': 1, 'input': 'Is this positive? A joy.', 'target': 'yes'}
        """
        from streamds.stages.prompt.few_shot import Pool
        from streamds.stages.prompt.stage import Prompt

        seed = whole_number("seed", seed, None)
        if shots is None and examples is None:
            return self._then(Prompt(fields, self._traits, seed))
        if shots is None:
            raise StreamdsError("prompt was given examples. Say how many to show in each prompt, as in shots=4.")
        source: Any = self if examples is None else examples
        if not hasattr(source, "_take"):
            raise StreamdsError(
                f"Examples are drawn by row number, which takes a Dataset, not a {type(source).__name__}. Pass "
                "examples=sds.open(...) or examples=sds.from_rows([...]), with no shuffle or filter after it."
            )
        if not len(source):
            raise StreamdsError("The dataset to draw examples from has no rows.")
        pool = Pool(source._take, len(source), source._traits.columns, source._described())
        return self._then(Prompt(fields, self._traits, seed, pool, whole_number("shots", shots)))

    def tokenize(
        self,
        tokenizer: Any,
        text: str | None = None,
        *,
        pair: str | None = None,
        target: str | None = None,
        messages: str | None = None,
        word_labels: str | None = None,
        columns: Mapping[str, int | None] | Sequence[str] | None = None,
        style: str | None = None,
        max_length: int | None = None,
        max_target_length: int | None = None,
        truncation: str | bool | None = None,
        truncation_side: str | Mapping[str, str] | None = None,
        overlap: int | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        label_all_tokens: bool = False,
        decoder_start_id: int | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        tools: str | Sequence[Mapping[str, Any]] | None = None,
        train_on: str | None = None,
        add_generation_prompt: bool = False,
        chat_template: str | os.PathLike | None = None,
        chat_options: Mapping[str, Any] | None = None,
        engine: str = "auto",
    ) -> Self:
        """Add unpadded ``input_ids``, with ``token_type_ids`` for pairs and ``labels`` for targets.

        >>> import streamds as sds
        >>> sds.from_rows([{"q": "1+1=", "a": "2"}]).tokenize("bytes", "q", target="a", style="causal")[0]["labels"]
        [-100, -100, -100, -100, 50, 257]

        Args:
            tokenizer: A hub name, a path, a ``tokenizers`` or ``transformers`` object, or ``"bytes"``.
            text: The column to encode, ``"text"`` by default. ``"translation.en"`` reaches into a record.
            pair: A second text, laid out with the first as the tokenizer does for pairs.
            target: The text to train on. It needs a ``style``.
            messages: A column of conversations, for the tokenizer's chat template. Labels are the assistant's tokens.
            word_labels: A column of one label a word. ``text`` is then a column of lists of words.
            columns: Several columns to encode apart, each into ``<name>_ids``, or a mapping from each to its own max
                length. A column of a ragged table, such as ``"lines.name"``, gets one list of ids a line.
            style: ``"seq2seq"`` makes the target the ``labels``. ``"causal"`` joins text and target, and trains on
                the target and the end token.
            max_length: The most ids in a row, special ones included. None never truncates.
            max_target_length: The same for ``"seq2seq"`` labels. The default is ``max_length``.
            truncation: Which of two texts to cut: one by its name, ``"longest_first"``, ``"only_first"`` or
                ``"only_second"``. ``"error"`` refuses rows that are too long.
            truncation_side: ``"right"`` drops the end and ``"left"`` the beginning. A mapping gives a side by column.
            overlap: Instead of cutting a long row, make it several that share this many tokens.
            add_special_tokens: Whether to put the tokenizer's special ids around the text.
            split_special_tokens: Keep text such as ``"</s>"`` in the data as text. By default it becomes that token.
            label_all_tokens: Give a word's label to all of its tokens, not just the first.
            decoder_start_id: The first of ``decoder_input_ids``; by default from the model's config. If that has
                none, or this is False, the model is left to make them.
            source_language: The token that marks an input's language, for tokenizers such as mBART's.
            target_language: The same for targets.
            tools: A column of JSON schemas for the chat template (``"tools"`` by default), or one list for all rows.
            train_on: The turns of a chat to train on: ``"assistant"`` (the default), ``"last"`` or ``"all"``.
            add_generation_prompt: End each chat with the assistant's header and make no labels, for generating.
            chat_template: Jinja text, or a ``pathlib.Path`` to it, to use in place of the tokenizer's own.
            chat_options: More variables for the chat template, such as ``{"enable_thinking": False}``.
            engine: ``"reference"`` uses the ``tokenizers`` library alone. The ids are the same.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        from streamds.stages.tokenize.options import TokenizeOptions

        stream = self
        for stage in TokenizeOptions(**arguments).stages(self._traits):
            stream = stream._then(stage)
        return stream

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
