"""Token sequences before special ids are laid around them: cutting them to length, and laying them out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from streamds.buffers import pooled
from streamds.columns.ragged import Part, Ragged, copy_runs, offsets_of, ranges
from streamds.concurrency.forking import cached_property
from streamds.recipe.style import INPUT_IDS, LABELS, TOKEN_TYPE_IDS, Side
from streamds.recipe.traits import IGNORED_LABEL
from streamds.text import Slot

# Which of two parts gives up tokens. "joined" cuts them as if they were one, and "error" refuses to cut.
# "prompt_first" is ``Sequences.with_prompts_cut``.
Strategy: TypeAlias = Literal["longest_first", "only_first", "only_second", "joined", "prompt_first", "error"]
_LEAST_QUESTION = 16  # So many last tokens of a prompt stay behind its media. They hold the answer's header.


def special_count(layout: tuple[Slot, ...]) -> int:
    return sum(slot.sequence is None for slot in layout)


def layout_of(opening: Sequence[int] = (), ending: Sequence[int] = (), parts: int = 1) -> tuple[Slot, ...]:
    """So many parts in turn, between these special ids."""
    before, after = ([Slot(None, id, 0) for id in ids] for ids in (opening, ending))
    return (*before, *(Slot(part, None, 0) for part in range(parts)), *after)


def ids_around(layout: tuple[Slot, ...]) -> tuple[list[int], list[int]]:
    """The special ids before and after the text, in the layout of a single text."""
    ids = [slot.id for slot in layout if slot.id is not None]
    middle = next(place for place, slot in enumerate(layout) if slot.sequence is not None)
    return ids[:middle], ids[middle:]


@dataclass(frozen=True)
class Sequences:
    """One sequence a row, held as its parts and the layout that puts special ids around them."""

    parts: tuple[Part, ...]
    layout: tuple[Slot, ...]
    with_tools: frozenset[int] = frozenset()  # The rows whose prompts define tools.

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.parts[0].lengths + sum((part.lengths for part in self.parts[1:]), special_count(self.layout))

    def slot_start(self, place: int) -> np.ndarray:
        """For each sequence, how many tokens come before a slot of the layout."""
        widths = (1 if slot.sequence is None else self.parts[slot.sequence].lengths for slot in self.layout[:place])
        return np.zeros_like(self.lengths) + sum(widths)

    def part_start(self, part: int) -> np.ndarray:
        return self.slot_start([slot.sequence for slot in self.layout].index(part))

    def room_for(self, part: int, max_length: int) -> np.ndarray:
        """How many tokens a part may have if nothing else is cut."""
        return max_length - (self.lengths - self.parts[part].lengths)

    def truncated(
        self, max_length: int, strategy: Strategy, sides: Sequence[Side], favours_first: bool = False
    ) -> "Sequences":
        """Cut as ``tokenizers`` does."""
        room = max_length - special_count(self.layout)
        if len(self.parts) == 1:
            return replace(self, parts=(self.parts[0].cut(np.minimum(self.parts[0].lengths, room), sides[0]),))
        first, second = (part.lengths for part in self.parts)
        if strategy == "longest_first":
            # The odd token goes to the longer part, or the second of equals. Tokenizers in Python give it to the first.
            share = np.where(favours_first | (first > second), room - room // 2, room // 2)
            first = np.minimum(first, np.maximum(share, room - second))
        elif strategy == "only_first" or (strategy == "joined" and sides[0] == "left"):
            first = np.clip(room - second, 0, first)
        else:
            first = np.minimum(first, room)
        second = np.minimum(second, room - first)
        return replace(self, parts=(self.parts[0].cut(first, sides[0]), self.parts[1].cut(second, sides[1])))

    def with_prompts_cut(self, max_length: int, start_id: int | None) -> "Sequences":
        """Cut a prompt's beginning until its answer fits. A chat that begins with ``start_id`` still does."""
        first, (asked, shares) = self.parts[0], self._prompts(max_length)
        lost = np.where(self.lengths > max_length, asked - shares, 0)
        heads = (lost > 0) & (lost < asked) & (len(self.parts) == 1)
        heads[heads] = first.ids[first.starts[heads]] == start_id
        return self._with_gaps(heads.astype(np.int64), lost, max_length)

    def with_media_kept(self, max_length: int, marks: Sequence[int], from_left: bool) -> "Sequences":
        """Fit the rows whose cut would reach one of the ids ``marks``, by cutting the text after the last of them.

        That cut is the one of ``with_prompts_cut``, or else takes all that is too much ``from_left``.
        """
        first, (asked, shares) = self.parts[0], self._prompts(max_length)
        reach = self.lengths - max_length if from_left else asked - shares
        heads, lost, limits = np.zeros_like(asked), np.zeros_like(asked), self.lengths.copy()
        for row in np.flatnonzero(self.lengths > max_length):
            places = np.flatnonzero(np.isin(first.ids[first.starts[row] :][: asked[row]], marks))
            if len(places) and places[0] <= reach[row]:
                head = min(places[-1] + 2, asked[row])  # A template may close a picture with a token of its own.
                kept = max(shares[row], min(asked[row], head + _LEAST_QUESTION))
                if kept + special_count(self.layout) < max_length:
                    heads[row], lost[row], limits[row] = head, asked[row] - kept, max_length
        return self._with_gaps(heads, lost, limits)

    def _prompts(self, max_length: int) -> tuple[np.ndarray, np.ndarray]:
        """How many tokens each prompt has, and may keep. A chat's prompt is all that comes before its first target."""
        asked, answered = _first_turns(*self.parts) if len(self.parts) == 1 else (part.lengths for part in self.parts)
        return asked, prompt_share(asked, answered, max_length - special_count(self.layout))

    def _with_gaps(self, heads: np.ndarray, lost: np.ndarray, limits: np.ndarray | int) -> "Sequences":
        """Each prompt has ``lost`` the tokens after its first ``heads``, and what is still too long loses its end."""
        first, *others = self.parts
        ids = copy_runs(first.ids, first.starts, heads, first.ids.copy(), first.starts + lost)
        *others, last = first._replace(ids=ids).cut(first.lengths - lost, "left"), *others
        excess = np.maximum(self.lengths - lost - limits, 0)
        return replace(self, parts=(*others, last.cut(last.lengths - excess, "right")))

    def windows(self, part: int, max_length: int, overlap: int, side: Side) -> tuple["Sequences", np.ndarray]:
        """Each row as overlapping windows over one part, the other repeated; and how many each row became."""
        room, lengths = self.room_for(part, max_length), self.parts[part].lengths
        step = np.maximum(room - overlap, 1)  # Rows that fit need no step.
        counts = 1 - np.minimum(room - lengths, 0) // step
        rows = np.repeat(np.arange(len(counts)), counts)
        skipped = ranges(np.zeros_like(counts), counts) * step[rows]
        parts = [each.take(rows) for each in self.parts]
        rest = parts[part].cut(lengths[rows] - skipped, "left" if side == "right" else "right")
        parts[part] = rest.cut(np.minimum(rest.lengths, room[rows]), side)
        return replace(self, parts=tuple(parts)), counts

    def laid_out(self, with_type_ids: bool = False) -> dict[str, Ragged]:
        """``input_ids``, with ``token_type_ids`` if asked for and ``labels`` if a part has them."""
        offsets = offsets_of(self.lengths)
        if len(self.layout) == 1 and not with_type_ids:
            part, positions = self.parts[0], self.parts[0].positions()
            columns = {INPUT_IDS: part.ids, LABELS: part.labels}
            return {name: Ragged(values[positions], offsets) for name, values in columns.items() if values is not None}
        widths = np.ones((len(self.parts[0].lengths), len(self.layout)), np.int64)
        for place, slot in enumerate(self.layout):
            if slot.sequence is not None:
                widths[:, place] = self.parts[slot.sequence].lengths
        starts = offsets_of(widths.ravel())[:-1].reshape(widths.shape)
        made = {INPUT_IDS: pooled(offsets[-1], np.int32)}
        if with_type_ids:
            types = np.array([slot.type_id for slot in self.layout], np.int32)
            made[TOKEN_TYPE_IDS] = np.tile(types, len(widths)).repeat(widths.ravel())
        if any(part.labels is not None for part in self.parts):
            made[LABELS] = np.full(offsets[-1], IGNORED_LABEL, np.int32)
        for slot, places in zip(self.layout, starts.T, strict=True):
            if slot.sequence is None:
                made[INPUT_IDS][places] = slot.id
                continue
            part = self.parts[slot.sequence]
            copy_runs(part.ids, part.starts, part.lengths, made[INPUT_IDS], places)
            if part.labels is not None:
                copy_runs(part.labels, part.starts, part.lengths, made[LABELS], places)
        return {name: Ragged(values, offsets) for name, values in made.items()}


def prompt_share(prompts: np.ndarray, answers: np.ndarray, room: np.ndarray | int) -> np.ndarray:
    """How many tokens a prompt keeps: what its answer leaves of the room or, if that is nothing, up to half."""
    return np.minimum(prompts, np.where(answers < room, room - answers, room // 2))


def _first_turns(chats: Part) -> tuple[np.ndarray, np.ndarray]:
    """For each chat, how many tokens come before its first run of targets, and how many that run has."""
    if chats.labels is None:
        return chats.lengths, np.zeros_like(chats.lengths)
    stops = chats.starts + chats.lengths

    def following(flags: np.ndarray, starts: np.ndarray) -> np.ndarray:
        places = np.append(np.flatnonzero(flags), len(flags))
        return np.minimum(places[np.searchsorted(places, starts)], stops)

    begins = following(chats.labels != IGNORED_LABEL, chats.starts)
    return begins - chats.starts, following(chats.labels == IGNORED_LABEL, begins) - begins


def count_by_row(flags: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """How many of each row's flags are set."""
    return np.diff(np.searchsorted(np.flatnonzero(flags), offsets))
