"""Seeded random recipes, each with a plain model of the rows that it should give.

To test a new verb, add a line to ``VERBS``. A line says when the verb may be used in terms of these facts:

    dataset    rows can be reached by number        tokens     rows are tokenized
    ordered    the model knows the rows' order      packed     rows are packs
    shuffled   the order differs between epochs     mixed      rows have a ``task``
    uncounted  only reading tells the count         scheduled  a mixture's weights change as batches go by
    lines      a row has several sequences         sequential a source can only be read from its start
    repeated   the stream has several passes
    inexact    the model knows only which rows may come, and not how often

The generator makes only recipes that are valid, so a refusal is a failure too.
"""

import random
import re
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import pyarrow.compute as pc

import streamds as sds
from streamds.sources.interface import RECORD_BITS
from tests.ingest.in_place.writing import SUFFIXES, encoded, parquet, put
from tests.numbered import numbered

# The rows in each shard or file. ``open_sources`` makes them.
SOURCES = {"one_shard": [23], "uneven": [1, 30, 9], "many_shards": [7] * 9, "memory": [29], "joined": [9, 5, 12]}
SOURCES |= {"parquet": [2, 25, 11], "indexed": [13, 1, 20], "jsonl": [31, 6], "gzip": [5, 17, 9, 1], "tar": [12, 21]}
_SEQUENTIAL = ("jsonl", "gzip", "tar")
_FEWEST_ROWS, _MOST_ROWS = 8, 300

# These are what the code of a recipe may name, besides the sources.
FUNCTIONS = {
    "sds": sds,
    "shout": lambda row: {"text": row["text"].upper()},
    "lengthen": lambda row, rng: {"text": row["text"] + "!" * int(rng.integers(5))},
    "reverse_all": lambda rows: {"text": [text[::-1] for text in rows["text"]]},
    "as_chat": lambda row: [{"role": role, "content": row["text"][:5]} for role in ("user", "assistant")],
    "most": lambda row: row["id"] % 4 != 0,
    "most_by_expression": pc.bit_wise_and(pc.field("id"), 3) > 0,
    "up_to_two": lambda row: [row] * (row["id"] % 3),
}


class Verb(NamedTuple):
    """Facts are given as words with spaces between them."""

    code: str
    model: Callable[[list], list] = list  # From the (task, id) of each row before to those after.
    needs: str = ""
    unless: str = ""
    adds: str = ""
    ends: str = ""


def _most(rows):
    return [(task, id) for task, id in rows if id % 4]


def _up_to_two(rows):
    return [(task, id) for task, id in rows for _ in range(id % 3)]


