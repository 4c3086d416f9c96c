"""Batches as a ``tf.data.Dataset``."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice

import numpy as np

from streamds.columns.paths import shown
from streamds.errors import StreamdsError, needs_extra, suggest
from streamds.loading.options import Options
from streamds.loading.rank_loader import RankLoader
from streamds.recipe.nodes import Recipe
from streamds.stages.batch.stage import Batcher

try:
    import tensorflow as tf
except ImportError as error:
    raise StreamdsError(needs_extra("to_tf", "tensorflow")) from error

_SAMPLED_BATCHES = 16


def to_tf(
    recipe: Recipe,
    loader: Iterable[object] | None = None,
    *,
    labels: str | Iterable[str] | None = None,
    element_spec: Mapping[str, tf.TypeSpec] | None = None,
) -> tf.data.Dataset:
    """A recipe's batches, from the user's ``loader`` if there is one, as a dataset whose every pass is the next epoch.

    Types are read from the first batches. An axis has a size in the spec only where the recipe fixes it.
    """
    alone = Options(rank=0, world_size=1, format="numpy")
    sampler = RankLoader(recipe, alone)  # Looking at the first batches must not move the loader that is trained on.
    stage, length = sampler.progress.plan.batching, sampler.progress.steps_per_epoch()
    if not isinstance(stage, Batcher):
        raise StreamdsError("to_tf takes batches. Call batch on the stream first.")
    samples = list(islice(sampler, _SAMPLED_BATCHES))
    if not samples:
        raise StreamdsError("to_tf finds the element spec from the first batches, and this stream has none.")
    given: dict[str, tf.TypeSpec] = {}
    _map_leaves(given.__setitem__, "", element_spec or {})
    for name in given:
        if isinstance(first := samples[0], Mapping) and "." not in name and name not in first:
            raise StreamdsError(f"element_spec names {name!r}, which the batches lack. {suggest(name, first)}")
    spec = _map_leaves(partial(_infer, stage, recipe.node.traits.packed, given), "", *samples)
    batches = RankLoader(recipe, alone) if loader is None else loader
    conform = partial(_map_leaves, _conform, "", spec)
    dataset = tf.data.Dataset.from_generator(lambda: map(conform, batches), output_signature=spec)
    if loader is None and length is not None:
        # A user's loader may resume in the middle of an epoch, so the length of its passes is not known.
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    if labels is not None:
        dataset = _with_labels(dataset, labels)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # A loader's state must not run ahead of training.
    return dataset.with_options(options)


def _with_labels(dataset: tf.data.Dataset, labels: str | Iterable[str]) -> tf.data.Dataset:
    names = [labels] if isinstance(labels, str) else list(labels)
    known = dataset.element_spec if isinstance(dataset.element_spec, dict) else {}
    for name in names:
        if name not in known:
            raise StreamdsError(f"labels names {name!r}, which the batches lack. {suggest(name, known)}")

    def split(batch: dict[str, object]) -> tuple[object, object]:
        inputs = {name: value for name, value in batch.items() if name not in names}
        return inputs, batch[labels] if isinstance(labels, str) else {name: batch[name] for name in names}

    return dataset.map(tf.autograph.experimental.do_not_convert(split))


def _map_leaves(function: Callable[..., object], name: str, first: object, *others: object) -> object:
    """``function(name, *values)`` at each place of values that have the same dicts and tuples. Lists are leaves."""
    if not isinstance(first, Mapping | tuple):
        return function(name, first, *others)
    keys = list(first) if isinstance(first, Mapping) else range(len(first))
    places = zip(keys, *(_parts(value, keys, name) for value in (first, *others)), strict=True)
    made = {key: _map_leaves(function, f"{name}.{key}" if name else str(key), *parts) for key, *parts in places}
    return made if isinstance(first, Mapping) else tuple(made.values())


def _infer(stage: Batcher, packed: bool, given: dict[str, tf.TypeSpec], name: str, *samples: object) -> tf.TypeSpec:
    """The spec of one part of a batch, which ``samples`` has from several batches."""
    if name in given:
        return given[name]
    rows = stage.fixed_rows(name)
    if depth := max(map(_text_depth, samples)):
        if depth == 1:
            return tf.TensorSpec([rows], tf.string)
        return tf.RaggedTensorSpec([rows, *[None] * (depth - 1)], tf.string)
    arrays = [_numbers(sample, name) for sample in samples]
    # Whole numbers in one batch and fractions in another are float32, as they would be in one batch.
    dtype = np.result_type(*{array.dtype for array in arrays if array.dtype.kind == "f"} or {a.dtype for a in arrays})
    shape = arrays[0].shape
    fixed = stage.fixed_sizes(name)[-(len(shape) - 1) :] if len(shape) > 1 else ()
    if packed and name in stage.model_outputs and len({array.shape[1:] for array in arrays}) == 1:
        fixed = shape[1:]
    sizes = [rows, *fixed] + [None] * len(shape)
    return tf.TensorSpec(sizes[: len(shape)], dtype)


def _parts(value: object, keys: Sequence[str | int], name: str) -> list[object]:
    if isinstance(value, tuple) and len(value) == len(keys):
        return list(value)
    if isinstance(value, Mapping) and value.keys() == set(keys):
        return [value[key] for key in keys]
    found = sorted(value) if isinstance(value, Mapping) else shown(value)
    raise StreamdsError(
        f"TensorFlow needs the same columns in every batch, but {name or 'one'} has {found} after {sorted(keys)}. "
        "Select the columns that all rows have, or name the others in batch's pad_values."
    )


def _text_depth(value: object) -> int:
    """How deep in lists text or bytes lie; 0 if there are none."""
    if not isinstance(value, list):
        return 0
    if any(isinstance(item, str | bytes) for item in value):
        return 1
    inner = max(map(_text_depth, value), default=0)
    return inner + 1 if inner else 0


def _no_tensor(name: str, value: object) -> StreamdsError:
    return StreamdsError(
        f"TensorFlow has no tensor for {name or 'a batch'!r}, which holds {shown(value)}. Drop the column, change it "
        "with map, or, if it is numbers with nulls, name it in batch's pad_values."
    )


def _numbers(value: object, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise _no_tensor(name, value) from None
    if array.dtype.kind not in "biufc":
        raise _no_tensor(name, value)
    return array


def _conform(name: str, spec: tf.TypeSpec, value: object) -> object:
    """One part of a batch as its spec has it. TensorFlow's own conversion would round fractions in silence."""
    if spec.dtype == tf.string:
        try:
            if isinstance(spec, tf.RaggedTensorSpec):
                return tf.ragged.constant(value, tf.string, ragged_rank=spec.ragged_rank)
            return tf.constant(value, tf.string)
        except (TypeError, ValueError):
            raise _no_tensor(name, value) from None
    array = _numbers(value, name)
    cast = array.astype(spec.dtype.as_numpy_dtype, copy=False)
    if cast is not array and cast.dtype.kind in "biu" and not np.array_equal(cast, array):
        raise StreamdsError(
            f"{name!r} was {cast.dtype} in the first batches, which cannot hold its later values. "
            f"Give batch dtypes={{{name!r}: {array.dtype.name!r}}}."
        )
    return cast
