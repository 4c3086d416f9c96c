"""Scripts in the manner of Hugging Face's course, run with its library and then with only the loading changed."""

import datasets
import numpy as np
import pytest
import torch
import transformers

import streamds as sds
from streamds.integrations.transformers import Seq2SeqTrainer, Trainer

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
# A DataLoader draws from the same generator as dropout does, so with dropout the losses could not be compared.
SMALL |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
PAIRS = [{"first": "A cat sat. " * n, "second": "It slept.", "label": n % 2, "idx": n} for n in range(1, 9)]


@pytest.fixture(scope="module")
def bert():
    return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


def losses(trainer_class, make_model, data, folder, arguments=transformers.TrainingArguments, resume=None, **options):
    torch.manual_seed(0)
    settings = {"train_sampling_strategy": "sequential", "dataloader_pin_memory": False, "disable_tqdm": True}
    args = arguments(folder, max_steps=2, save_steps=1, logging_steps=1, per_device_train_batch_size=4, **settings)
    trainer = trainer_class(make_model(), args, train_dataset=data, **options)
    trainer.train(resume_from_checkpoint=resume)
    return [line["loss"] for line in trainer.state.log_history if "loss" in line], trainer.predict(data).label_ids


def assert_same(ours, theirs):
    assert ours[0] == pytest.approx(theirs[0], abs=1e-4) and len(ours[0]) == 2
    assert np.array_equal(ours[1], theirs[1])


def classifier():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL))


@pytest.mark.parametrize("with_collator", [False, True])
def test_classification(bert, tmp_path, with_collator):
    def script(raw, trainer_class):
        def encode(examples):
            return bert(examples["first"], examples["second"], truncation=True)

        collator = transformers.DataCollatorWithPadding(tokenizer=bert) if with_collator else None
        tokenized = raw.map(encode, batched=True)
        return losses(trainer_class, classifier, tokenized, tmp_path, processing_class=bert, data_collator=collator)

    assert_same(script(sds.from_rows(PAIRS), Trainer), script(datasets.Dataset.from_list(PAIRS), transformers.Trainer))


def test_translation(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    config = transformers.T5Config(
        d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0
    )
    rows = [{"id": str(n), "translation": {"en": "Good day. " * n, "fr": "Bonjour. " * n}} for n in range(1, 11)]

    def script(train, trainer_class):
        def encode(examples):
            english, french = ([pair[side] for pair in examples["translation"]] for side in ("en", "fr"))
            return tokenizer(english, text_target=french, max_length=16, truncation=True)

        return losses(
            trainer_class,
            lambda: transformers.T5ForConditionalGeneration(config),
            train.map(encode, batched=True, remove_columns=train.column_names),
            tmp_path,
            transformers.Seq2SeqTrainingArguments,
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        )

    train = sds.from_rows(rows).train_test_split(train_size=0.8, seed=20)["train"]
    assert_same(
        script(train, Seq2SeqTrainer), script(datasets.Dataset.from_list(list(train)), transformers.Seq2SeqTrainer)
    )


def test_question_answering(bert, tmp_path):
    context = "The mill burned down. It was built again in 1911, by the miller's daughter, and it still turns today."
    answers = [{"text": [text], "answer_start": [context.index(text)]} for text in ("1911", "The mill", "today")]
    rows = [{"question": "When?", "context": context, "answers": each} for each in answers]

    def encode(examples):
        windows = {"truncation": "only_second", "stride": 4, "return_overflowing_tokens": True}
        made = bert(examples["question"], examples["context"], max_length=16, padding="max_length", **windows)
        made["start_positions"], made["end_positions"] = [], []
        for window, row in enumerate(made.pop("overflow_to_sample_mapping")):
            (text,), (start,) = examples["answers"][row]["text"], examples["answers"][row]["answer_start"]
            edges = [made.char_to_token(window, at, sequence_index=1) for at in (start, start + len(text) - 1)]
            for name, edge in zip(("start_positions", "end_positions"), edges, strict=True):
                made[name].append(0 if None in edges else edge)
        return made

    def model():
        return transformers.BertForQuestionAnswering(transformers.BertConfig(**SMALL))

    theirs, ours = datasets.Dataset.from_list(rows), sds.from_rows(rows)
    theirs = theirs.map(encode, batched=True, remove_columns=theirs.column_names)
    with pytest.raises(sds.StreamdsError, match="answers= for question answering"):
        list(ours.map(encode, batched=True, remove_columns=ours.column_names))
    ours = ours.tokenize(bert, "question", pair="context", answers="answers", max_length=16, overlap=4)
    assert_same(losses(Trainer, model, ours, tmp_path), losses(transformers.Trainer, model, theirs, tmp_path))


def test_images_with_no_processing_class(tmp_path):
    rows = [{"file": "a.png", "label": n % 2, "pixel_values": np.full((3, 16, 16), n / 8).tolist()} for n in range(8)]

    def model():
        return transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=16))

    due = losses(transformers.Trainer, model, datasets.Dataset.from_list(rows), tmp_path)
    assert_same(losses(Trainer, model, sds.from_rows(rows), tmp_path), due)


def test_rows_that_the_trainer_renamed_resume(tmp_path):
    ds = sds.from_rows([{"input_ids": [101, 2000 + n, 102], "label": n % 2} for n in range(8)])
    due = losses(Trainer, classifier, ds, tmp_path)
    assert_same(losses(Trainer, classifier, ds, tmp_path, resume=tmp_path / "checkpoint-1"), due)


def test_a_checkpoint_of_stored_ids_that_batch_stacked_by_itself_resumes(bert, tmp_path):
    ds = sds.from_rows([{"input_ids": [101, 2000 + n, 102], "labels": n % 2} for n in range(8)])
    due = losses(Trainer, classifier, ds.batch(4), tmp_path)
    assert_same(losses(Trainer, classifier, ds, tmp_path, resume=tmp_path / "checkpoint-1", processing_class=bert), due)
