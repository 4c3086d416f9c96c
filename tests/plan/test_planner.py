from collections import Counter

import pytest

import streamds as sds
from streamds.plan.passes import planned
from streamds.recipe.nodes import Mix, Source


def by_tokens(tokenize=lambda task: task.tokenize("bytes"), **options):
    """Two tasks of 200 tokens each, in rows of 20 and of 4."""
    tasks = {"long": sds.from_rows([{"text": "x" * 19}] * 10), "short": sds.from_rows([{"text": "abc"}] * 50)}
    return sds.mix({name: tokenize(task) for name, task in tasks.items()}, weights=[1, 1], by="tokens", **options)


def scheduled(**options):
    return by_tokens(schedule={1000: [1, 9]}, **options)


@pytest.mark.parametrize(
    "later",
    [
        lambda stream: stream.select("task"),
        lambda stream: stream.drop("input_ids"),
        lambda stream: stream.rename(input_ids="ids"),
        lambda stream: stream.rename(input_ids="text", text="input_ids"),
        lambda stream: stream.map(lambda row: {"input_ids": (row["input_ids"] + [0] * 32)[:32]}),
        lambda stream: stream.map_batches(lambda rows: {"input_ids": [[1]] * len(rows["task"])}, size=3),
        lambda stream: stream.flat_map(lambda row: [{"task": row["task"]}]),
        lambda stream: stream.drop("input_ids").tokenize("bytes"),
        lambda stream: stream.with_format("numpy"),
    ],
)
def test_a_stage_after_a_schedule_keeps_the_shares_of_tokens(later):
    expected = [row["task"] for row in by_tokens()]
    assert Counter(expected) == {"long": 10, "short": 50}
    assert [row["task"] for row in later(scheduled())] == expected
    assert list(later(scheduled()).column("task")) == expected


def test_rows_without_tokens_share_the_weight_of_their_parent():
    halves = scheduled().flat_map(lambda row: [{"task": row["task"]}] * (2 if row["task"] == "long" else 1))
    assert Counter(row["task"] for row in halves) == {"long": 20, "short": 50}


def test_a_task_that_lost_its_ids_is_not_weighed_by_rows():
    stream = by_tokens(lambda task: task.tokenize("bytes").flat_map(lambda row: [{"text": row["text"]}]))
    with pytest.raises(sds.StreamdsError, match=r"mix\(by=\"tokens\"\) needs a column 'input_ids'"):
        list(stream)


def test_tokenized_columns_are_weighed_by_their_tokens():
    stream = by_tokens(lambda task: task.tokenize("bytes", columns=["text"]))
    assert Counter(row["task"] for row in stream) == {"long": 10, "short": 50}


def test_the_start_of_a_scheduled_mixture_can_be_held_in_memory():
    assert list(scheduled().take(5).in_memory()) == list(scheduled())[:5]


def test_packs_have_no_identity_even_once_they_are_corrupted():
    stream = sds.from_rows([{"text": "abc " * 40}]).tokenize("bytes").pack(32).corrupt_spans()
    assert list(stream.in_memory()) == list(stream)
    with pytest.raises(sds.StreamdsError, match="holdout cannot follow pack"):
        list(stream.holdout(0.5)[0])


def outline(node):
    """A planned recipe as text, with a star for each shuffle in a scan."""
    if isinstance(node, Source):
        return "rows"
    if isinstance(node, Mix):
        return f"mix({', '.join(map(outline, node.parts))}{', endless' * node.mixture.endless})"
    name = type(node.stage).__name__ + "*" * len(getattr(node.stage, "shuffles", ()))
    return f"{outline(node.before)}.{name if getattr(node.stage, 'verb', 'mix') == 'mix' else node.stage.verb}"


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda a: a.shuffle().map(dict).shuffle(seed=1), "rows.SourceScan**.map"),
        (lambda a: a.shuffle().take(5).shuffle().batch(2), "rows.SourceScan*.take.ShuffleGroups.FormBatches.batch"),
        (lambda a: sds.mix({"a": a, "b": a}, weights=[1, 0], cap=3).shuffle(), "mix(rows.SourceScan*.Cap.NameTask)"),
        (lambda a: sds.mix({"a": a}).filter(bool).repeat(), "mix(rows.SourceScan.NameTask).filter.repeat"),
        (
            lambda a: sds.mix({"a": a}, schedule={0: [1], 5: [2]}).filter(bool).batch(2).repeat(),
            "mix(rows.SourceScan.NameTask.filter, endless).FormBatches.batch",
        ),
    ],
)
def test_what_the_passes_make(make, expected):
    assert outline(planned(make(sds.from_rows([{"n": 1}] * 9))._node)) == expected
