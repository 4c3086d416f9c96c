"""WordPiece and Unigram in NumPy, on many pieces of text at once. A piece is a list of code points, never empty."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from streamds.columns.ragged import Ragged, offsets_of
from streamds.text.engines.numbering import Numbering
from streamds.text.engines.reference import Reference, ragged_of
from streamds.text.engines.settings import UnigramModel
from streamds.text.engines.texts import code_points, rows_holding, strings_of, with_rows

# NumPy pays by the call, and makes some for each character of the longest piece. These are left to the reference.
FEWEST_CHARACTERS = 1000
_LONGEST_PIECE = 200
_CHARACTERS_AT_ONCE = 1 << 15  # Unigram's lattice takes a few hundred bytes for each.


def _edges(nodes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return ((nodes + 1 << 21) | codes).view(np.uint64)


class _Trie:
    """A vocabulary by its characters. A node is the number of the edge that leads to it, and the root is 0."""

    def __init__(self, tokens: list[str], ids: np.ndarray) -> None:
        self._edges = Numbering(width=1)
        spelled = code_points(tokens)
        nodes, lengths = np.zeros(len(tokens), np.int64), spelled.lengths
        self.depth = int(lengths.max())
        rows = np.arange(len(tokens))
        for depth in range(self.depth):
            rows = rows[lengths[rows] > depth]
            edges = _edges(nodes[rows], spelled.values[spelled.offsets[rows] + depth])
            self._edges.add(edges)
            nodes[rows] = self._edges.find(edges)
        self._ids = np.full(self._edges.count, -1, np.int32)
        self._ids[nodes] = ids

    def node(self, prefix: str) -> int:
        """Where a prefix leads. If no token has it, that is a node with no edges."""
        node = 0
        for character in prefix:
            node = self._edges.find(_edges(np.array([node]), np.array([ord(character)])))[0] or self._edges.count
        return node

    def matches(self, pieces: Ragged, nodes: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Every token within a piece, shortest first: a length, and the last characters and ids of tokens that long.

        ``nodes`` says for each character where in the trie the tokens that start with it are.
        """
        goes_on = np.ones(len(nodes), bool)
        goes_on[pieces.offsets[1:] - 1] = False
        at, length = np.arange(len(nodes)), 1
        while len(at):
            nodes = self._edges.find(_edges(nodes, pieces.values.take(at)))
            reached = np.flatnonzero(nodes > 0)
            at, nodes = at.take(reached), nodes.take(reached)
            ids = self._ids.take(nodes)
            whole = np.flatnonzero(ids >= 0)
            yield length, at.take(whole), ids.take(whole)
            inside = np.flatnonzero(goes_on.take(at))
            at, nodes, length = at.take(inside) + 1, nodes.take(inside), length + 1


