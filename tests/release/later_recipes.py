"""The runs that only release 37bbc88 and later ones can carry out, and the files that they read."""

from pathlib import Path

import pyarrow.compute as pc

import streamds as sds
from tests.release.recipes import Run, TorchRun, answers, chats, few, numbers, rows, sifted, tokens

FILES = Path(__file__).parent / "files"
# Each folder has the same 120 rows in several files.
KINDS = ("jsonl", "jsonl.gz", "jsonl.zst", "tar", "parquet", "large_groups", "indexed")


def files(kind="jsonl.gz"):
    return sds.open(FILES / kind)


def shuffled(kind="jsonl.gz"):
    return files(kind).shuffle(buffer=30, seed=1)


def mixed_files(**options):
    return sds.mix({"lines": files(), "tars": files("tar"), "parquet": files("parquet"), "few": few()}, **options)


def scaled(row, index, factor):
    return {"scaled": row["n"] * factor + index}


def weighed(row):
    return {"weights": [0.5] * len(row["input_ids"])}


_TWO = {"lanes": 2}
_KEEP = {"uneven": "keep"}

_IN_PLACE = {
    **{f"{kind} in order": Run(lambda kind=kind: files(kind).batch(4)) for kind in KINDS},
    **{f"{kind} shuffled": Run(lambda kind=kind: shuffled(kind).batch(4), steps=11, options=_TWO) for kind in KINDS},
    "lines on ranks": Run(lambda: shuffled().batch(4), ranks=2, options=_KEEP),
    "lines on more lanes than files": Run(lambda: shuffled().batch(4), steps=9, options={"lanes": 6}),
    "lines packed": Run(lambda: shuffled().tokenize("bytes").pack(20).batch(2), steps=9, options=_TWO),
    "lines repeated": Run(lambda: shuffled().repeat().batch(16), steps=11, options=_TWO),
    "lines repeated thrice": Run(lambda: shuffled().repeat(3).batch(16), steps=11, options=_TWO),
    "lines skipped": Run(lambda: files().skip(50).shuffle(buffer=30).batch(4), options=_TWO),
    "lines taken": Run(lambda: files().skip(5).take(70).batch(4), options=_TWO),
    "lines multiplied": Run(lambda: files().flat_map(lambda row: [row] * 5).batch(4)),
    "lines held out": Run(lambda: files().holdout(0.4)[1].batch(4)),
    "lines in a later epoch": Run(lambda: shuffled().batch(16), steps=11),
    "parquet by an expression": Run(lambda: files("parquet").filter(pc.field("n") >= 45).batch(4), options=_TWO),
    "indexed by an expression": Run(lambda: shuffled("indexed").filter(pc.field("n") >= 45).batch(4)),
    "parquet repeated": Run(lambda: shuffled("large_groups").repeat().batch(16), steps=11, options=_TWO),
    "parquet held out": Run(lambda: files("parquet").holdout(0.4)[1].batch(4)),
    "files mixed": Run(lambda: mixed_files().shuffle(buffer=60).batch(4), steps=9, options=_TWO),
    "files weighed": Run(lambda: mixed_files(weights=[3, 2, 2, 1]).shuffle(buffer=60).batch(4), steps=9),
    "lines carried over": Run(lambda: shuffled().batch(3), options=_TWO, earlier=(lambda: shuffled().batch(8),)),
    "parquet carried into a mixture": Run(
        lambda: sds.mix({"old": shuffled("parquet"), "new": files()}).batch(3),
        earlier=(lambda: shuffled("parquet").batch(8),),
    ),
}

_TABLES = {
    "concat": Run(lambda: sds.concat([numbers(), few()]).shuffle(buffer=30).batch(4)),
    "concat of stages": Run(
        lambda: sds.concat([tokens()[:30], rows().map(lambda row: {"text": "a"}).tokenize("bytes")[60:]]).batch(4)
    ),
    "sort": Run(lambda: numbers().sort(["label", "n"], reverse=[True, False]).batch(4), options=_TWO),
    "deduplicate": Run(lambda: rows().deduplicate("text").select("n").shuffle(buffer=30).batch(4)),
    "train side": Run(lambda: numbers().train_test_split(0.3, seed=4)["train"].shuffle(buffer=30).batch(4)),
    "test side": Run(lambda: numbers().train_test_split(0.3, seed=4)["test"].batch(4)),
    "in memory": Run(lambda: sifted().in_memory().shuffle(buffer=30).batch(4)),
}

_ARGUMENTS = {
    "map with options": Run(
        lambda: numbers().map(scaled, with_indices=True, remove_columns="label", fn_kwargs={"factor": 3}).batch(4)
    ),
    "batched map": Run(
        lambda: numbers().map(lambda group: {"m": group["n"][::-1]}, batched=True, batch_size=7).batch(4)
    ),
    "expression with options": Run(
        lambda: (
            rows()
            .filter(pc.field("n").isin(range(0, 300, 2)) & ~pc.starts_with(pc.field("text"), "the"))
            .filter(pc.field("score").is_null() | (pc.field("n").cast("float64") / 2 > 3))
            .select("n")
            .batch(4)
        )
    ),
    "with_format": Run(lambda: numbers().with_format("numpy")),
    "offsets and types": Run(lambda: rows().tokenize("bytes", offsets=True, token_type_ids=True).batch(2)),
    "named system": Run(lambda: chats(system="answer").batch(2)),
    "no system": Run(lambda: chats(system=False).batch(2)),
    "completions": Run(lambda: rows().tokenize_completions("bytes", "text", ["answer", "text"]).batch(2)),
    "pack with more": Run(
        lambda: answers().map(weighed).pack(50, seq_idx=True, keep="weights", window_packs=3, too_long="drop").batch(2)
    ),
    "pack split": Run(lambda: tokens().pack(16, whole=True, too_long="split", window=9).batch(2)),
    "distinct": Run(lambda: numbers().batch(3, distinct="label", window=12, drop="label")),
}

_CURSORS = {
    "ended by a take": Run(lambda: numbers().shuffle(buffer=30).repeat().batch(4).take(3)),
    "ranks apart": Run(lambda: numbers().filter(lambda row: row["n"] < 68).batch(4), steps=4, ranks=2, options=_KEEP),
    "ranks apart in one epoch": Run(
        lambda: numbers().filter(lambda row: not 30 <= row["n"] < 56).batch(4), 5, 2, _KEEP | {"lanes": 4}
    ),
    "take carried over": Run(
        lambda: numbers().shuffle(buffer=30).repeat().batch(3).take(20),
        options=_TWO,
        earlier=(lambda: numbers().shuffle(buffer=30).repeat().batch(4).take(10),),
    ),
    "counted repeat on lanes": Run(lambda: numbers().shuffle(buffer=30).repeat(3).batch(16), steps=11, options=_TWO),
    "take of a mixture, repeated": Run(
        lambda: sds.mix({"a": numbers(), "b": few()}).take(30).repeat(3).batch(4), steps=11, options=_TWO
    ),
    "skip of a mixture": Run(lambda: sds.mix({"a": numbers(), "b": few()}).skip(30).batch(4), options=_TWO),
}

LATER_RUNS = _IN_PLACE | _TABLES | _ARGUMENTS | _CURSORS

LATER_TORCH_RUNS = {
    "lines": TorchRun(lambda: shuffled().batch(4), workers=2),
    "parquet rows": TorchRun(lambda: shuffled("parquet"), batch_size=4),
}
