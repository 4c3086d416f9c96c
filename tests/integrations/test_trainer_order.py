"""The order in which Trainer reads a stream, and what it refuses because it could not keep one."""

from collections import Counter
from types import SimpleNamespace

import pytest
import transformers

import streamds as sds
from streamds.integrations.accelerate import prepare
from streamds.integrations.transformers import Trainer, TrainerMixin
from tests.integrations.jobs.hugging_face import Echo, arguments

ROWS = sds.from_rows([{"id": n, "input_ids": [n] * (1 + n * 7 % 10)} for n in range(60)])
IDS = ROWS.select("id")


@pytest.fixture
def trainer(tmp_path):
    def trainer(data=None, kind=Trainer, **options):
        return kind(Echo(), arguments(tmp_path, per_device_train_batch_size=10, **options), train_dataset=data)

    return trainer


def ids(loader, name="id"):
    return [id for batch in loader for id in batch[name].flatten().tolist()]


@pytest.mark.parametrize(
    ("stream", "count", "times"),
    [
        (IDS.filter(bool), 60, 1),
        (IDS.batch(10), 60, 1),
        (IDS.filter(bool).take(30).batch(10), 30, 1),
        (IDS.batch(10).repeat().take(12), 60, 2),
        (sds.mix({"a": IDS[:30].shuffle(), "b": IDS[30:]}), 60, 1),
    ],
)
def test_the_same_rows_come_in_a_new_order_in_each_epoch(trainer, stream, count, times):
    loader = trainer(stream).get_train_dataloader()
    first, second = ids(loader), ids(loader)
    assert Counter(first) == Counter(second) == dict.fromkeys(range(count), times)
    assert [id for id in first if id >= count / 2] != [id for id in second if id >= count / 2]
    loader = trainer(stream, train_sampling_strategy="sequential").get_train_dataloader()
    assert [id for id in ids(loader) if id >= count / 2] == times * list(range(count // 2, count))


def test_documents_are_shuffled_before_they_are_packed(trainer):
    packs = ROWS.select("input_ids").pack(300, end_id=99).batch(1)
    first = [id for id in ids(trainer(packs).get_train_dataloader(), "input_ids")[:100] if id != 99]
    assert first != sorted(first)


def test_a_stream_that_is_shuffled_keeps_its_order(trainer):
    stream = IDS.shuffle(seed=5).batch(10)
    assert ids(trainer(stream).get_train_dataloader()) == ids(sds.Loader(stream))


def test_group_by_length_makes_buckets(trainer):
    made = trainer(ROWS, train_sampling_strategy="group_by_length", remove_unused_columns=False)
    made.data_collator = lambda rows: {len(row["input_ids"]) for row in rows}
    assert max(map(len, made.get_train_dataloader())) <= 3


@pytest.mark.parametrize("stream", [IDS.filter(bool), IDS.batch(10)])
def test_a_run_that_began_with_no_shuffle_goes_on_and_loses_no_row(trainer, tmp_path, stream):
    first = trainer(stream, max_steps=2, save_strategy="steps", train_sampling_strategy="sequential")
    first.train()
    second = trainer(stream, max_steps=12)
    second.train(resume_from_checkpoint=True)
    assert Counter(first.model.seen + second.model.seen) == dict.fromkeys(range(60), 2)
    with pytest.raises(sds.StreamdsError, match="another recipe"):
        trainer(IDS.filter(bool).filter(bool), max_steps=12).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("make", [lambda stream: stream, lambda stream: sds.Loader(stream.batch(10))])
def test_epochs_of_a_stream_with_no_length(trainer, make):
    made = trainer(make(IDS.filter(lambda row: row["id"] % 4)), num_train_epochs=2, gradient_accumulation_steps=2)
    assert made.train().global_step == made.state.max_steps == 6
    assert Counter(made.model.seen) == {n: 2 for n in range(60) if n % 4}


@pytest.mark.parametrize("size", [{"size": 4}, {"max_tokens": 25}])
def test_scoring_undoes_buckets(trainer, size):
    for load in (trainer().get_test_dataloader, trainer().get_eval_dataloader):
        assert ids(load(ROWS.batch(**size, bucket=True, pad_values={"input_ids": 0}))) == list(range(60))


def test_an_order_that_cannot_be_kept_is_refused(trainer):
    class Weighted(Trainer):
        def _get_train_sampler(self, train_dataset=None): ...

    class Pairing(transformers.Trainer):
        def get_train_dataloader(self): ...

    class Mixed(TrainerMixin, Pairing):
        pass

    refused = {
        "Weighted chooses": trainer(IDS, Weighted).train,
        "Pairing chooses": trainer(IDS, Mixed).train,
        "takes or skips batches": trainer(IDS.batch(10).skip(1)).train,
        "bucket=True": trainer(IDS.batch(10), train_sampling_strategy="group_by_length").train,
        "Set max_steps": trainer(IDS.repeat()).train,
        "Leave out group_by": lambda: trainer().predict(IDS.batch(4, distinct="id")),
        "leave out bucket": lambda: trainer().predict(sds.Loader(ROWS.batch(4, bucket=True))),
    }
    for words, run in refused.items():
        with pytest.raises(sds.StreamdsError, match=words):
            run()


def test_deepspeeds_ranks_read_apart_for_sequences_and_alike_for_tensors():
    """Only what Accelerate says of such a job is used, so DeepSpeed itself is not needed."""

    def prepared(world_size, sequences=1, **config):
        plugin = SimpleNamespace(deepspeed_config=config, is_auto=lambda key: True)
        layout = SimpleNamespace(tp_size=1, cp_size=1, sp_size=sequences)
        job = SimpleNamespace(num_processes=4, deepspeed_plugin=plugin, parallelism_config=layout)
        job.device, job.register_for_checkpointing = SimpleNamespace(type="cpu"), id
        prepare(job, sds.Loader(IDS.batch(5), rank=0, world_size=world_size))
        return config["train_micro_batch_size_per_gpu"]

    assert prepared(4, sequences=2) == prepared(2, tensor_parallel={"autotp_size": 2}) == 5
    with pytest.raises(sds.StreamdsError, match="4 data-parallel ranks"):
        prepared(2, sequences=2)
    with pytest.raises(sds.StreamdsError, match="group=init_device_mesh"):
        prepared(4, tensor_parallel={"autotp_size": 2})
