import numpy as np

from streamds.text.engines.numbering import Numbering


def test_it_numbers_keys_as_a_dict_would_while_it_grows():
    rng, table, known = np.random.default_rng(0), Numbering(width=2), {}
    for size in (0, 1, 50, 3000, 10, 30_000, 500):
        low, high = rng.integers(0, 300, size, np.uint64), rng.integers(1, 200, size, np.uint64) << np.uint64(56)
        keys = list(zip(low.tolist(), high.tolist(), strict=True))
        assert table.find(low, high).tolist() == [known.get(key, 0) for key in keys]
        new = table.add(low, high)
        assert sorted(keys[row] for row in new) == sorted(set(keys) - set(known))
        known |= {keys[row]: number for number, row in enumerate(new, len(known) + 1)}
        assert table.find(low, high).tolist() == [known[key] for key in keys]
