"""Tokenizing in threads: when workers are threads, how many there are, and that nothing else changes."""

import multiprocessing
import threading
import time
from concurrent.futures import wait

import pytest

import streamds as sds
from streamds import cores
from streamds.concurrency.ordered import ThreadPool
from streamds.execution import executor
from streamds.stages.tokenize.stage import Tokenize
from tests.text.samples import awkward_texts, sample


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)


@pytest.fixture(scope="module")
def rows():
    return sds.from_rows([{"text": text} for text in awkward_texts(30_000, 0, ["<r>"])])


def run(stream, **options):
    """The ids of all batches, the loader, and how many child processes it had."""
    before = set(multiprocessing.active_children())
    loader, ids, children = sds.Loader(stream, format="numpy", **options), [], set()
    for batch in loader:
        ids.append(batch["input_ids"].tolist())
        children |= set(multiprocessing.active_children()) - before
    return ids, loader, len(children)


def batched(stream):
    return stream.batch(500, pad_values={"input_ids": 0})


@pytest.mark.parametrize(("family", "added"), [("bert", "stripping"), ("t5", "stripping"), ("gpt2", "single-word")])
def test_workers_that_only_tokenize_are_threads_with_the_same_ids_and_counts(rows, family, added):
    stream = batched(rows.tokenize(sample(family, added)))
    in_threads, threaded, no_children = run(stream, num_workers=4)
    in_processes, forked, children = run(stream, num_workers=2, multiprocessing_context="fork")
    assert (no_children, children) == (0, 2)
    assert in_threads == in_processes == run(batched(rows.tokenize(sample(family, added), engine="reference")))[0]
    assert threaded.stats["texts_sent_to_reference"] == forked.stats["texts_sent_to_reference"] > 0


def test_prompts_that_are_made_by_columns_stay_in_threads(rows):
    stream = batched(rows.take(3000).prompt(text="Say: {{ text }}").tokenize(sample("bert")))
    ids, _, children = run(stream, num_workers=2)
    assert children == 0 and ids == run(stream)[0]


def test_packing_whole_examples_stays_in_threads(rows):
    stream = rows.take(3000).tokenize(sample("bert")).pack(512, whole=True, end_id=0, too_long="drop").batch(4)
    ids, _, children = run(stream, num_workers=2)
    assert children == 0 and ids == run(stream, num_workers=2, multiprocessing_context="fork")[0]


def test_work_that_holds_the_gil_still_gets_processes(rows):
    few = rows.take(3000)
    for stream in (
        few.tokenize(sample("bert"), engine="reference"),
        few.tokenize(sample("clip")),  # The reference works out each new word under this pre-tokenizer.
        few.map(lambda row: row).tokenize(sample("bert")),
        few.prompt(text="{{ text | upper }}").tokenize(sample("bert")),
    ):
        assert run(batched(stream), num_workers=2)[2] == 2


@pytest.mark.parametrize(
    ("ranks", "workers", "threads"),
    [("1", 0, executor.DEFAULT_THREADS), ("1", 6, 6), ("4", 0, 2), ("4", 6, 2), ("8", 6, 1), ("16", 0, 0), ("", 9, 8)],
)
def test_the_ranks_of_a_node_share_its_cores(monkeypatch, rows, ranks, workers, threads):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    sizes = []
    monkeypatch.setattr(executor, "ThreadPool", lambda size: sizes.append(size) or ThreadPool(size))
    run(batched(rows.take(1000).tokenize(sample("bert"))), num_workers=workers, lanes=4)
    assert sizes == ([threads] if threads else [])


def test_a_pool_runs_as_many_jobs_at_once_as_its_size_and_survives_errors():
    pool, together, threads = ThreadPool(3), threading.Barrier(3, timeout=60), set()

    def job():
        threads.add(threading.current_thread())
        together.wait()
        raise ValueError("from a job")

    gate = threading.Event()
    first = [pool.submit(gate.wait) for _ in range(3)]
    jobs = [pool.submit(job) for _ in range(9)]
    gate.set()
    wait(first + jobs)
    assert [type(job.exception()) for job in jobs] == [ValueError] * 9
    assert len(threads) == 3
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def test_spans_do_not_shrink_while_a_built_in_stage_waits(monkeypatch):
    sizes, apply = [], Tokenize.apply

    def delayed(stage, span, *arguments):
        sizes.append(len(span))
        time.sleep(0.1)  # As when the machine has no core free.
        return apply(stage, span, *arguments)

    monkeypatch.setattr(Tokenize, "apply", delayed)
    monkeypatch.setattr("streamds.plan.flows.read.SPAN_ROWS", 100)
    rows = sds.from_rows([{"text": "a"}] * 1200).tokenize("bytes").batch(1)
    assert sum(1 for _ in sds.Loader(rows, format="numpy")) == 1200 and set(sizes) == {100}
