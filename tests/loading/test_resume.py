import shutil
from collections import Counter
from itertools import islice

import pytest

import streamds as sds
from tests.numbered import ids, loader, numbered, plain, resumed, stored


def after(stream, steps, **options):
    """The items of so many steps, and the state then."""
    running = loader(stream, **options)
    return list(map(plain, islice(running, steps))), running.state_dict()


def assert_resumes_everywhere(stream, **options):
    running, states = loader(stream, **options), []
    states.append(running.state_dict())
    reference = [states.append(running.state_dict()) or plain(item) for item in running]
    for step, state in enumerate(states[:-1]):
        assert list(map(plain, resumed(stream, state))) == reference[step:]
    assert list(map(plain, resumed(stream, states[-1]))) == list(map(plain, loader(stream.at_epoch(1))))


def test_a_shuffle_resumes_at_every_position(tmp_path):
    assert_resumes_everywhere(numbered(tmp_path, 200).shuffle(buffer=50))


def test_packing_resumes_inside_documents(tmp_path):
    stream = numbered(tmp_path, 60).shuffle(buffer=20).tokenize("bytes").pack(32, isolate=True).batch(1)
    assert_resumes_everywhere(stream, num_workers=2)


def test_a_state_counts_what_the_loop_received(tmp_path):
    stream = numbered(tmp_path, 5000, block_rows=500).map_batches(lambda rows: {"copy": rows["id"]})
    _, state = after(stream, 200, num_workers=2)
    assert next(iter(resumed(stream, state, num_workers=2)))["id"] == 200


@pytest.mark.parametrize("steps", [1000, 99_000])
def test_resuming_costs_one_window(tmp_path, steps):
    numbered(tmp_path, [25_000] * 4, block_rows=250)
    calls = []
    stream = sds.open(tmp_path).filter(lambda row: calls.append(0) or True).shuffle(buffer=2000)
    whole = loader(stream)
    expected = list(whole)[steps]
    _, state = after(stream, steps)
    calls.clear()
    going_on = resumed(stream, state)
    assert next(iter(going_on)) == expected
    assert len(calls) <= 64
    assert going_on.stats["bytes_fetched"] < 0.04 * whole.stats["bytes_fetched"] * 2


@pytest.mark.parametrize("steps", [0, 7, 25, 60])
def test_later_epochs_are_whole(tmp_path, steps):
    stream = numbered(tmp_path, 100).shuffle(buffer=30).batch(4)

    def to_the_end(running):
        while running.epoch < 4:
            running.set_epoch(running.epoch)
            yield from map(plain, running)

    reference, running = list(to_the_end(loader(stream))), loader(stream)
    assert list(islice(to_the_end(running), steps)) == reference[:steps]
    assert list(to_the_end(resumed(stream, running.state_dict()))) == reference[steps:]


def test_epochs_differ_and_repeat(tmp_path):
    running, orders = (
        loader(numbered(tmp_path, 100).shuffle(buffer=30).map(dict), num_workers=2, persistent_workers=True),
        [],
    )
    for epoch in (0, 1, 2, 1):
        running.set_epoch(epoch)
        next(iter(running))  # A peek loses nothing.
        orders.append(ids(running))
        assert running.epoch == epoch + 1
    running.close()
    assert orders[1] == orders[3] and len(set(map(tuple, orders))) == 3
    assert all(sorted(order) == list(range(100)) for order in orders)


def test_a_loop_that_is_left_early_is_followed_by_the_next_epoch(tmp_path):
    stream = numbered(tmp_path, 100).shuffle().batch(5)
    running, epochs = loader(stream), [ids(loader(stream.at_epoch(epoch))) for epoch in range(3)]
    assert [ids(islice(running, 2)) for _ in range(3)] == [epoch[:10] for epoch in epochs]
    state = running.state_dict()
    running.set_epoch(2)
    assert ids(running) == epochs[2]
    going_on = resumed(stream, state)
    next(iter(going_on))
    assert ids(going_on) == epochs[2][10:]


