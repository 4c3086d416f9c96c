"""The stock ``DataLoader`` over a map-style dataset: the same line on both sides."""

from functools import partial

import datasets
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding

import streamds as sds

from ..corpus import SST2
from ..harness import Bench, epoch
from ..report import Report
from ..sides import PRETOKENIZED, our_folder, pretokenized_folder
from ..tokenizing import BERT, streamds_tokenizer, transformers_tokenizer
from .epochs import SENTENCES


def map_style(bench: Bench) -> Report:
    report = Report("SST-2 in a stock DataLoader")
    ours, theirs, total = our_folder(bench, SST2), pretokenized_folder(bench, SENTENCES), SST2.size(bench)
    tokenizer, collate = streamds_tokenizer(BERT), DataCollatorWithPadding(transformers_tokenizer(BERT))

    def run(dataset, workers):
        def build():
            return DataLoader(dataset(), batch_size=32, shuffle=True, collate_fn=collate, num_workers=workers)

        return epoch(build, SENTENCES.count, total, 2 * bench.limit)

    sides = {
        "streamds": partial(run, lambda: sds.open(ours).tokenize(tokenizer, "sentence").drop("sentence")),
        PRETOKENIZED: partial(run, lambda: datasets.load_from_disk(theirs)),
    }
    results = bench.contest(sides)
    report.ranking("Rows", results)
    report.at_least(f"Over {PRETOKENIZED}", results["streamds"].rate / results[PRETOKENIZED].rate, 1, is_listed=False)
    return report
