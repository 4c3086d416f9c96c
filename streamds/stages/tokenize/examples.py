"""Reading a prompt and its completions from each row, as texts or as conversations.

A *completion* is one answer to a row's prompt. Each becomes a *line* of a batch, so a row has several lines.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column, ListArray
from streamds.columns.paths import TEXT, as_text_array, read_field, shown
from streamds.columns.ragged import as_lists, offsets_of, ranges
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.stages.ids import flattened, list_lengths
from streamds.text.chat.messages import JSON_CHAT, as_chat, without_nulls
from streamds.text.engines.texts import joined, matches


class CompletionExamples(NamedTuple):
    """The prompts and completions of some rows. Each is a text or a list of messages, alike within a row."""

    prompts: "Column | None"  # One for each row. None if the completions have their prompt in them.
    completions: Column  # One for each line.
    offsets: np.ndarray  # Row ``i`` has the lines ``offsets[i]:offsets[i + 1]``.

    @property
    def rows(self) -> np.ndarray:
        """The row of each line."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @property
    def is_chat(self) -> np.ndarray:
        """For each row, whether it holds conversations and not texts."""
        if isinstance(self.completions, pa.Array):
            return np.full(len(self.offsets) - 1, not cols.is_text(self.completions.type))
        return np.array([not isinstance(first, str) for first in self.completions[self.offsets[:-1]]])

    def with_shared_prompts(self, span: Span) -> "CompletionExamples":
        """With what a row's completions begin with as its prompt, unless the rows have prompts."""
        if self.prompts is not None:
            return self
        wholes, prompts, completions = cols.to_values(self.completions), [], []
        for row, (start, stop) in enumerate(pairwise(self.offsets.tolist())):
            shared = _shared_length(wholes[start:stop])
            if not shared and not isinstance(wholes[start], str):
                raise StreamdsError(
                    f"The conversations of {span.locate(row)} do not begin with the same turn and go on from it, so "
                    "they have no prompt. Name the column that holds the prompt, or filter such rows out."
                )
            prompts.append(wholes[start][:shared])
            completions += [whole[shared:] for whole in wholes[start:stop]]
        return CompletionExamples(cols.from_values(prompts), cols.from_values(completions), self.offsets)

    def whole_texts(self, span: Span) -> pa.Array:
        """Each line's prompt and completion as one text. All rows must hold texts."""
        completions = as_texts(self.completions, span, self.rows)
        if self.prompts is None:
            return completions
        prompts = as_texts(self.prompts, span, np.arange(len(span))).take(self.rows)
        return joined(prompts, completions)

    def whole_chats(self) -> Column:
        """Each line's prompt and completion as one conversation. All rows must hold conversations."""
        if self.prompts is None:
            return self.completions
        if isinstance(self.prompts, pa.Array) and isinstance(self.completions, pa.Array):
            (asked, asked_at), (answered, answered_at) = flattened(self.prompts), flattened(self.completions)
            if isinstance(messages := cols.concatenate([asked, answered]), pa.Array):
                starts = np.column_stack([asked_at[self.rows], len(asked) + answered_at[:-1]])
                counts = np.column_stack([np.diff(asked_at)[self.rows], np.diff(answered_at)])
                return as_lists(offsets_of(counts.sum(axis=1)), messages.take(ranges(starts.ravel(), counts.ravel())))
        pairs = zip(cols.to_values(self.prompts.take(self.rows)), cols.to_values(self.completions), strict=True)
        return cols.object_column([[*prompt, *completion] for prompt, completion in pairs])


def as_texts(column: Column, span: Span, rows: np.ndarray) -> pa.Array:
    """A column that is known to hold texts, of which number ``i`` is from row ``rows[i]`` of the span."""
    if isinstance(column, np.ndarray):
        column = as_text_array(column.tolist(), lambda at: span.locate(rows[at]), "a prompt or completion")
    return column.cast(TEXT)


def _shared_length(wholes: Sequence[Sequence[object]]) -> int:
    """How many turns or characters are prompt: those that all have in common, short of the last of any."""
    if not isinstance(wholes[0], str):
        wholes = without_nulls(wholes)
    elif len(wholes) == 1:  # A text on its own is all answer.
        return 0
    for length, items in enumerate(zip(*wholes, strict=False)):
        if items.count(items[0]) < len(items):
            # A space belongs to the word after it, as it does in tokens.
            return length - 1 if length and wholes[0][length - 1] == " " else length
    return max(min(map(len, wholes)) - 1, 0)