def test_the_epoch_ends_with_its_last_batch(tmp_path):
    running = loader(numbered(tmp_path, 8).filter(bool).batch(4))
    assert len(list(islice(running, 2))) == 2
    assert running.epoch == 1


def test_an_endless_stream_goes_on(tmp_path):
    running = loader(numbered(tmp_path, 3).filter(bool).repeat())
    assert ids(islice(running, 2)) + ids(islice(running, 3)) == [0, 1, 2, 0, 1]
    with pytest.raises(TypeError, match="endless"):
        len(running)


def test_an_older_iterator_says_that_it_is_over(tmp_path):
    running = loader(numbered(tmp_path, 30))
    old, new = iter(running), iter(running)
    assert (next(old)["id"], next(new)["id"]) == (0, 0)
    with pytest.raises(sds.StreamdsError, match="newer iterator"):
        next(old)
    assert ids(new) == list(range(1, 30))


@pytest.mark.parametrize("filtered", [False, True])
def test_skip_and_roll_back_inside_the_loop(tmp_path, filtered):
    data = numbered(tmp_path, 20)
    running, seen = loader(data.filter(bool) if filtered else data), []
    for row in running:
        seen.append(row["id"])
        if len(seen) == 2:
            checkpoint = running.state_dict()
        if len(seen) == 5:
            running.load_state_dict(checkpoint)
            running.skip(10)
    assert seen == [0, 1, 2, 3, 4, *range(12, 20)]
    assert (running.stats["skipped"], running.stats["rows"]) == (10, 13)
    running.skip(23)
    assert (running.epoch, ids(running)) == (2, list(range(3, 20)))


def test_a_skip_past_the_epoch_ends_the_loop(tmp_path):
    running, epochs = loader(numbered(tmp_path, 6)), [[], []]
    for epoch, seen in enumerate(epochs):
        running.set_epoch(epoch)
        for row in running:
            seen.append(row["id"])
            if (epoch, row["id"]) == (0, 3):
                running.skip(4)
    assert epochs == [[0, 1, 2, 3], [2, 3, 4, 5]]


def test_an_iterator_kept_from_a_peek_does_not_undo_a_load_or_a_skip(tmp_path):
    data = numbered(tmp_path, 8)
    running = loader(data)
    for move in [lambda: running.load_state_dict(after(data, 5)[1]), lambda: running.skip(4)]:
        peek = iter(running)
        next(peek)
        move()
        assert ids(running) == [5, 6, 7]


def test_stats_are_right_at_every_step(tmp_path):
    running = loader(numbered(tmp_path, 200).batch(4))
    assert [running.stats["rows"] for _ in running] == list(range(4, 204, 4))


def test_a_state_is_right_after_an_error(tmp_path):
    broken = {300}

    def fragile(row):
        assert row["id"] not in broken
        return True

    stream, seen = numbered(tmp_path, 400).filter(fragile), []
    running = loader(stream)
    with pytest.raises(sds.StreamdsError):
        seen.extend(running)
    broken.clear()
    assert seen and ids(seen) + ids(resumed(stream, running.state_dict())) == list(range(400))


def test_missing_lanes_are_replayed_with_a_notice(tmp_path, caplog):
    stream = numbered(tmp_path, 40).filter(bool).batch(2)
    _, state = after(stream, 3, rank=0, world_size=2, uneven="keep")
    assert ids(resumed(stream, state))[:4] == [6, 7, 26, 27]
    assert "made again" in caplog.text


