"""The rows that the suites use, read from the public files with no library under test."""

import gzip
import io
import json
import random
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .harness import Bench

Row = dict
DOCUMENT_CHARACTERS = 3000
_SOURCE_SUFFIXES = {".py", ".pyi", ".pyx", ".pxd", ".pxi", ".c", ".cc", ".cpp", ".h", ".hpp", ".cuh", ".js", ".cmake"}


class Corpus(NamedTuple):
    name: str
    read: Callable[[Bench], list[Row]]

    def times(self, copies: int) -> "Corpus":
        """Each copy has an order of its own, so that compression gains nothing from the repeats."""

        def read(bench: Bench) -> list[Row]:
            rows = self.read(bench)
            return [row for copy in range(copies) for row in random.Random(copy).sample(rows, len(rows))]

        return self if copies == 1 else Corpus(f"{self.name}-x{copies}", read)

    def sample(self, count: int) -> "Corpus":
        return Corpus(f"{self.name}-{count}", lambda bench: random.Random(0).sample(self.read(bench), count))

    def size(self, bench: Bench) -> int:
        return bench.remembered(f"{self.name}/size", lambda: len(self.read(bench)))

    def megabytes(self, bench: Bench) -> float:
        def measure() -> float:
            return sum(len(row["text"].encode()) for row in self.read(bench)) / 1e6

        return bench.remembered(f"{self.name}/megabytes", measure)


def parts(rows: Sequence, count: int) -> list[Sequence]:
    return [rows[len(rows) * part // count : len(rows) * (part + 1) // count] for part in range(count)]


def write_json_lines(rows: Iterable[Row], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _lines(data: bytes) -> list[str]:
    return [line.decode() for line in data.splitlines()]


def _sst2(bench: Bench) -> list[Row]:
    cells = (line.split("\t") for line in _lines(bench.public("sst2/train.tsv").read_bytes())[1:])
    return [{"sentence": sentence, "label": int(label)} for sentence, label in cells]


def _novels(bench: Bench) -> list[Row]:
    rows = []
    for path in sorted(bench.public("gutenberg-en").glob("*.txt")):
        text, start = path.read_text(encoding="utf-8-sig"), 0
        while start < len(text):
            stop = text.find("\n", start + DOCUMENT_CHARACTERS) + 1 or len(text)
            rows.append({"text": text[start:stop]})
            start = stop
    return rows


def _code(_: Bench) -> list[Row]:
    """The source files of the benchmark's own environment, each text once, up to 400 MB."""
    roots = {sysconfig.get_path(name) for name in ("purelib", "stdlib", "include")}
    paths = sorted(path for root in roots for path in Path(root).rglob("*") if path.suffix in _SOURCE_SUFFIXES)
    texts = list(dict.fromkeys(path.read_text("utf-8", "replace") for path in paths if path.is_file()))
    sizes = np.cumsum([len(text) for text in texts])
    return [{"text": text} for text in texts[: np.searchsorted(sizes, 400e6)] if text]


def _multi30k(bench: Bench) -> list[Row]:
    sides = [_lines(gzip.decompress(bench.public(f"multi30k/train.{code}.gz").read_bytes())) for code in ("en", "fr")]
    return [{"en": english, "fr": french} for english, french in zip(*sides, strict=True)]


def _ntrex(bench: Bench) -> list[Row]:
    paths = sorted(bench.public("ntrex-multilingual").glob("*.txt"))
    return [{"sentence": line, "label": n} for n, path in enumerate(paths) for line in _lines(path.read_bytes())]


def _alpaca(bench: Bench) -> list[Row]:
    rows = json.loads(bench.public("instruct-chat/alpaca_en_demo.json").read_bytes())
    return [_exchange(f"{row['instruction']}\n{row['input']}".strip(), row["output"]) for row in rows]


def _chats(bench: Bench) -> list[Row]:
    problems = map(json.loads, _lines(bench.public("gsm8k/train.jsonl").read_bytes()))
    chats = json.loads(bench.public("instruct-chat/kto_en_demo.json").read_bytes())
    rows = [*_alpaca(bench), *(_exchange(row["question"], row["answer"]) for row in problems)]
    rows += [{"messages": chat["messages"]} for chat in chats]
    # Libraries differ in what they do with a conversation that is longer than a pack, so there is none.
    return [row for row in rows if len(json.dumps(row)) < 4000]


def _exchange(question: str, answer: str) -> Row:
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def _images(_: Bench) -> list[Row]:
    from PIL import Image

    generator, rows = np.random.default_rng(0), []
    for number in range(20_000):
        file = io.BytesIO()
        picture = Image.fromarray(generator.integers(0, 256, (28, 28, 3), np.uint8))
        picture.resize((160, 160), Image.Resampling.BILINEAR).save(file, "JPEG", quality=85)
        rows.append({"image": file.getvalue(), "label": number % 1000})
    return rows


def _tables(bench: Bench) -> list[Row]:
    def number(cell: str) -> float | None:
        digits = cell.strip("$%() ").replace(",", "")
        return float(digits) if digits.replace(".", "", 1).isdecimal() else None

    def line(cells: list[str]) -> Row:
        return {"name": cells[0], "figure": cells[1], "latest": number(cells[1]), "earliest": number(cells[-1])}

    records = json.loads(bench.public("tatqa/tatqa_dataset_dev.json").read_bytes())
    return [{"lines": [line(cells) for cells in record["table"]["table"]]} for record in records]


SST2 = Corpus("sst2", _sst2)
NOVELS = Corpus("novels", _novels)
CODE = Corpus("code", _code)
MULTI30K = Corpus("multi30k", _multi30k)
NTREX = Corpus("ntrex", _ntrex)
ALPACA = Corpus("alpaca", _alpaca)
CHATS = Corpus("chats", _chats)
IMAGES = Corpus("images", _images)
TABLES = Corpus("tables", _tables)
