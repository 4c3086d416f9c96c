"""A workload's sides, each a function from a count of workers to an epoch's batches, over data prepared for it."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import streamds as sds

from .corpus import Corpus, parts
from .harness import Bench, format_version
from .peers import grain, huggingface, litdata, mapped, mosaic, pretokenized, webdataset, zephon
from .tokenizing import gigatoken_encode, streamds_tokenizer, tokie_encode, transformers_encode
from .workloads import Chat, Classification, Pretraining, Workload

Side = Callable[[int], Iterable]
HUGGING_FACE, LITDATA = "Hugging Face streaming", "LitData"
PRETOKENIZED, MAPPED = "Hugging Face, pre-tokenized", "Memory-mapped tokens"
TOKIE, GIGATOKEN = "LitData + tokie", "LitData + gigatoken"
STREAMING = {
    HUGGING_FACE: huggingface,
    LITDATA: litdata,
    "Mosaic": mosaic,
    "WebDataset": webdataset,
    "Zephon": zephon,
    "Grain": grain,
}


def our_folder(bench: Bench, corpus: Corpus) -> Path:
    def write(folder: Path) -> None:
        sds.convert(corpus.read(bench), folder)

    return bench.prepared(f"{corpus.name}/streamds", write, format_version())


def peer_folder(bench: Bench, corpus: Corpus, peer) -> Path:
    name = f"{corpus.name}/{peer.__name__.rpartition('.')[2]}"
    return bench.prepared(name, lambda folder: peer.write(corpus.read(bench), folder))


def pretokenized_folder(bench: Bench, workload: Workload, peer=pretokenized) -> Path:
    (corpus,) = workload.corpora
    name = f"{corpus.name}/{peer.__name__.rpartition('.')[2]}"
    return bench.prepared(name, lambda folder: peer.write(corpus.read(bench), folder, workload))


def our_stream(bench: Bench, workload: Workload) -> Callable[[], sds.Stream]:
    folders = [our_folder(bench, corpus) for corpus in workload.corpora]
    if workload.tokenizer:
        streamds_tokenizer(workload.tokenizer)
    return lambda: workload.stream([sds.open(folder) for folder in folders])


def collate_of(workload: Workload, encoder: Callable = transformers_encode) -> Callable:
    return partial(workload.collate, workload.tokenizer and encoder(workload.tokenizer))


def plain_batches(bench: Bench, workload: Workload) -> Iterable:
    """The epoch with no loader at all, which says what every side must deliver."""
    rows = [row for corpus in workload.corpora for row in corpus.read(bench)]
    return workload.finish(map(collate_of(workload), parts(rows, -(-len(rows) // workload.group))))


def total_of(bench: Bench, workload: Workload) -> int:
    if workload.unit == "Rows":
        return sum(corpus.size(bench) for corpus in workload.corpora)
    name = f"{workload.corpora[0].name}/tokens"
    return bench.remembered(name, lambda: sum(map(workload.count, plain_batches(bench, workload))))


def all_sides(bench: Bench, workload: Workload) -> dict[str, Side]:
    def side(peer, encoder: Callable = transformers_encode) -> Side:
        folders = [peer_folder(bench, corpus, peer) for corpus in workload.corpora]
        return partial(peer.batches, folders, workload, collate_of(workload, encoder))

    stream = our_stream(bench, workload)
    sides: dict[str, Side] = {"streamds": lambda workers: sds.Loader(stream(), num_workers=workers)}
    sides |= {name: side(peer) for name, peer in STREAMING.items()}
    if workload.tokenizer and not isinstance(workload, Chat):
        sides[TOKIE] = side(litdata, tokie_encode)
    if isinstance(workload, Classification | Pretraining):
        sides[PRETOKENIZED] = partial(pretokenized.batches, pretokenized_folder(bench, workload), workload)
    if isinstance(workload, Pretraining):
        sides[GIGATOKEN] = side(litdata, gigatoken_encode)
        sides[MAPPED] = partial(mapped.batches, pretokenized_folder(bench, workload, mapped), workload)
    return sides
