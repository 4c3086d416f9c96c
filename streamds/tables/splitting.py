"""Which rows ``train_test_split`` puts in each set.

Rows with equal hashes are a group, which is never divided. The test set is filled with groups from the lowest hash up,
so new rows move only the few groups at its edge.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from numbers import Integral, Real

import numpy as np

from streamds.errors import StreamdsError
from streamds.execution import run
from streamds.hashing import derive, permute, scramble
from streamds.order.selection import Chosen, Sets, chunks, following
from streamds.recipe.nodes import Node, Recipe, Step, followed_by, sources_of
from streamds.stages.holdout import BY_ORIGIN, ROW_HASH, HashRows, has_stored_values

Masks = tuple[np.ndarray, np.ndarray]  # For each row, whether it is in the train set, and whether in the test set.


def split(
    recipe: Recipe, test_size: object, train_size: object, seed: int, by: tuple[str, ...] | None, stratify: str | None
) -> Sets:
    """The train set and the test set of a dataset. With one size given, the other set has all other rows."""
    source = sources_of(recipe.node)[""]
    count = source.count
    train, test = _sizes(count, test_size, train_size)

    def choose(masks: Masks) -> list[Chosen]:
        return [source.selection.chosen(source.reader.num_rows, np.flatnonzero(mask), recipe.epoch) for mask in masks]

    def by_origin() -> list[Chosen]:
        draws = np.concatenate([permute(derive("train_test_split", seed), count, rows) for rows in chunks(count)])
        return choose(((test <= draws) & (draws < test + train), draws < test))

    def by_values() -> list[Chosen]:
        key = derive("train_test_split", seed)
        groups = _groups(np.concatenate([scramble(key, hashes) for hashes in _hashes(recipe, by)]))
        classes = None if stratify is None else np.concatenate(list(_hashes(recipe, (stratify,))))
        masks = _by_groups(*groups, classes, train, test)
        if not all(mask.any() for mask in masks):
            raise StreamdsError(
                f"train_test_split keeps rows together that are equal{f' in {list(by)}' if by else ''}, and such "
                f"groups are too large to make {train} train rows and {test} test rows. Ask for other sizes, or pass "
                "by= a column with more distinct values."
            )
        return choose(masks)

    if by == BY_ORIGIN and stratify is not None:
        raise StreamdsError(f'stratify= cannot go with by="{BY_ORIGIN[0]}".')
    chosen = by_origin() if by == BY_ORIGIN else by_values()
    again = by_origin if by in (None, BY_ORIGIN) and stratify is None else by_values
    following([source.selection], chosen[0], lambda: again()[0])
    following([source.selection], chosen[1], lambda: again()[1])
    sets = Sets(chosen[0], chosen[1], by_origin)
    sets.train.sets = sets.test.sets = sets
    return sets


def _hashes(recipe: Recipe, by: tuple[str, ...] | None) -> Iterator[np.ndarray]:
    node: Node = recipe.node
    while by is None and isinstance(node, Step) and not has_stored_values(node):
        node = node.before
    hashed = run.spans(Recipe(followed_by(node, [HashRows(by)]), recipe.epoch), columns=())
    return (np.asarray(span.columns[ROW_HASH]) for span in hashed)


def _groups(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows in order of their keys, and the size of each group. ``np.unique`` would take twice the memory."""
    number = np.int32 if len(keys) < 1 << 31 else np.int64
    members = np.argsort(keys, kind="stable").astype(number)
    keys.sort()
    edges = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]])).astype(number)
    return members, np.diff(edges)


def _by_groups(members: np.ndarray, sizes: np.ndarray, classes: np.ndarray | None, train: int, test: int) -> Masks:
    """A group counts for the class of its first row."""
    by_class, count = [np.arange(len(sizes), dtype=sizes.dtype)], len(members)
    if classes is not None:
        firsts = members[sizes.cumsum() - sizes]
        order = np.argsort(classes[firsts], kind="stable")
        by_class = np.split(order, np.flatnonzero(np.diff(classes[firsts][order])) + 1)
    in_train, in_test = np.zeros((2, len(sizes)), bool)
    rows = trained = tested = 0
    for groups in by_class:
        # Each class makes up for what the rounding of earlier ones left over, so the totals are exact.
        rows += int(sizes[groups].sum())
        chosen = _filling(groups, sizes, round(Fraction(rows * test, count)) - tested)
        in_test[chosen], tested = True, tested + int(sizes[chosen].sum())
        chosen = groups[~in_test[groups]]
        if train + test < count:
            chosen = _filling(chosen[::-1], sizes, round(Fraction(rows * train, count)) - trained)
        in_train[chosen], trained = True, trained + int(sizes[chosen].sum())
    if not tested:  # No group is small enough, so the nearest size is the smallest group's.
        smallest = np.argmin(sizes)
        in_train[smallest], in_test[smallest] = False, True
    train_rows, test_rows = np.empty((2, count), bool)
    train_rows[members], test_rows[members] = in_train.repeat(sizes), in_test.repeat(sizes)
    return train_rows, test_rows


def _filling(groups: np.ndarray, sizes: np.ndarray, room: int) -> np.ndarray:
    """The first groups that fit in so many rows, and the smallest other if the total is then nearer."""
    taken = np.zeros(len(groups), bool)
    while len(fitting := np.flatnonzero(~taken & (sizes[groups] <= room))):
        fitting = fitting[np.cumsum(sizes[groups[fitting]]) <= room]
        taken[fitting], room = True, room - int(sizes[groups[fitting]].sum())
    if len(nearer := np.flatnonzero(~taken & (sizes[groups] <= 2 * room))):
        taken[nearer[np.argmin(sizes[groups[nearer]])]] = True
    return groups[taken]


def _sizes(count: int, test_size: object, train_size: object) -> tuple[int, int]:
    if test_size is None and train_size is None:
        raise StreamdsError("train_test_split needs a size, as in train_test_split(test_size=0.1).")
    if train_size is not None:
        train = _size("train_size", train_size, count, math.floor)
    test = count - train if test_size is None else _size("test_size", test_size, count, math.ceil)
    if train_size is None:
        train = count - test
    if min(train, test) < 1 or train + test > count:
        raise StreamdsError(
            f"train_test_split cannot make {train} train rows and {test} test rows out of {count}. Each set needs at "
            "least one row, and no row may be in both."
        )
    return train, test


def _size(name: str, size: object, count: int, rounded: Callable[[Fraction], int]) -> int:
    if isinstance(size, Integral) and not isinstance(size, bool):
        return int(size)
    if isinstance(size, Real) and 0 < float(size) < 1:
        return rounded(Fraction(str(size)) * count)  # As typed: in floats, 0.07 * 100 is more than 7.
    raise StreamdsError(f"{name} must be a fraction between 0 and 1, or a number of rows, not {size!r}.")
