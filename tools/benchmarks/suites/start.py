"""What the clocks of the other suites leave out: imports, and loading a tokenizer.

Each run is a new interpreter, and the tokenizer's files are on the disk. Both sides import torch, and neither has
workers. Loading a tokenizer in streamds includes building its fast engine and checking that against the reference.
"""

import shutil
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from .. import starting
from ..corpus import NTREX, SST2
from ..harness import Bench
from ..peers import litdata
from ..report import Report
from ..sides import our_folder, peer_folder
from ..tokenizing import BERT, GPT2, XLMR


def _tokenizer_folder(bench: Bench, name: str) -> Path:
    """A copy on the disk, so that no request to the hub is timed."""

    def copy(folder: Path) -> None:
        for file in ("tokenizer.json", "tokenizer_config.json", "config.json"):
            shutil.copy(hf_hub_download(name, file), folder / file)

    return bench.prepared(f"tokenizers/{name}", copy)


def start(bench: Bench) -> Report:
    report, rows = Report("Starting"), []
    for title, corpus, name in (("SST-2, BERT", SST2, BERT), ("13 languages, XLM-R", NTREX, XLMR)):
        sides = {starting.our_first_batch: our_folder(bench, corpus)}
        sides[starting.litdata_first_batch] = peer_folder(bench, corpus, litdata)
        folder = _tokenizer_folder(bench, name)
        seconds = bench.medians(
            {side: partial(starting.in_new_interpreter, side, sides[side], folder) for side in sides}
        )
        rows.append([title, *seconds.values()])
    report.table(["From `import` to the first batch", "streamds (s)", "LitData + transformers (s)"], rows)

    rows = []
    for title, name in (("BERT", BERT), ("GPT-2", GPT2), ("XLM-R", XLMR)):
        folder = _tokenizer_folder(bench, name)
        loads = (starting.our_engine, starting.reference_engine)
        ours, reference = bench.medians({f: partial(starting.in_new_interpreter, f, folder) for f in loads}).values()
        rows.append([title, ours, reference, ours / reference])
        if name == XLMR:  # The others load too quickly to matter.
            report.at_most(f"{title}: loading the engine over the reference", ours / reference, 1.2, is_listed=False)
    report.table(["CPU to load a tokenizer", "streamds (s)", "`tokenizers` alone (s)", "streamds over it"], rows)
    return report
