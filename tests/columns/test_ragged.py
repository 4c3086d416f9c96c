import numpy as np
import pytest

from streamds.columns import ragged
from streamds.columns.ragged import copy_runs, inserted


@pytest.fixture(params=["compiled", "numpy"], autouse=True)
def kernel(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(ragged, "core", None)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint16, np.int64, np.float32, object])
def test_runs_are_copied_to_their_places_in_the_type_of_the_target(dtype):
    starts, lengths, places = np.array([[4, 9, 0], [2, 0, 3], [0, 9, 3]])
    target = copy_runs(np.arange(12, dtype=np.int32)[::2], starts, lengths, np.ones(7, dtype), places)
    assert target.tolist() == np.array([8, 10, 1, 0, 2, 4, 1], dtype).tolist()


@pytest.mark.parametrize("run", [(3, 2, 0), (0, 2, 3), (2**62, 2, 0)])
def test_a_run_outside_an_array_is_refused(run):
    starts, lengths, places = np.array(run)[:, None]
    with pytest.raises((ValueError, IndexError)):
        copy_runs(np.arange(4), starts, lengths, np.arange(4), places)


def test_values_are_inserted_as_numpy_does_it():
    values, places, added = np.arange(6), np.array([0, 0, 2, 6]), np.array([-1, -2, -3, -4])
    assert inserted(values, places, added).tolist() == np.insert(values, places, added).tolist()