def test_a_copy_elsewhere_resumes(tmp_path):
    reference, state = after(numbered(tmp_path / "here", 50).shuffle(buffer=9), 20)
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert sorted(ids(reference) + ids(resumed(sds.open(tmp_path / "there").shuffle(buffer=9), state))) == list(
        range(50)
    )


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_changed_data_is_reopened_at_the_saved_version(tmp_path, mode, caplog):
    reference, state = after(numbered(tmp_path, 50).shuffle(buffer=9), 20)
    changed = numbered(tmp_path, 50, first=50, mode=mode)
    assert sorted(ids(reference) + ids(resumed(changed.shuffle(buffer=9), state))) == list(range(50))
    assert "version 1" in caplog.text


def test_states_that_do_not_fit_are_refused(tmp_path):
    data = numbered(tmp_path / "a", 50)
    stream = data.shuffle(buffer=9).batch(2)
    state = after(stream, 3)[1]
    for other, wrong, words in [
        (numbered(tmp_path / "b", 51).shuffle(buffer=9).batch(2), state, "other data"),
        (data.shuffle(buffer=9, seed=1).batch(2), state, "seed=0, now 1"),
        (data.shuffle(buffer=9).batch(3), state, "size=2, now 3"),
        (data.batch(2), state, "has shuffle where this stream has nothing"),
        (data[:40].shuffle(buffer=9).batch(2), state, "rows="),
        (stream, state | {"streamds_state": 3}, "newer release"),
        (stream, state | {"order": 2}, "newer release"),
        (stream, state | {"position": 4}, "edited"),
        (stream, [state, after(stream, 4)[1]], "different steps"),
        (stream, [], "empty"),
        (stream, "state", "not a whole loader state"),
        *[(stream, {key: state[key] for key in state if key != gone}, "truncated|not a whole") for gone in state],
    ]:
        with pytest.raises(sds.StreamdsError, match=words):
            loader(other).load_state_dict(stored(wrong))
    with pytest.raises(sds.StreamdsError, match="leave lanes= out"):
        resumed(stream, state, lanes=2)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("filtered", [(False, False), (True, True), (False, True), (True, False)])
@pytest.mark.parametrize("endless", [False, True])
def test_changes_keep_each_sources_place(tmp_path, lanes, filtered, endless):
    def mixture(weights, size, filtered):
        tasks = {name: data[name].filter(bool) if filtered else data[name] for name in weights}
        stream = sds.mix(tasks, weights=weights).shuffle(buffer=40)
        return (stream.repeat() if endless else stream).batch(size)

    data = {name: numbered(tmp_path / name, [120, 120], first=1000 * n) for n, name in enumerate("abc")}
    seen, state = after(mixture({"a": 1, "b": 1}, 4, filtered[0]), 9, lanes=lanes)
    second = loader(mixture({"a": 3, "b": 1, "c": 1}, 5, filtered[1]))
    changes = second.load_state_dict(state, allow_changes=True)
    assert (changes.kept, changes.restarted, changes.repeated_rows) == (["a", "b"], ["c"], 0)
    middle = list(map(plain, islice(second, 12)))
    assert Counter(task for batch in middle for task in batch["task"]) == pytest.approx(
        {"a": 36, "b": 12, "c": 12}, abs=2
    )
    assert plain(next(iter(resumed(second._stream, second.state_dict())))) == plain(
        list(islice(resumed(second._stream, state, allow_changes=True), 13))[-1]
    )

    third = resumed(mixture({"a": 1}, 1, filtered[0]), second.state_dict(), allow_changes=True)
    of_a = [id for id in ids(seen + middle) if id < 1000]
    rest = ids(islice(third, 120 if endless else None))
    assert len(set(of_a + rest)) == len(of_a + rest) == (len(of_a) + 120 if endless else 240)


def test_changes_report_what_is_repeated(tmp_path):
    data = numbered(tmp_path, 50)
    _, state = after(data.tokenize("bytes").batch(2, bucket=True, window=10, keep=["id"]), 7)
    going_on = loader(sds.mix({"only": data}))
    assert going_on.load_state_dict(state, allow_changes=True).repeated_rows == 10
    assert ids(going_on) == list(range(10, 50))
    assert ids(going_on) == list(range(50))
