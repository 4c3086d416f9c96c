"""What integrations read of a loader's position."""

from itertools import islice

from streamds.loader import progress_of
from tests.numbered import loader, numbered, resumed


def steps(progress):
    return progress.steps_taken(), progress.steps_left(), progress.steps_per_epoch()


def test_steps_are_counted_as_the_loop_receives_them(tmp_path):
    running = loader(numbered(tmp_path, 20).batch(4))
    progress = progress_of(running)
    assert [steps(progress) for _ in running] == [(1, 4, 5), (2, 3, 5), (3, 2, 5), (4, 1, 5), (0, 5, 5)]
    assert (progress.epoch, progress.recipe.epoch) == (1, 0)


def test_steps_are_counted_anew_on_another_number_of_ranks(tmp_path):
    stream = numbered(tmp_path, 48).batch(4)
    first = loader(stream, rank=0, world_size=2)
    list(islice(first, 3))
    second = resumed(stream, first.state_dict(), rank=0, world_size=1)
    progress = progress_of(second)
    assert steps(progress) == (6, 6, 12) and progress.is_resuming
    next(iter(second))
    assert steps(progress) == (7, 5, 12) and not progress.is_resuming


def test_steps_are_unknown_where_only_reading_tells(tmp_path):
    rows = numbered(tmp_path, 8)
    for stream in (rows.filter(lambda row: row["id"] % 2), rows.repeat()):
        assert steps(progress_of(loader(stream))) == (None, None, None)