VERBS = [
    Verb("[3:]", lambda rows: rows[3:], needs="dataset ordered"),
    Verb("[::-2]", lambda rows: rows[::-2], needs="dataset ordered"),
    Verb(".permute(1)", needs="dataset", adds="shuffled", ends="ordered"),
    Verb(".sort('id', reverse=True)", lambda rows: sorted(rows, reverse=True), needs="dataset"),
    Verb(".deduplicate('id')", lambda rows: list(dict.fromkeys(rows)), needs="dataset"),
    Verb(".train_test_split(3)['train']", needs="dataset", adds="inexact", ends="ordered"),
    Verb(".shuffle(buffer=12)", adds="shuffled", ends="dataset ordered"),
    Verb(".shuffle(buffer='2KiB', seed=2)", adds="shuffled", ends="dataset ordered"),
    Verb(".take(19)", lambda rows: rows[:19], needs="ordered", unless="uncounted"),
    Verb(".take(17)", unless="ordered uncounted", adds="inexact"),
    Verb(".skip(2)", lambda rows: rows[2:], needs="ordered", unless="uncounted shuffled"),
    Verb(".repeat(2)", lambda rows: rows * 2, unless="scheduled", adds="repeated", ends="dataset"),
    Verb(".holdout(0.1)[0]", unless="packed", adds="uncounted inexact", ends="dataset ordered"),
    Verb(".map(shout)", unless="packed"),
    Verb(".map(lengthen, with_rng=True)", unless="packed"),
    Verb(".map_batches(reverse_all, size=5)", unless="packed"),
    Verb(".filter(most)", _most, unless="packed", adds="uncounted", ends="dataset"),
    Verb(".filter(most_by_expression)", _most, unless="packed", adds="uncounted", ends="dataset"),
    Verb(".flat_map(up_to_two)", _up_to_two, unless="packed", adds="uncounted", ends="dataset"),
    Verb(".rename(text='other').rename(other='text')", unless="packed"),
    Verb(".prompt(text=['Q: {{ text }}', '{{ text }}?'])", unless="tokens"),
    Verb(".tokenize('bytes')", unless="tokens", adds="tokens"),
    Verb(".tokenize('bytes', max_length=12)", unless="tokens", adds="tokens"),
    Verb(
        ".tokenize_completions('bytes', 'text', ['text', 'text'], max_length=20)", unless="tokens", adds="tokens lines"
    ),
    Verb(
        ".prompt(chat=as_chat).tokenize('bytes', messages='chat', system='text', train_on='each', max_length=40)",
        unless="tokens",
        adds="tokens uncounted",
        ends="dataset",
    ),
    Verb(".pack(48)", needs="tokens", unless="packed lines", adds="packed uncounted", ends="dataset ordered"),
    Verb(
        ".pack(24, shift=True, start_id=1)",
        needs="tokens",
        unless="packed lines",
        adds="packed uncounted",
        ends="dataset ordered",
    ),
    Verb(
        ".pack(48, whole=True, window=10, too_long='truncate')",
        needs="tokens",
        unless="packed lines",
        adds="packed uncounted",
        ends="dataset ordered",
    ),
    Verb(
        ".pack(16, too_long='split', window_packs=3, seq_idx=True)",
        needs="tokens",
        unless="packed lines",
        adds="packed uncounted",
        ends="dataset ordered",
    ),
]

# The code of a mixture is its further arguments, for two tasks.
MIXTURES = [
    Verb(""),
    Verb(", weights=[3, 1]", adds="inexact"),
    Verb(", temperature=2, until='first'", adds="inexact"),
    Verb(", weights=[1, 2], by='tokens'", needs="tokens", adds="inexact uncounted"),
    Verb(", schedule={0: [1, 4], 3: [2, 1]}", adds="inexact uncounted scheduled"),
    Verb(", schedule={0: [1, 1], 2: [1, 3]}, by='tokens'", needs="tokens", adds="inexact uncounted scheduled"),
    Verb(
        ", schedule={0: [1, 2], 900: [3, 1]}, schedule_by='tokens', ramp=True",
        needs="tokens",
        adds="inexact uncounted scheduled",
    ),
]

BATCHES = [
    Verb(".batch(3)"),
    Verb(".batch(5, drop_last=True)", unless="packed", adds="inexact"),
    Verb(".batch(4, bucket=True, window=12)", needs="tokens"),
    Verb(".batch(max_tokens=96, window=20)", needs="tokens", unless="scheduled", adds="uncounted"),
    Verb(".batch(3, distinct='text', drop='text', window=9)", unless="packed scheduled", adds="uncounted"),
]


class Sample(NamedTuple):
    """A recipe as Python code, the (task, id) of the rows that it gives, and the facts that hold of it."""

    code: str
    rows: list
    facts: frozenset

    def allows(self, verb):
        fits = self.facts.issuperset(verb.needs.split()) and self.facts.isdisjoint(verb.unless.split())
        return fits and _FEWEST_ROWS <= len(verb.model(self.rows)) <= max(_MOST_ROWS, len(self.rows))

    def then(self, verb):
        facts = self.facts.union(verb.adds.split()).difference(verb.ends.split())
        if "sequential" in facts and facts & {"repeated", "mixed"}:  # Its lanes cannot tell each other's counts.
            facts |= {"uncounted"}
        return Sample(self.code + verb.code, verb.model(self.rows), facts)

    def choose(self, chance, verbs):
        return chance.choice([verb for verb in verbs if self.allows(verb)])

    def row_at(self, origin):
        """The (task, id) of a batch's origin. A sequential source numbers each file's rows anew."""
        name = dict(re.findall(r"(?:^|'([ab])': )(\w+)", self.code))[origin.task]
        file, row = divmod(origin.row, 1 << RECORD_BITS)
        return origin.task, sum(SOURCES[name][:file]) + row

    def build(self, sources):
        return eval(self.code, FUNCTIONS | sources)


