"""Each workload twice: as a streamds recipe, and as the code that a careful user of a peer writes.

A peer reads and shuffles rows, and calls ``collate`` on ``group`` of them in its workers. ``finish`` then makes batches
in the training process. Workers hand over NumPy arrays, which cross several times faster than tensors do.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch

import streamds as sds

from .corpus import Corpus, Row
from .harness import BUFFER_ROWS
from .tokenizing import Encode, pad, streamds_tokenizer, transformers_tokenizer


@dataclass(frozen=True)
class Workload:
    corpora: tuple[Corpus, ...]
    tokenizer: str | None = None

    unit: ClassVar = "Rows"
    group: ClassVar = 32
    slack: ClassVar = 0.0  # The share of an epoch that sides may differ by.
    tail: ClassVar = 0  # The entries of ``contents`` that a side may leave out at the end of an epoch.

    def stream(self, datasets: list[sds.Dataset], buffer: int | str = BUFFER_ROWS) -> sds.Stream:
        return self.recipe(self.source(datasets).shuffle(buffer=buffer))

    def source(self, datasets: list[sds.Dataset]) -> sds.Stream:
        return datasets[0]

    def recipe(self, rows: sds.Stream) -> sds.Stream:
        raise NotImplementedError

    def collate(self, encode: Encode, rows: list[Row]) -> Any:
        raise NotImplementedError

    def finish(self, items: Iterable) -> Iterable:
        return ({name: torch.from_numpy(array) for name, array in item.items()} for item in items)

    def count(self, batch: Any) -> int:
        return batch["input_ids"].shape[0]

    def contents(self, batch: Any) -> Iterable:
        """What must be the same on all sides, in any order."""
        raise NotImplementedError

    def texts(self, rows: list[Row]) -> list[str]:
        """All that has to be tokenized."""
        raise NotImplementedError

    def digest(self, batches: Iterable) -> Counter:
        return Counter(chain.from_iterable(map(self.contents, batches)))


def _unpadded(ids: torch.Tensor, real: torch.Tensor) -> list[tuple]:
    return [tuple(row[mask].tolist()) for row, mask in zip(ids, real.bool(), strict=True)]


class Rows(Workload):
    """Shuffled Python dicts."""

    group = 1024
    count = None

    def recipe(self, rows):
        return rows

    def collate(self, encode, rows):
        return rows

    def finish(self, items):
        return chain.from_iterable(items)

    def contents(self, row):
        return [tuple(sorted(row.items()))]


class Images(Workload):
    """Batches of encoded images and their labels."""

    def recipe(self, rows):
        return rows.batch(self.group)

    def collate(self, encode, rows):
        return {"image": [row["image"] for row in rows], "label": np.array([row["label"] for row in rows])}

    def finish(self, items):
        return (item | {"label": torch.from_numpy(item["label"])} for item in items)

    def count(self, batch):
        return len(batch["image"])

    def contents(self, batch):
        return zip(map(bytes, batch["image"]), batch["label"].tolist(), strict=True)


class Classification(Workload):
    """Labelled sentences, padded to each batch's longest."""

    def recipe(self, rows):
        return rows.tokenize(streamds_tokenizer(self.tokenizer), "sentence").batch(self.group)

    def collate(self, encode, rows):
        return self.padded(*encode(self.texts(rows)), rows)

    def padded(self, ids, lengths, rows):
        ids, mask = pad(ids, lengths, transformers_tokenizer(self.tokenizer).pad_token_id)
        return {"input_ids": ids, "attention_mask": mask, "labels": np.array([row["label"] for row in rows])}

    def contents(self, batch):
        return zip(_unpadded(batch["input_ids"], batch["attention_mask"]), batch["labels"].tolist(), strict=True)

    def texts(self, rows):
        return [row["sentence"] for row in rows]


class Pretraining(Workload):
    """Documents joined with the end token and cut into batches of 8 × 1,024."""

    unit, group, slack, tail = "Tokens", 64, 0.005, 1024
    size, length = 8, 1024

    def recipe(self, rows):
        return rows.tokenize(streamds_tokenizer(self.tokenizer)).pack(self.length).batch(self.size)

    def collate(self, encode, rows):
        ids, lengths = encode(self.texts(rows))
        return np.insert(ids, np.cumsum(lengths), transformers_tokenizer(self.tokenizer).eos_token_id)

    def finish(self, items):
        left, step = np.empty(0, np.int64), self.size * self.length
        for ids in items:
            left = np.concatenate([left, ids])
            while len(left) >= step:
                yield self.batch(left[:step])
                left = left[step:]
        if len(left) >= self.length:
            yield self.batch(left[: len(left) - len(left) % self.length])

    def batch(self, ids):
        ids = torch.from_numpy(ids.reshape(-1, self.length))
        return {"input_ids": ids, "labels": ids}

    def count(self, batch):
        return batch["input_ids"].numel()

    def contents(self, batch):
        ids = batch["input_ids"]
        return (ids[batch["attention_mask"].bool()] if "attention_mask" in batch else ids.flatten()).tolist()

    def texts(self, rows):
        return [row["text"] for row in rows]


