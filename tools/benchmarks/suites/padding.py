"""The share of positions that hold padding. Nothing here is timed."""

import streamds as sds

from ..corpus import ALPACA, SST2
from ..harness import BUFFER_ROWS, Bench, isolated
from ..report import Report
from ..sides import our_folder
from ..tokenizing import BERT, SMOLLM, streamds_tokenizer


def padding(bench: Bench) -> Report:
    report = Report("Padding")
    chats = sds.open(our_folder(bench, ALPACA)).tokenize(streamds_tokenizer(SMOLLM), messages="messages")
    sentences = sds.open(our_folder(bench, SST2)).tokenize(streamds_tokenizer(BERT), "sentence")

    def waste(rows: sds.Dataset, batches: sds.Stream) -> float:
        tokens = sum(len(row["input_ids"]) for row in rows)
        return 100 * (1 - tokens / sum(batch["input_ids"].numel() for batch in batches))

    def measure() -> list[float]:
        mixed_chats, mixed_sentences = chats.shuffle(buffer=BUFFER_ROWS), sentences.shuffle(buffer=BUFFER_ROWS)
        return [
            waste(chats, mixed_chats.batch(32)),
            waste(chats, mixed_chats.pack(2048, too_long="error").batch(4)),
            waste(sentences, mixed_sentences.batch(32)),
            waste(sentences, mixed_sentences.batch(32, bucket=True)),
        ]

    plain_chats, packed, plain_sentences, bucketed = isolated(measure)
    report.table(["Plain batches of 32", "Padding (%)"], [["Alpaca", plain_chats], ["SST-2", plain_sentences]])
    report.at_most("Alpaca, `pack(2048)`", packed, 2, "%")
    report.at_most("SST-2, `batch(32, bucket=True)`", bucketed, 10, "%")
    return report
