"""What each step of the whole job gets of each task of a mixture."""

import json
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamds as sds
from tests.numbered import ids, loader, numbered, plain, resumed

PACK = 8


def rows(count, first=0):
    return sds.from_rows(pa.table({"id": range(first, first + count)}))


def documents(task, lengths):
    """Stored ids, each of which is the task's number."""
    return sds.from_rows([{"input_ids": [task] * int(length)} for length in lengths])


def amounts(batches, tasks):
    """Each task's rows in some batches, or its packs' worth of tokens."""
    found = [batch["task_ids"].ravel() if "task_ids" in batch else batch["id"] // 10_000 for batch in batches]
    return np.bincount(np.concatenate(found), minlength=tasks) / (PACK if "task_ids" in batches[0] else 1)


def fractions(weights):
    return np.array(weights) / sum(weights)


@pytest.mark.parametrize("lanes", [1, 2, 7, 12, 64])
@settings(max_examples=3)
@given(st.integers(0, 10**6))
def test_each_step_has_the_asked_shares(lanes, seed):
    chance = np.random.default_rng([lanes, seed])
    count, size = int(chance.integers(2, 3 + 48 // (lanes + 5))), int(chance.choice([1, 1, 3]))
    kind, schedule = chance.choice(["known", "filtered", "tokens"]), chance.choice(["none", "keys", "ramp"])
    by_tokens = kind == "tokens" and schedule != "none" and bool(chance.integers(2))
    first, second, third, given = (fractions(chance.lognormal(0, 1.5, count)).tolist() for _ in range(4))
    keys, tasks = [0, 2, 7], {}  # In steps.
    for task in range(count):
        data = rows(int(chance.integers(200, 900)), 10_000 * task)
        if kind == "tokens":
            data = documents(task, 1 + chance.lognormal(chance.uniform(1, 4), 0.7, 200))
        tasks[f"t{task}"] = data.filter(lambda row: row["id"] % 3) if kind == "filtered" else data

    def build(**batching):
        options = {"weights": first, "by": "tokens" if kind == "tokens" else "rows"}
        if schedule != "none":
            step = lanes * (size * PACK if by_tokens else 1)
            options |= {"schedule": {keys[1] * step: second, keys[2] * step: third}, "ramp": bool(schedule == "ramp")}
            options |= {"schedule_by": "tokens" if by_tokens else "batches"}
        stream = sds.mix(tasks, **options).shuffle().repeat()
        return (stream.pack(PACK, end_id=99, task_ids=True) if kind == "tokens" else stream).batch(size, **batching)

    def asked(step):
        if schedule == "ramp":
            return np.array([np.interp(step + 0.5, keys, own) for own in zip(first, second, third, strict=True)])
        return np.array(first if schedule == "none" or step < keys[1] else second if step < keys[2] else third)

    running = loader(build(), lanes=lanes)
    batches = iter(running)
    for step in range(10):
        if step in (3, 5):
            running = resumed(build(drop_last=step == 5), running.state_dict(), allow_changes=step == 5)
            batches = iter(running)
        elif step == 8:
            running.set_weights(given)
        expected = lanes * size * (asked(step) if step < 8 else np.array(given))
        assert np.abs(amounts(list(islice(batches, lanes)), count) - expected).max() <= 2 * size


@pytest.mark.parametrize(
    "build",
    [
        lambda tasks: sds.mix(tasks),
        lambda tasks: sds.mix(tasks).repeat(),
        lambda tasks: sds.mix(tasks, weights=[6, 3, 1], until="first").repeat(3),
        lambda tasks: sds.mix(tasks, weights=[6, 3, 1]).repeat().skip(64).take(1500),
        lambda tasks: sds.mix(
            {"ab": sds.mix({name: tasks[name] for name in "ab"}, weights=[2, 1]), "c": tasks["c"]}, weights=[9, 1]
        ),
    ],
)
def test_known_counts_have_the_shares_in_every_shape_of_recipe(build):
    tasks = {"a": rows(606), "b": rows(303, 10_000), "c": rows(101, 20_000)}
    batches = iter(loader(build(tasks).batch(1), lanes=32))
    for _ in range(31):
        assert np.abs(amounts(list(islice(batches, 32)), 3) - [19.2, 9.6, 3.2]).max() <= 2


@pytest.mark.parametrize("nested", [False, True])
def test_weights_count_the_rows_that_pass_a_later_filter(nested):
    mixture = sds.mix({"a": rows(600), "b": rows(600, 10_000)}, weights=[1, 3]).shuffle()
    stream, expected = mixture.filter(lambda row: row["id"] < 10_000 or row["id"] % 6 == 0), [4, 12, 0]
    if nested:
        stream, expected = sds.mix({"ab": stream, "c": rows(600, 20_000)}, weights=[1, 1]), [2, 6, 8]
    batches = iter(loader(stream.repeat().batch(1), lanes=16))
    for _ in range(20):
        assert np.abs(amounts(list(islice(batches, 16)), 3) - expected).max() <= 1


def test_weights_count_the_rows_that_a_later_flat_map_makes():
    mixture = sds.mix({"a": rows(600), "b": rows(600, 10_000)}, weights=[1, 3])
    stream = mixture.flat_map(lambda row: [row] * (5 if row["task"] == "a" else 1))
    batches = iter(loader(stream.batch(1), lanes=16))
    for _ in range(20):
        assert np.abs(amounts(list(islice(batches, 16)), 2) - [4, 12]).max() <= 1


def chats(answers):
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    return sds.from_rows([{"messages": turns * answers, "text": "word " * 4 * answers}] * 64)


@pytest.mark.parametrize(
    "options", [{"text": "text", "max_length": 24, "overlap": 2}, {"messages": "messages", "train_on": "each"}]
)
def test_weights_count_the_rows_that_a_later_tokenize_makes(options):
    def tasks(**weighing):
        mixture = sds.mix({"long": chats(5), "short": chats(1)}, **weighing)
        return [row["task"] for row in loader(mixture.tokenize("bytes", **options), lanes=8)]

    assert Counter(tasks()) == {"long": 5 * 64, "short": 64}
    weighed = tasks(weights=[1, 3])
    assert all(abs(weighed[at : at + 8].count("long") - 2) <= 1 for at in range(0, 800, 8))


def test_weights_by_tokens_count_those_that_a_later_flat_map_makes():
    mixture = sds.mix({"a": documents(0, [6] * 99), "b": documents(1, [2] * 99)}, weights=[1, 3], by="tokens")
    stream = mixture.flat_map(lambda row: [row] * (5 if row["task"] == "a" else 1)).repeat()
    tokens = np.concatenate([row["input_ids"] for row in islice(loader(stream, lanes=2), 400)])
    assert tokens.mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_cap_counts_the_stored_rows_of_a_task_that_is_a_mixture(lanes):
    for task, made in [
        (two(weights=[1, 1]).flat_map(lambda row: [row] * 3), 120),
        (two(weights=[1, 1]).filter(lambda row: row["id"] < 10_000), 20),
    ]:
        assert len(list(loader(sds.mix({"ab": task, "c": rows(9)}, cap=40), lanes=lanes))) == made + 9


@pytest.mark.parametrize("lanes", [1, 4])
def test_whole_rows_keep_their_balance_over_keys_and_changes(lanes):
    tasks = {"web": documents(0, [10] * 999), "books": documents(1, [500] * 40)}
    schedule = {key: [90, 10 + key / 1e4] for key in range(4, 800, 4)}
    mixture = sds.mix(tasks, weights=[90, 10], by="tokens", schedule=schedule).repeat()
    running, tokens = loader(mixture.batch(4, pad_values={"input_ids": 2}), lanes=lanes), np.zeros(3)
    for change in range(20):
        for batch in islice(running, 20):
            tokens += np.bincount(batch["input_ids"].ravel(), minlength=3)
        stream = mixture.batch(4, pad_values={"input_ids": 2}, drop_last=not change % 2)
        running = resumed(stream, running.state_dict(), allow_changes=True)
    assert abs(tokens[1] - 0.1 * tokens[:2].sum()) <= 500 * lanes


def test_lanes_do_not_all_begin_with_a_long_row():
    tasks = {"web": documents(0, [10] * 999), "books": documents(1, [500] * 64)}
    first = list(islice(loader(sds.mix(tasks, weights=[9, 1], by="tokens").repeat(), lanes=32), 32 * 20))
    assert sum(row["task"] == "books" for row in first) <= 3  # Their share is 1.4.


def test_keys_in_tokens_stay_where_the_batch_size_changes_and_the_plan_agrees():
    tasks = {"a": documents(0, [30] * 50), "b": documents(1, [5] * 50)}
    options = {"schedule": {4e3: [1, 0], 12e3: [0, 1]}, "schedule_by": "tokens", "ramp": True}
    packs = sds.mix(tasks, weights=[1, 0], by="tokens", **options).repeat().pack(PACK, end_id=9, task_ids=True)
    running = loader(packs.batch(5), lanes=2)
    batches = list(islice(running, 150))
    assert running.stats["tasks"]["b"]["asked_share"] == pytest.approx(0.25)
    running = resumed(packs.batch(25), running.state_dict(), allow_changes=True)
    batches += islice(running, 50)
    plan = packs.batch(5).plan(tokens=16e3)
    assert amounts(batches[:100], 2)[1] == amounts(batches[180:], 2)[0] == 0
    assert amounts(batches, 2)[1] * PACK == running.stats["tasks"]["b"]["tokens"] == pytest.approx(8000, rel=0.01)
    assert plan.tasks["b"].tokens == pytest.approx(8000, rel=0.01)
    assert np.interp([50, 200, 350], plan.at_steps, plan.shares["b"]) == pytest.approx([0, 0.5, 1], abs=0.01)
    assert plan.to_html().count("<polygon") == 2


def test_an_epoch_of_packs_by_task_has_every_token_and_names_its_tasks():
    tasks = {
        "off": documents(0, [1]),
        "a": sds.from_rows([{"input_ids": list(range(100 + 7 * n, 107 + 7 * n))} for n in range(60)]),
        "b": sds.from_rows([{"input_ids": list(range(1000 + 50 * n, 1050 + 50 * n))} for n in range(9)]),
    }
    stream = sds.mix(tasks, weights=[0, 5, 1], by="tokens").shuffle().pack(11, end_id=9, task_ids=True)
    packs = list(loader(stream, lanes=3))
    found = {pair for pack in packs for pair in zip(pack["task_ids"], pack["input_ids"], strict=True) if pair[1] != 9}
    assert found == {(1, id) for id in range(100, 520)} | {(2, id) for id in range(1000, 1450)}
    (tail,) = sds.mix({"a": documents(7, [2]), "b": documents(8, [1])}).pack(6, end_id=9, task_ids=True)
    assert tail["task_ids"] == [0, 0, 0, 1, 1, -1]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_rows_that_pass_a_filter_together_get_equal_turns(tmp_path, in_place, shuffled):
    if in_place:
        (tmp_path / "a.jsonl").write_text("".join(f'{{"id": {id}}}\n' for id in range(8000)))
    data = sds.open(tmp_path) if in_place else numbered(tmp_path, 8000, 200)
    stream = sds.mix({"a": data.filter(pc.field("id") < 1600)}, weights=[1]).repeat()
    turns = Counter(ids(islice(loader((stream.shuffle() if shuffled else stream).batch(50), lanes=16), 32)))
    assert len(turns) > 0.93 * 1600 and max(turns.values()) <= 3


def two(filtered=False, **options):
    tasks = {"a": rows(600), "b": rows(600, 10_000)}
    return sds.mix({name: task.filter(bool) if filtered else task for name, task in tasks.items()}, **options)


STEERED = {
    "known": lambda: two(weights=[1, 0]).shuffle().repeat().batch(4),
    "every row once": lambda: two().shuffle().batch(4),
    "filtered": lambda: two(True, weights=[1, 1]).shuffle().batch(4).repeat(),
    "ramp": lambda: two(weights=[1, 1], schedule={99: [9, 1]}, ramp=True).repeat().batch(4),
    "groups": lambda: two(True, weights=[1, 1]).repeat().batch(4, group_by="task", window=24),
}


@pytest.mark.parametrize("name", STEERED)
def test_weights_set_at_every_step_repeat_no_row_and_are_in_the_state(name):
    stream = STEERED[name]()
    ranks, seen = [loader(stream, rank=rank, world_size=2, uneven="keep") for rank in range(2)], []
    loops = list(map(iter, ranks))
    for step in range(30):
        seen += map(next, loops)
        for running in ranks:
            running.set_weights({"a": 1, "b": 4 + step / 100})
    assert len(set(ids(seen))) == len(ids(seen))
    assert np.mean(np.array(ids(seen[20:])) >= 10_000) == pytest.approx(0.8, abs=0.06)
    assert ranks[0].stats["tasks"]["b"]["asked_share"] == pytest.approx(4.29 / 5.29)
    going_on = resumed(stream, [running.state_dict() for running in ranks])
    assert list(map(plain, islice(going_on, 20))) == [plain(next(loop)) for _ in range(10) for loop in loops]


@pytest.mark.parametrize("whole", [{}, {"whole": True, "window_packs": 3}])
def test_weights_set_inside_a_pack_or_a_group_repeat_no_token(whole):
    tasks = {
        name: sds.from_rows([{"input_ids": list(range(at, at + size))} for at in range(first, first + 3000, size)])
        for name, first, size in (("a", 10, 5), ("b", 10_000, 15))
    }
    mixture = sds.mix(tasks, weights=[1, 1], by="tokens").repeat()
    running, seen = loader(mixture.pack(24, end_id=0, **whole).shuffle(buffer=6).batch(2)), []
    for step, batch in enumerate(islice(running, 30)):
        seen += batch["input_ids"][batch["input_ids"] > 0].tolist()
        running.set_weights([1, 3 + step / 100])
    assert len(seen) == len(set(seen)) and np.mean(np.array(seen[400:]) >= 10_000) == pytest.approx(0.77, abs=0.05)


def test_after_weights_set_before_the_first_step_later_ones_repeat_no_row_of_a_window():
    running, seen = loader(two(weights=[1, 1]).shuffle().repeat().batch(4, group_by="task", window=24), lanes=2), []
    running.set_weights([1, 1])
    for step, batch in enumerate(islice(running, 30)):
        seen += ids([batch])
        running.set_weights([1, 2 + step])
    assert len(seen) == len(set(seen))


@pytest.mark.parametrize("take", [None, 100])
def test_every_lane_gets_its_turn_however_often_weights_are_set(take):
    stream = two(weights=[1, 1]).repeat().batch(2)
    stream = stream.take(take) if take else stream
    running, seen = loader(stream, lanes=4), []
    batches = iter(running)
    for step, batch in enumerate(islice(batches, 11)):
        seen += ids([batch])
        running.set_weights([1, 1 + step / 1000])
    state = running.state_dict()
    rest = ids(islice(batches, 200))
    if not take:
        assert [id % 10_000 // 150 for id in (seen + rest)[::2]][:40] == [0, 1, 2, 3] * 10
    assert len(set(seen + rest)) == len(seen + rest) == (2 * take if take else 422)
    assert ids(islice(resumed(stream, state), 200)) == rest


def test_an_epoch_ends_with_every_row_however_often_weights_are_set():
    running, seen = loader(sds.mix({"a": rows(200), "b": rows(7, 10_000)}, weights=[1, 1]).batch(8), lanes=2), []
    for step, batch in enumerate(islice(running, 200)):
        seen += ids([batch])
        running.set_weights([1, 1 + step / 1000])
    assert running.epoch == 1 and len(set(seen)) == 207


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("steps", [1, 5])
def test_weights_set_after_a_peek_or_a_restart_lose_no_row(filtered, steps):
    running = loader(two(filtered, weights=[1, 3]).batch(8))
    list(islice(running, steps))
    if steps > 1:
        running.set_epoch(0)
    running.set_weights([1, 1])
    assert sorted(ids(running)) == [*range(600), *range(10_000, 10_600)]


def test_weights_that_would_put_unconnected_ranks_out_of_step_are_refused():
    running = loader(two(True, weights=[1, 1]).batch(8), rank=0, world_size=2)
    running.set_weights([1, 2])
    list(islice(running, 3))
    with pytest.raises(sds.StreamdsError, match="set weights between epochs"):
        running.set_weights([1, 3])


def test_bad_weights_are_refused_and_change_nothing():
    stream = two(True, weights=[1, 1]).repeat().batch(2)
    ranks = [loader(stream, rank=rank, world_size=2) for rank in range(2)]
    for running in ranks:
        next(iter(running))
    before = ranks[0].state_dict()
    for weights, words in [([1, -1], "'b' -1"), ([0, 0], "all 0"), ({"a": 1, "b": 1, "c": 1}, "unknown task 'c'")]:
        with pytest.raises(sds.StreamdsError, match=words):
            ranks[0].set_weights(weights)
    assert ranks[0].state_dict() == before
    for rank, running in enumerate(ranks):
        running.set_weights(np.array([1, 2 + rank]))
    with pytest.raises(sds.StreamdsError, match="states 0 and 1 set different weights"):
        resumed(stream, [running.state_dict() for running in ranks])
    with pytest.raises(sds.StreamdsError, match="none for lane 1"):
        resumed(stream, ranks[0].state_dict())
    with pytest.raises(sds.StreamdsError, match="needs a mixture"):
        loader(rows(3)).set_weights([1])


def test_a_capped_task_that_gives_nothing_is_refused(monkeypatch):
    monkeypatch.setattr("streamds.plan.flows.base._MOST_SECONDS", 0.01)
    tasks = {"some": rows(9), "none": two(True, weights=[1, 1])}
    with pytest.raises(sds.StreamdsError, match="'none/a', 'none/b' gave nothing"):
        list(sds.mix(tasks, schedule={0: [1, 1], 2: [1, 2]}, cap=1).filter(lambda row: row["task"] == "some"))


@pytest.mark.parametrize("lanes", [1, 4])
def test_an_empty_task_does_not_end_the_epoch_in_silence(lanes):
    def mixture(task):
        return loader(sds.mix({"a": rows(40), "b": task}, weights=[1, 1], until="first"), lanes=lanes)

    for empty in (rows(40).filter(lambda row: False), rows(40)[:0]):
        with pytest.raises(sds.StreamdsError, match="'b' gave nothing"):
            list(mixture(empty))
    assert "b" in {row["task"] for row in mixture(rows(40).filter(lambda row: row["id"] == 7))}


def test_passes_count_the_rows_that_a_take_leaves(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"id": {id}}}\n' for id in range(900)))
    stream = sds.mix({"lines": sds.open(tmp_path).take(60), "rows": rows(60)}, weights=[1, 1])
    running = loader(stream)
    assert len(list(running)) == 120
    assert running.stats["tasks"]["lines"]["passes"] == stream.plan().tasks["lines"].passes == 1


def test_rows_of_changed_data_that_may_come_again_are_counted():
    running = loader(rows(100).batch(10))
    list(islice(running, 4))
    assert loader(rows(110).batch(10)).load_state_dict(running.state_dict(), allow_changes=True).repeated_rows == 40


def twelve_sources(folder):
    tasks = {f"t{task}": sds.open(Path(folder, str(task))).tokenize("bytes") for task in range(12)}
    mixture = sds.mix(tasks, weights=list(range(1, 13)), by="tokens", schedule={40: [1] * 12}, ramp=True)
    return mixture.filter(lambda row: row["id"] % 5).shuffle().repeat().pack(32).batch(2)


# A rank prints each batch and its state. After its steps it waits to be killed, in the middle of its loop.
RANK = """
import json, sys, streamds as sds
from tests.loading.test_shares import twelve_sources
folder, rank, world_size, steps, states = json.loads(sys.stdin.readline())
loader = sds.Loader(twelve_sources(folder), rank=rank, world_size=world_size, format="numpy")
if states:
    loader.load_state_dict(states)
for step, batch in enumerate(loader, 1):
    print(json.dumps([batch["input_ids"].tolist(), loader.state_dict() if step == steps else None]), flush=True)
    if step == steps:
        sys.stdin.read()
"""


def killed_job(folder, world_size, steps, states):
    """The job's batches in order, and its ranks' last states."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    lines = []
    for rank in range(world_size):
        with subprocess.Popen([sys.executable, "-c", RANK], **options) as process:
            try:
                print(json.dumps([str(folder), rank, world_size, steps, states]), file=process.stdin, flush=True)
                lines.append([json.loads(process.stdout.readline()) for _ in range(steps)])
            finally:
                process.kill()
    return [batch for step in zip(*lines, strict=True) for batch, _ in step], [own[-1][1] for own in lines]


def test_twelve_sources_in_place_are_killed_on_two_processes_and_go_on_on_three(tmp_path):
    for task in range(12):
        (tmp_path / str(task)).mkdir()
        for part in range(2):
            some = ({"id": id, "text": f"{task}.{part}.{id} " * (1 + id % 4)} for id in range(20 + task))
            (tmp_path / str(task) / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    before, states = killed_job(tmp_path, 2, 12, None)
    after, _ = killed_job(tmp_path, 3, 10, states)
    unbroken = islice(loader(twelve_sources(tmp_path), lanes=2), 54)
    assert before + after == [batch["input_ids"].tolist() for batch in unbroken]