class TwoTasks(Workload):
    """Sentiment and translation as prompted text, mixed so that every row comes once."""

    def source(self, datasets):
        reviews, pairs = datasets
        sentiment = reviews.prompt(input="Is this review positive? {{ sentence }}", target="{{ ['no', 'yes'][label] }}")
        translate = pairs.prompt(input="translate English to French: {{ en }}", target="{{ fr }}")
        return sds.mix({"sentiment": sentiment, "translate": translate})

    def recipe(self, rows):
        tokenizer = streamds_tokenizer(self.tokenizer)
        return rows.tokenize(tokenizer, "input", target="target", style="seq2seq").batch(self.group)

    def prompted(self, row):
        if row.get("sentence") is None:
            return f"translate English to French: {row['en']}", row["fr"]
        return f"Is this review positive? {row['sentence']}", ("no", "yes")[row["label"]]

    def collate(self, encode, rows):
        inputs, targets = zip(*map(self.prompted, rows), strict=True)
        return self.padded(encode(list(inputs)), encode(list(targets)))

    def padded(self, inputs, targets):
        (ids, mask), (labels, _) = pad(*inputs, 0), pad(*targets, -100)
        shifted = np.zeros_like(labels)  # T5 both pads and starts its decoder with 0.
        shifted[:, 1:] = labels[:, :-1].clip(0)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels, "decoder_input_ids": shifted}

    def contents(self, batch):
        targets = batch["labels"] != -100
        columns = [("input_ids", batch["attention_mask"]), ("labels", targets), ("decoder_input_ids", targets)]
        return zip(*(_unpadded(batch[name], real) for name, real in columns), strict=True)

    def texts(self, rows):
        return [text for row in rows for text in self.prompted(row)]


class Chat(Workload):
    """Whole conversations packed into batches of 4 × 2,048, with loss on the assistant's turns."""

    unit, group = "Target tokens", 128
    size, length = 4, 2048
    # SmolLM2's template with generation tags added: transformers needs them to find the assistant's tokens.
    template = (
        "{% for message in messages %}{% if loop.first and message.role != 'system' %}"
        "{{ '<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n' }}"
        "{% endif %}{{ '<|im_start|>' + message.role + '\n' }}{% if message.role == 'assistant' %}"
        "{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
        "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    )

    def recipe(self, rows):
        chats = rows.tokenize(streamds_tokenizer(self.tokenizer), messages="messages")
        return chats.pack(self.length, too_long="drop").batch(self.size)

    def collate(self, encode, rows):
        encoded = transformers_tokenizer(self.tokenizer).apply_chat_template(
            [row["messages"] for row in rows], chat_template=self.template, return_assistant_tokens_mask=True
        )
        examples = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
        packs, filled = [], []
        for ids, mask in sorted(examples, key=lambda example: -len(example[0])):
            place = next((n for n, used in enumerate(filled) if used + len(ids) <= self.length), len(packs))
            if place == len(packs):
                packs.append(np.repeat([[0], [-100], [0]], self.length, axis=1))
                filled.append(0)
            start, ids = filled[place], np.array(ids)
            filled[place] += len(ids)
            packs[place][:, start : filled[place]] = ids, np.where(mask, ids, -100), np.arange(len(ids))
        return np.stack(packs)

    def finish(self, items) -> Iterator:
        waiting = []
        for pack in chain(chain.from_iterable(items), [None]):
            if waiting and (pack is None or len(waiting) == self.size):
                columns = torch.from_numpy(np.stack(waiting, axis=1))
                yield dict(zip(("input_ids", "labels", "position_ids"), columns, strict=True))
                waiting = []
            waiting.append(pack)

    def count(self, batch):
        return int(np.count_nonzero(batch["labels"].numpy() != -100))

    def contents(self, batch):
        return batch["labels"][batch["labels"] != -100].tolist()

    def texts(self, rows):
        conversations = [row["messages"] for row in rows]
        return transformers_tokenizer(self.tokenizer).apply_chat_template(conversations, tokenize=False)