class Case(NamedTuple):
    rows: Sample
    batches: Sample  # The same recipe with ``batch`` at its end.
    lanes: int


LINES = VERBS + MIXTURES + BATCHES


def open_sources(folder):
    """By name, a source of each kind. All have the rows of ``numbered``."""
    sources = {name: numbered(folder / name, SOURCES[name], 4) for name in ("one_shard", "uneven", "many_shards")}
    rows = list(sources["many_shards"])
    for name in ("parquet", "indexed", *_SEQUENTIAL):
        for file, (start, stop) in enumerate(pairwise(accumulate(SOURCES[name], initial=0))):
            some = rows[start:stop]
            if name == "tar":  # A member is read as a number only under some suffixes.
                some = [{"index": row["id"], "text": row["text"]} for row in some]
            data = encoded(name, some) if name in _SEQUENTIAL else parquet(some, 4)
            put(folder / name / f"part-{file}.{SUFFIXES.get(name, 'parquet')}", data)
        sources[name] = (sds.index if name == "indexed" else sds.open)(folder / name)
    sources["tar"] = sources["tar"].rename(index="id").select("id", "text")
    sources["memory"] = sds.from_rows(rows[:29])
    last = sds.open(put(folder / "last.parquet", parquet(rows[14:26], 4)))
    sources["joined"] = sds.concat([numbered(folder / "first", 9, 4), sds.from_rows(rows[9:14]), last])
    return sources


def random_case(seed):
    """A case that uses line ``seed`` of the tables, counted round, so that few seeds reach them all."""
    chance, featured = random.Random(seed), LINES[seed % len(LINES)]
    for _ in range(5000):
        case = _any_case(chance)
        if featured.code in case.batches.code:
            return case
    raise AssertionError(f"No recipe has the facts that {featured.code} needs.")


def _any_case(chance):
    start = _mixture(chance) if chance.random() < 0.5 else _source(chance)
    rows = _extended(chance, start, VERBS, chance.randint(0, 5))
    return Case(rows, rows.then(rows.choose(chance, BATCHES)), chance.choice([1, 2, 3]))


def _source(chance):
    name = chance.choice(list(SOURCES))
    facts = frozenset(["sequential" if name in _SEQUENTIAL else "dataset", "ordered"])
    return Sample(name, [("", id) for id in range(sum(SOURCES[name]))], facts)


def _extended(chance, sample, verbs, count):
    for _ in range(count):
        sample = sample.then(sample.choose(chance, verbs))
    return sample


def _mixture(chance):
    # Tasks must agree in being tokenized and packed, so no task chooses that for itself.
    verbs = [verb for verb in VERBS if {"tokens", "packed"}.isdisjoint(verb.adds.split())]
    tasks = {name: _extended(chance, _source(chance), verbs, chance.randint(0, 3)) for name in "ab"}
    if chance.random() < 0.6:
        tokenize = chance.choice([verb for verb in VERBS if "tokens" in verb.adds.split()])
        tasks = {name: task.then(tokenize) for name, task in tasks.items()}
    rows = [(name, id) for name, task in tasks.items() for _, id in task.rows]
    facts = frozenset(["mixed"]).union(*(task.facts for task in tasks.values())) - {"dataset", "ordered"}
    mixed = Sample(f"sds.mix({{'a': {tasks['a'].code}, 'b': {tasks['b'].code}}}", rows, facts)
    mixed = mixed.then(mixed.choose(chance, MIXTURES))
    return mixed._replace(code=mixed.code + ")")