def _walk(first: np.ndarray, stop: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Mark each position on the way from every ``first`` up to its ``stop``."""
    visited = np.zeros(len(steps), bool)
    while len(first):
        visited[first] = True
        first = first + steps[first]
        going = first != stop
        first, stop = first[going], stop[going]
    return visited


def _chosen(ids: np.ndarray, chosen: np.ndarray, pieces: Ragged) -> Ragged:
    return Ragged(ids[chosen], offsets_of(chosen)[pieces.offsets])


class _WordPiece:
    """Takes the longest token from the left, again and again."""

    def __init__(self, reference: Reference) -> None:
        model, vocabulary = reference.backend.model, reference.backend.get_vocab(with_added_tokens=False)
        self._trie = _Trie(list(vocabulary), np.array(list(vocabulary.values())))
        self._continuation = self._trie.node(model.continuing_subword_prefix)
        self._unknown = vocabulary.get(model.unk_token, -1)
        self._longest = model.max_input_chars_per_word

    def encode(self, pieces: Ragged) -> Ragged:
        size, starts = len(pieces.values), pieces.offsets[:-1]
        nodes = np.full(size, self._continuation, np.int64)
        nodes[starts] = 0
        ids, lengths = np.full(size, -1, np.int32), np.ones(size, np.int64)
        for length, lasts, found in self._trie.matches(pieces, nodes):
            ids[lasts - (length - 1)], lengths[lasts - (length - 1)] = found, length
        chosen = _walk(starts, pieces.offsets[1:], lengths)
        unknown = rows_holding(chosen & (ids < 0), pieces.offsets) | (pieces.lengths > self._longest)
        chosen &= ~np.repeat(unknown, pieces.lengths)
        chosen[starts], ids[starts[unknown]] = True, self._unknown
        return _chosen(ids, chosen, pieces)


class _Unigram:
    """Takes the tokens whose scores have the highest sum: added in the reference's order, with its ties."""

    def __init__(self, settings: UnigramModel) -> None:
        tokens, scores = zip(*settings["vocab"], strict=True)
        self._trie = _Trie(list(tokens), np.arange(len(tokens)))
        self._scores = np.array([*scores, min(scores) - 10.0])  # The last, id -1, is a character that no token spells.
        self._unknown = -1 if settings["unk_id"] is None else settings["unk_id"]
        self._spells_bytes = settings["byte_fallback"]

    def encode(self, pieces: Ragged) -> Ragged:
        size, starts, lengths = len(pieces.values), pieces.offsets[:-1], pieces.lengths
        matches = list(self._trie.matches(pieces, np.zeros(size, np.int64)))
        width = len(matches)

        # The lattice has a row for each character: those that come first in their pieces, then the second, and so on.
        # Long pieces come first, so each step of the search is on a slice. Column -n is the token n characters long.
        rank = np.empty(len(starts), np.int64)
        rank[np.argsort(-lengths, kind="stable")] = np.arange(len(starts))
        place = np.arange(size) - np.repeat(starts, lengths)
        blocks = offsets_of(np.bincount(place))
        rows = blocks[place] + np.repeat(rank, lengths)
        sums = np.full((size, width), -np.inf)
        sums[:, -1] = self._scores[-1]
        tokens = np.full((size, width), -1, np.int32)
        for length, lasts, found in matches:
            cells = rows.take(lasts) * width + (width - length)
            sums.ravel()[cells], tokens.ravel()[cells] = self._scores.take(found), found

        columns, before = np.empty(size, np.int64), np.zeros((len(starts), width))
        for start, stop in zip(blocks[:-1].tolist(), blocks[1:].tolist(), strict=True):
            block, before = sums[start:stop], before[: stop - start]
            block += before
            best = columns[start:stop] = block.argmax(1)  # Of equal sums, the one with the longest last token.
            before[:, :-1] = before[:, 1:]
            before[:, -1] = block[np.arange(stop - start), best]

        columns = columns[rows]
        ids = tokens.ravel().take(rows * width + columns)
        chosen = _walk(pieces.offsets[1:] - 1, starts - 1, columns - width)
        unknown = chosen & ((ids < 0) | (ids == self._unknown))
        # Unknown tokens side by side become one.
        chosen &= ~(unknown & unknown[np.arange(size) + columns - width] & (place >= width - columns))
        ids[unknown] = -1 if self._spells_bytes else self._unknown
        return _chosen(ids, chosen, pieces)


class Model:
    """A tokenizer's model: in NumPy where that is written and pays, and otherwise the reference's own."""

    def __init__(self, reference: Reference) -> None:
        self._tokenize = reference.backend.model.tokenize
        self._in_numpy: _WordPiece | _Unigram | None = None
        if reference.unigram:
            self._in_numpy = _Unigram(reference.unigram)
        elif type(reference.backend.model).__name__ == "WordPiece":
            self._in_numpy = _WordPiece(reference)

    def _one_by_one(self, pieces: Ragged) -> Ragged:
        return ragged_of([[token.id for token in self._tokenize(piece)] for piece in strings_of(pieces)])

    def encode(self, pieces: Ragged) -> Ragged:
        if self._in_numpy is None or len(pieces.values) < FEWEST_CHARACTERS:
            return self._one_by_one(pieces)
        long = pieces.lengths > _LONGEST_PIECE
        short = pieces.cut(pieces.offsets[:-1], np.where(long, 1, pieces.lengths)) if long.any() else pieces
        marks = np.arange(0, len(short.values), _CHARACTERS_AT_ONCE)
        bounds = np.unique([*np.searchsorted(short.offsets, marks), len(long)])
        parts = [self._in_numpy.encode(_rows(short, start, stop)) for start, stop in pairwise(bounds)]
        ids = Ragged(np.concatenate([p.values for p in parts]), offsets_of(np.concatenate([p.lengths for p in parts])))
        left = np.flatnonzero(long | rows_holding(ids.values < 0, ids.offsets))  # -1 asks for the reference.
        return with_rows(ids, left, self._one_by_one(pieces.take(left))) if len(left) else ids


def _rows(lists: Ragged, start: int, stop: int) -> Ragged:
    offsets = lists.offsets[start : stop + 1]
    return Ragged(lists.values[offsets[0] : offsets[-1]], offsets - offsets[0])
