"""Zephon, over Parquet, with its own operators. "0 workers" is its default of threads, and "2" its process runner."""

import multiprocessing

from zephon import Pipeline
from zephon.build_index import build_index
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from ..harness import BUFFER_ROWS
from ..tokenizing import flat, transformers_tokenizer
from ..workloads import Chat, Classification, Images, Pretraining
from . import huggingface


def write(rows, folder):
    huggingface.write(rows, folder)
    build_index("parquet", folder)


def batches(folders, workload, collate, workers):
    datasets = [Dataset.from_path(f"task-{number}", str(folder)) for number, folder in enumerate(folders)]
    # It can shuffle row numbers or buffer rows. The first is quicker on text, and the second on images.
    buffered = isinstance(workload, Images)
    source = StaticMixtureWorkSource(
        datasets,
        {dataset.name: len(dataset) for dataset in datasets},
        shuffle_block_size=None if buffered else BUFFER_ROWS,
        exhausted_policy="redistribute",
    )
    pipeline = Pipeline(source).shuffle(BUFFER_ROWS) if buffered else Pipeline(source)
    if workers:
        pipeline.options(runner="process", mp_context=multiprocessing.get_context("fork"))
    options = {"parallelism": workers or None}
    tokenizer = workload.tokenizer and transformers_tokenizer(workload.tokenizer)
    if isinstance(workload, Pretraining):
        pipeline.tokenize(tokenizer, field="text", special_tokens="eos", add_attention_mask=False, **options)
        pipeline.pack_flat(workload.length, algorithm="wrap", emit_positions=False)
        return (batch.to_training() for batch in pipeline.batch(workload.size, drop_last=False))
    if isinstance(workload, Chat):
        pipeline.tokenize_chat(tokenizer, chat_template=workload.template, **options)
        pipeline.pack_flat(workload.length, algorithm="best_fit", num_bins=16, pad_token_id=0)
        return (batch.to_training(return_labels=True) for batch in pipeline.batch(workload.size, drop_last=False))
    if isinstance(workload, Classification):
        options |= {"special_tokens": "tokenizer_default", "preserve_upstream_payload": True}
        pipeline.tokenize(tokenizer, field="sentence", add_attention_mask=False, **options)

        def collate(rows):
            return workload.padded(*flat([row["input_ids"] for row in rows]), rows)

    # Its tokenize operator has no targets, so the two-task mixture is tokenized a batch at a time, as for the others.
    groups = pipeline.batch(workload.group, drop_last=False)
    return workload.finish(collate([record.payload for record in batch.records]) for batch in groups)
