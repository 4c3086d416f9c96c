"""Train a Keras model on ragged tables: which lines of a financial table are totals?

    python docs/examples/ragged_tables.py tatqa_dataset_dev.json

The input is a TAT-QA file: a JSON array of records whose ``table.table`` is a list of lines, each a list of cells.
Needs the ``tensorflow`` extra.
"""

import argparse
import math
import re
import tempfile

import keras

import streamds as sds

NAME_TOKENS, FIGURE_TOKENS, BUCKETS, WIDTH = 12, 6, 4096, 32


def number(cell):
    """A cell such as "$ 1,452.4" or "(3.5)" on a log scale, or None."""
    match = re.fullmatch(r"(\(?)(\d+(?:\.\d+)?)%?\)?%?", re.sub(r"[$,\s]", "", cell))
    return match and math.log1p(float(match[2])) * (-1 if match[1] else 1)


def as_lines(row):
    """The word "total" is the label, so the model sees each line's name without it."""
    lines = [
        {
            "name": re.sub(r"(?i)\btotal\b", "", cells[0]).strip(),
            "figure": cells[1],
            "latest": number(cells[1]),
            "earliest": number(cells[-1]),
            "is_total": bool(re.search(r"(?i)\btotal\b", cells[0])),
        }
        for cells in row["table"]["table"]
    ]
    return {"lines": lines}


def build_model():
    ops, inputs = keras.ops, {}

    def column(name, *shape, dtype="float32"):
        inputs[name] = keras.Input((None, *shape), dtype=dtype, name=name)  # Lines vary from batch to batch.
        return inputs[name]

    features, embed = [], keras.layers.Embedding(BUCKETS, WIDTH)
    for field, tokens in (("lines.name", NAME_TOKENS), ("lines.figure", FIGURE_TOKENS)):
        vectors = embed(ops.mod(column(f"{field}_ids", tokens, dtype="int32"), BUCKETS))
        mask = ops.expand_dims(column(f"{field}_mask", tokens), -1)
        features.append(ops.sum(vectors * mask, axis=2) / ops.maximum(ops.sum(mask, axis=2), 1))
    for field in ("lines.latest", "lines.earliest"):
        features.append(ops.stack([column(field) / 10, column(f"{field}_mask")], axis=-1))
    lines = ops.concatenate(features, axis=-1) * ops.expand_dims(column("lines.line_mask"), -1)
    context = keras.layers.Conv1D(WIDTH, 5, padding="same", activation="relu")(lines)  # Each line and its neighbours.
    return keras.Model(inputs, keras.layers.Dense(2)(context))


def train(path, tokenizer, epochs):
    keras.utils.set_random_seed(0)
    model = build_model()
    model.compile(
        keras.optimizers.Adam(0.01),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100),
    )
    with tempfile.TemporaryDirectory() as folder:
        stream = (
            sds.convert(path, folder)
            .shuffle(seed=0)
            .map(as_lines)
            .tokenize(tokenizer, columns={"lines.name": NAME_TOKENS, "lines.figure": FIGURE_TOKENS})
            .batch(
                16,
                table=["lines.latest", "lines.earliest", "lines.is_total"],
                length={"lines.name": NAME_TOKENS, "lines.figure": FIGURE_TOKENS},
                pad_values={"lines.is_total": -100},
            )
        )
        dataset = stream.to_tf(labels="lines.is_total")
        for name, spec in dataset.element_spec[0].items():
            print(f"{name:26}{spec.dtype.name:9}{spec.shape}")
        used = dataset.map(lambda inputs, labels: ({name: inputs[name] for name in model.input}, labels))
        return model.fit(used, epochs=epochs, verbose=2, shuffle=False).history["loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--epochs", type=int, default=5)
    train(**vars(parser.parse_args()))
