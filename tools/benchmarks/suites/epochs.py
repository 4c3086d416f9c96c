"""One shuffled epoch of each workload, on every side."""

from dataclasses import replace
from functools import partial

from ..corpus import CHATS, IMAGES, MULTI30K, NOVELS, NTREX, SST2
from ..harness import Bench, epoch, isolated
from ..limits import CORES, limit_of
from ..report import Report, figure
from ..sides import GIGATOKEN, HUGGING_FACE, LITDATA, PRETOKENIZED, STREAMING, TOKIE, all_sides, plain_batches, total_of
from ..tokenizing import BERT, GPT2, SMOLLM, T5, XLMR
from ..workloads import Chat, Classification, Images, Pretraining, Rows, TwoTasks, Workload

BEST = "the best streaming peer"
NO_SLOWER = 0.9  # Two medians of the same side differ by about so much.
SENTENCES = Classification((SST2,), BERT)
PROSE = Pretraining((NOVELS,), GPT2)
SHORT_ROWS = Rows((SST2.times(5),))  # Only data that is not tokenized is repeated, since repeats favour a memo.
MIXTURE = TwoTasks((SST2, MULTI30K), T5)


def sst2(bench: Bench) -> Report:
    targets = {BEST: 30, PRETOKENIZED: 7, TOKIE: 14}
    return compare(bench, "SST-2, BERT, batches of 32", SENTENCES, targets)


def novels(bench: Bench) -> Report:
    targets = {BEST: 45, PRETOKENIZED: 2, TOKIE: 2.4}
    return compare(bench, "Novels, GPT-2, packed 8 × 1,024", PROSE, targets, sample=64)


def rows(bench: Bench) -> Report:
    return compare(bench, "Short Python rows, no tokenizer", SHORT_ROWS, {LITDATA: 6})


def t5(bench: Bench) -> Report:
    return compare(bench, "Two prompted tasks, T5, batches of 32", MIXTURE, {BEST: 1, HUGGING_FACE: 5})


def chat(bench: Bench) -> Report:
    return compare(bench, "Chat, SmolLM2, packed 4 × 2,048", Chat((CHATS,), SMOLLM), {BEST: 15}, sample=128)


def multilingual(bench: Bench) -> Report:
    targets = {BEST: 1, PRETOKENIZED: 1.5, TOKIE: 5}
    return compare(bench, "13 languages, XLM-R, batches of 32", Classification((NTREX,), XLMR), targets)


def images(bench: Bench) -> Report:
    return compare(bench, "Images as bytes, batches of 32", Images((IMAGES.times(3),)), {LITDATA: 1})


def compare(bench: Bench, title: str, workload: Workload, targets: dict[str, float], sample: int = 512) -> Report:
    report = Report(title)
    remarks = check(bench, replace(workload, corpora=tuple(corpus.sample(sample) for corpus in workload.corpora)))
    total = total_of(bench, workload)

    def run(side, workers):
        return epoch(partial(side, workers), workload.count, total, bench.limit, workload.slack)

    results = bench.contest({name: partial(run, side) for name, side in all_sides(bench, workload).items()})
    report.ranking(workload.unit, results)
    limit, seconds = limit_of(bench, workload)
    ours = results["streamds"]
    report.blocks.append(
        f"An epoch is {total:,} {workload.unit.lower()}. The limit, {limit} alone on {CORES} cores, is "
        f"{figure(total / seconds)} a second.{remarks}"
    )
    report.figures = {name: best.rate for name, best in results.items()}
    rates = report.figures | {BEST: max(results[name].rate for name in STREAMING)}
    for name, bound in targets.items():
        report.at_least(f"Over {name}", ours.rate / rates[name], bound, is_listed=False)
    gain = ours.by_workers[2] / ours.by_workers[0]
    report.at_least("Two workers over none", gain, NO_SLOWER, is_listed=False)
    report.blocks[-1] += f" With two workers streamds runs at {figure(gain)} times its speed with none."
    return report


def check(bench: Bench, workload: Workload) -> str:
    """Runs every side to the end of a small dataset, and compares all that it delivers with a plain loop's."""
    sides, remarks = all_sides(bench, workload), ""
    due = isolated(lambda: workload.digest(plain_batches(bench, workload)))
    for name, side in sides.items():
        got = isolated(lambda side=side: workload.digest(side(0)))
        wrong = max((due - got).total(), (got - due).total())
        if wrong > workload.tail:
            difference = f"{name} got {wrong:,} of a sample's {due.total():,} {workload.unit.lower()} wrong."
            if name not in (TOKIE, GIGATOKEN):  # These show an engine's speed, and are known not to be exact.
                raise AssertionError(difference)
            remarks += f" {difference}"
    return remarks
