"""What wrote data/ and record.json, as ``python -m tests.release.write_record`` with streamds at commit e6998ee.

Run it only against a release, never against work in progress. A record is never rewritten: it stands for checkpoints
that users hold. To cover more, write another record beside it from a later release.
"""

import json
import sys
import tempfile

import streamds as sds
from tests.release import running
from tests.release.recipes import DATA, RUNS, TORCH_RUNS, WORDS


def row(n):
    words = [WORDS[(n * 3 + place * (1 + n % 4)) % len(WORDS)] for place in range(2 + n * 5 % 7)]
    text, answer = " ".join(words), " ".join(WORDS[(n + place) % len(WORDS)] for place in range(1 + n % 2))
    turns = [("system", "Be brief.")] * (n % 3 == 0) + [("user", text), ("assistant", answer)]
    turns += [("user", "Again?"), ("assistant", words[0])] * (n % 2)
    return {
        "n": n,
        "label": n % 3,
        "score": None if n % 4 == 1 else n / 8,
        "text": text,
        "answer": answer,
        "words": words,
        "tags": [len(word) % 3 for word in words],
        "lines": [{"name": word, "price": len(word) / 2} for word in words[: 1 + n % 4]],
        "chat": [{"role": role, "content": content} for role, content in turns],
    }


def write_data():
    layout = {"block_rows": 8, "shard_size": "12KiB", "labels": {"label": ["low", "middle", "high"]}}
    sds.convert([row(n) for n in range(90)], DATA, **layout)
    sds.convert([row(n) for n in range(90, 120)], DATA, mode="append", **layout)
    sds.convert([row(n) for n in range(500, 513)], DATA, split="few", labels=layout["labels"])


def entries():
    for name, run in RUNS.items():
        entry = running.play(run)
        if run.ranks > 1:
            entry["alone"] = running.resume(run, entry["states"], 1)
        yield name, entry
    with tempfile.TemporaryDirectory() as folder:
        for name, state in running.gather(folder)[0].items():
            yield f"gathered: {name}", state
    for name, run in TORCH_RUNS.items():
        yield f"torch: {name}", running.play_torch(run)


if __name__ == "__main__":
    if running.RECORD.exists():
        sys.exit(f"{running.RECORD.name} exists, and a record is never rewritten.")
    if not DATA.exists():
        write_data()
    lines = [f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}" for name, entry in entries()]
    running.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