def read_examples(span: Span, prompt: str | None, completions: str | tuple[str, ...], user: str) -> CompletionExamples:
    """``completions`` is one column that holds a list of them, or several columns that hold one each."""
    prompts = None if prompt is None else _with_chats(read_field(span, prompt, user))
    if isinstance(completions, str):
        lines, offsets = _read_list(span, completions, user)
    else:
        stacked = cols.concatenate([read_field(span, name, user) for name in completions])
        lines = stacked.take(np.arange(len(stacked)).reshape(len(completions), -1).T.ravel())
        offsets = np.arange(len(span) + 1) * len(completions)
    lines = _with_chats(lines)
    columns = [lines] if prompts is None else [prompts, lines]
    if all(map(_holds_texts, columns)) or all(map(_holds_chats, columns)):
        return CompletionExamples(prompts, lines, offsets)

    values, asked = cols.to_values(lines), None if prompts is None else cols.to_values(prompts)
    for row, (start, stop) in enumerate(pairwise(offsets.tolist())):
        names = [completions] * (stop - start) if isinstance(completions, str) else completions
        found = list(zip(names, values[start:stop], strict=True))
        if prompt is not None and asked is not None:
            found.insert(0, (prompt, asked[row]))
        if fault := _fault_of(found, prompt is not None):
            raise StreamdsError(f"{user} cannot use {span.locate(row)}: {fault}.")
        if asked is not None and not isinstance(asked[row], str):
            values[start:stop] = map(_as_turns, values[start:stop])
    return CompletionExamples(prompts, cols.object_column(values), offsets)


def _with_chats(column: Column) -> Column:
    """Conversations that are stored as JSON text become lists."""
    texts: Any = column
    if isinstance(column, pa.Array) and not (_holds_texts(column) and matches(texts.cast(TEXT), JSON_CHAT).any()):
        return column
    return cols.object_column(list(map(as_chat, cols.to_values(column))))


def _read_list(span: Span, name: str, user: str) -> tuple[Column, np.ndarray]:
    column = read_field(span, name, user)
    items, offsets = flattened(column)
    is_bad = np.diff(offsets) == 0
    if not is_bad.any() and not _holds_texts(items) and not _holds_chats(items):
        # A list of messages is one conversation. Taking each message for a completion would be wrong in silence.
        is_bad = np.array([isinstance(item, dict) for item in cols.to_values(items.take(offsets[:-1]))])
    if is_bad.any():
        row = int(is_bad.argmax())
        raise StreamdsError(
            f"{user} needs a list of texts or of conversations in {name!r}, but {span.locate(row)} has "
            f"{shown(cols.to_values(column[row : row + 1])[0])}. Filter such rows out, or for a column that holds "
            f"one completion, pass completions=[{name!r}]."
        )
    return items, offsets


def _holds_texts(column: Column) -> bool:
    if isinstance(column, np.ndarray):
        return set(map(type, column)) == {str}
    return cols.is_text(column.type) and not column.null_count


def _holds_chats(column: Column) -> bool:
    """Whether each value is a list that is not empty. Its messages are checked when it is rendered."""
    if isinstance(column, np.ndarray):
        return set(map(type, column)) == {list} and all(column)
    return isinstance(column, ListArray) and bool(list_lengths(column).all())


def _fault_of(found: list[tuple[str, object]], has_prompt: bool) -> str | None:
    """``found`` has the row's prompt, if any, and its completions, each with the name of its column."""
    first_name, first = found[0]
    for number, (name, value) in enumerate(found):
        may_be_a_message = has_prompt and number > 0
        is_chat = isinstance(value, list | tuple) and bool(value) and all(isinstance(each, dict) for each in value)
        if not (isinstance(value, str) or is_chat or (may_be_a_message and isinstance(value, dict))):
            advice = "Filter such rows out, or fill them in with map"
            return f"{name!r} is {shown(value)}, where a text or a list of messages is needed. {advice}"
        answers_a_chat = has_prompt and not isinstance(first, str)
        if isinstance(value, str) != isinstance(first, str) and not answers_a_chat:
            advice = "If each completion is a whole conversation, pass prompt=None" if has_prompt else "Make them alike"
            return f"of {first_name!r} and {name!r}, one is text and one is a chat. {advice}"
    return None


def _as_turns(completion: object) -> object:
    """The answer to a conversation as a list of messages. Datasets also hold it as one message, or as its text."""
    if isinstance(completion, str):
        return [{"role": "assistant", "content": completion}]
    return [completion] if isinstance(completion, dict) else completion
