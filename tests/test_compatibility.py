"""The batches and states of the first release. A failure here means that users' checkpoints would break."""

import json
from itertools import islice
from pathlib import Path

import pytest

import streamds as sds
from tests.format.version_1 import FOLDER
from tests.numbered import loader, plain
from tests.release.corrected import CORRECTED, is_listed

# For each recipe: its first batches, the state after them, and the batches that follow. Never written again.
RECORD = json.loads((Path(__file__).parent / "order_1.json").read_text())


def values(batch):
    return {name: value for name, value in plain(batch).items() if name != "use_cache"}  # No release had it.


def recipes():
    data = sds.open(FOLDER, split="train").select("n", "label")
    prompted = data.prompt(text=["Is {{ n }} odd?", "{{ n }}: odd?"], target="{{ label }}")
    tokens = prompted.tokenize("bytes")
    odd = tokens.filter(lambda row: row["label"])
    answers = prompted.tokenize("bytes", target="target", style="causal")
    small = sds.from_rows([{"n": -n, "label": 0} for n in range(7)])
    return {
        "shuffled": data.shuffle(buffer=40, seed=1).batch(4),
        "by bytes": data.shuffle(buffer="1kB").repeat().batch(4),
        "permuted": data.permute(3).holdout(0.5)[1].batch(4),
        "held twice": data.holdout(0.3)[0].holdout(0.3)[1].batch(4),
        "repeated": data[:11].shuffle(buffer=40).repeat(3).batch(4),
        "mixed": sds.mix({"a": data, "b": small}, temperature=3).shuffle(buffer=40).batch(4),
        "packed": sds.mix({"a": odd, "b": tokens}, weights=[1, 2], by="tokens")
        .shuffle(buffer=40)
        .pack(8)
        .shuffle(buffer=4)
        .batch(1),
        "whole": answers.shuffle(buffer=40).pack(32, window=10, too_long="drop").batch(1),
        "masked": tokens.mask_tokens(0.3).batch(1),
        "corrupted": tokens.corrupt_spans(0.3).batch(1),
        "buckets": tokens.shuffle(buffer=40).batch(2, bucket=True, window=8),
        "few-shot": data.prompt(shown="{{ examples | map(attribute='n') | join(' ') }}", examples=data, shots=2).batch(
            2
        ),
    }


@pytest.mark.parametrize("name", RECORD)
def test_batches_and_states_of_the_first_release(name):
    stream, record = recipes()[name].at_epoch(1), RECORD[name]
    resumed = loader(stream)
    resumed.load_state_dict(record["state"])
    following = list(map(values, islice(resumed, 3)))
    if is_listed(CORRECTED, "order_1", name):
        assert len(following) == 3
    else:
        assert following == record["next"]
        assert list(map(values, islice(loader(stream, lanes=2), 6))) == record["first"] + record["next"]
