"""``tokenize(train_on="each")``: a row for each answer of a conversation, which ends with that answer."""

import json

import numpy as np

from streamds.columns import arrays as cols
from streamds.columns.paths import columns_of, read_field
from streamds.columns.span import Span
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import Traits
from streamds.text.chat.messages import as_chat, is_trained


class SplitTurns(RowStage):
    """Each answer then is a last turn, which templates write as the model generates it, with its reasoning."""

    verb = "split_turns"
    one_to_one = False
    multiplies = True

    def __init__(self, path: str) -> None:
        self.path, self.makes, self.reads = path, (path,), columns_of(path)

    def arguments(self) -> dict[str, object]:
        return {"messages": self.path}

    def traits(self, before: Traits) -> Traits:
        before.require_path(self.path, "tokenize")
        return before.adding([self.path])

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        made: list[list[object]] = []
        for row, chat in enumerate(cols.to_values(read_field(span, self.path, "tokenize"))):
            messages = listed if isinstance(listed := as_chat(chat), list | tuple) else []
            ends = [number + 1 for number, message in enumerate(messages) if is_trained(message)]
            # A row with no answer stays as it is, for ``tokenize`` to count or to refuse.
            made.append(
                [json.dumps(messages[:end]) if isinstance(chat, str) else messages[:end] for end in ends] or [chat]
            )
            if ends and ends[-1] < len(messages):
                notice = f'{span.locate(row)} goes on after its last answer, and train_on="each" leaves that out.'
                counters.count("messages_after_last_answer", len(messages) - ends[-1], notice)
        chats = cols.from_values([chat for chats in made for chat in chats])
        return span.expand(np.array(list(map(len, made)))).with_columns({self.path: chats})
