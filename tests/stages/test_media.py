"""``tokenize(processor)``: media reach the model as the processor makes them, or the row is refused."""

import base64
import json
import runpy
import sys
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch
import trl
from PIL import Image

import streamds as sds
from streamds.integrations.trl import DPOTrainer, GRPOTrainer, SFTTrainer
from streamds.stages.media.processor import Processor
from tests.stages.processors import file_of, llava, noise, qwen2_audio, qwen2_vl, smolvlm, tiny_model

PICTURES = [[noise(90, 40, 1), noise(60, 120, 2)], [], [noise(70, 70, 3)], [noise(120, 60, 4)]]
SOUNDS = [[np.sin(np.arange(size) / 9, dtype="f") for size in row] for row in [[8000, 20_000], [], [12_345], [3000]]]


def chat(count, kind="image", answer="A pattern."):
    question = [*({"type": kind} for _ in range(count)), {"type": "text", "text": "What is it, précisément?"}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]


def rows_for(processor):
    kind, column, media = ("audio", "audio", SOUNDS) if processor is qwen2_audio() else ("image", "images", PICTURES)
    return [{"messages": chat(len(own), kind), column: list(map(file_of, own))} for own in media]


def tokenized(rows, processor=None, **options):
    stream = sds.from_rows(rows) if isinstance(rows, list) else rows
    return stream.tokenize(processor or smolvlm(), messages="messages", **options)


def same(batch, other):
    return batch.keys() == other.keys() and all(np.array_equal(batch[name], other[name]) for name in batch)


@pytest.mark.parametrize("family", [smolvlm, qwen2_vl, llava, qwen2_audio])
def test_batches_are_the_processors_own(family):
    processor = family()
    rows = rows_for(processor)
    (batch,) = sds.Loader(tokenized(rows, processor).batch(4), num_workers=1)
    media = {"audio": [*chain(*SOUNDS)], "sampling_rate": 16_000} if family is qwen2_audio else {"images": PICTURES}
    texts = [processor.apply_chat_template(row["messages"]) for row in rows]
    labels = batch.pop("labels")
    assert same(batch, processor(text=texts, padding=True, return_tensors="pt", **media))
    for own in labels:
        assert processor.decode(own[own != -100], skip_special_tokens=True).strip() == "A pattern."


def test_a_ranks_part_of_two_batches_has_its_own_pictures():
    rows = [{"messages": chat(1), "images": [file_of(noise(40, 40, number))]} for number in range(8)]
    # Four ranks divide batches of 3, 2 and 3 rows. The third gets as many rows as the batch in which they begin.
    (part,) = sds.Loader(tokenized(rows, llava()).batch(3), rank=2, world_size=4, lanes=2)
    assert [origin.row for origin in part.rows] == [7, 3]
    assert same(part, next(iter(sds.Loader(tokenized([rows[7], rows[3]], llava()).batch(2)))))


@pytest.mark.parametrize("family", [smolvlm, llava, qwen2_audio])
def test_the_loss_is_the_same_packed_and_unpacked(family):
    stream, model = tokenized(rows_for(family()), family()), tiny_model(family())
    (packed,), (plain,) = sds.Loader(stream.pack(200).batch(4)), sds.Loader(stream.batch(4))
    assert len(packed["input_ids"]) < 4
    assert model(**packed).loss.item() == pytest.approx(model(**plain).loss.item(), abs=1e-4)


def test_a_model_that_cannot_keep_examples_apart_is_not_packed_for():
    with pytest.raises(sds.StreamdsError, match="cannot keep the examples of a pack apart"):
        tokenized(rows_for(qwen2_vl()), qwen2_vl()).pack(200)


def test_a_picture_is_the_same_however_it_is_held(tmp_path):
    data = file_of(noise(90, 40))
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    (tmp_path / "a.png").write_bytes(data)
    ask, answer = "What is it, précisément?", chat(0)[1]

    def inside(part):
        return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": ask}]}, answer]}

    stored = [
        {"messages": chat(1), "image": "a.png"},
        {"messages": chat(1), "images": [{"bytes": None, "path": str(tmp_path / "a.png")}]},
        {"messages": [{"from": "human", "value": f"<image>{ask}"}, answer], "image": "a.png"},
        {"messages": [{"role": "user", "content": ask}, answer], "images": [url]},
        {"messages": [{"role": "user", "content": ask, "images": ["a.png"]}, answer]},
        inside({"type": "image_url", "image_url": {"url": url}}),
        inside({"type": "image", "path": "a.png"}),
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, stored)))
    plain = sds.from_rows([{"messages": chat(1), "image": data}])
    tasks = {
        "files": sds.open(tmp_path / "chats.jsonl"),
        "parts": sds.from_rows([inside({"type": "image", "image": {"bytes": data, "path": None}})]),
        "decoded": plain.decode("image"),
        "arrays": plain.map(lambda row: {"image": np.asarray(noise(90, 40))}),
    }
    first, *others = tokenized(sds.mix({"plain": plain, **tasks}), qwen2_vl()).batch(1)
    assert len(others) == 10 and all(same(first, other) for other in others)


def test_a_sound_is_resampled_whether_or_not_it_was_decoded():
    rows = sds.from_rows([{"messages": chat(1, "audio"), "audio": file_of(SOUNDS[0][0], rate=8000)}])
    tasks = {"file": rows, "own": rows.decode("audio"), "chosen": rows.decode("audio", sampling_rate=8000)}
    first, *others = tokenized(sds.mix(tasks), qwen2_audio()).batch(1)
    assert first["feature_attention_mask"].sum() == 100 and all(same(first, other) for other in others)


def test_a_text_with_a_target_and_a_picture_on_its_side():
    exif = Image.Exif()
    exif[0x0112] = 6
    rows = sds.from_rows([{"q": "<image>Name: ", "a": "noise", "photo": file_of(noise(120, 50), "JPEG", exif=exif)}])
    row = rows.tokenize(smolvlm(), "q", target="a", images="photo")[0]
    want = smolvlm()(text="<image>Name: noise", images=rows.decode("photo")[0]["photo"], return_tensors="np")
    assert row["input_ids"][:-1] == want["input_ids"][0].tolist()
    assert np.array_equal(row["pixel_values"], want["pixel_values"])
    assert smolvlm().decode([id for id in row["labels"] if id != -100], skip_special_tokens=True) == " noise"


def test_placeholders_are_no_targets_and_each_answer_has_the_pictures_before_it():
    rows = [{"messages": chat(1) + chat(1), "images": list(map(file_of, PICTURES[0]))}]
    (row,) = tokenized(rows, train_on="all")
    trained = smolvlm().decode([id for id in row["labels"] if id != -100])
    assert trained == smolvlm().apply_chat_template(rows[0]["messages"]).replace("<image>", "")
    assert [len(row["pixel_values"]) for row in tokenized(rows, llava(), train_on="each")] == [1, 2]


BAD_ROWS = {
    "2 placeholder.* for 1 picture": {"messages": chat(2), "images": [file_of(noise(9, 9))]},
    "1 placeholder.* for 2 picture": {"messages": chat(1), "images": [file_of(noise(9, 9))] * 2},
    "1 placeholder.* for 0 picture": {"messages": chat(1)},
    "no image": {"messages": chat(1), "images": [b"words"]},
    "truncated": {"messages": chat(1), "images": [file_of(noise(64, 64), "JPEG")[:1500]]},
    "MAX_IMAGE_PIXELS": {"messages": chat(1), "images": [file_of(Image.new("1", (1100, 1000)))]},
    "video is not": {"messages": chat(0), "video": b"frames"},
    "video is not supported": {"messages": chat(1, "video")},
    "takes no audio": {"messages": chat(0), "audio": file_of(SOUNDS[0][0])},
    "none is ever fetched": {"messages": chat(1), "images": ["http://localhost/a.png"]},
    "may not cut": {"messages": chat(12), "images": [file_of(noise(9, 9))] * 12},
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_rows_are_named_and_cost_no_other_row(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1_000_000)
    good = rows_for(llava())
    stream = tokenized([good[0], *BAD_ROWS.values(), good[2]], llava(), max_length=60)
    for number, reason in enumerate(BAD_ROWS, 1):
        with pytest.raises(sds.StreamdsError, match=rf"row {number} .*{reason}"):
            stream[number]
    (batch,) = sds.Loader(stream.batch(20), skip_errors=len(BAD_ROWS))
    (pack,) = sds.Loader(stream.pack(200).batch(20), skip_errors=len(BAD_ROWS))
    assert len(batch["pixel_values"]) == 3 and batch["pixel_values"].equal(pack["pixel_values"])


def test_no_later_stage_cuts_a_picture_and_no_processor_a_sound():
    stream = tokenized(rows_for(llava()), llava())
    for cut in (stream.batch(4, length=6, too_long="truncate"), stream.pack(6, too_long="truncate").batch(1)):
        with pytest.raises(sds.StreamdsError, match=r"of row 0 .* take 8 tokens"):
            list(cut)
    with pytest.raises(sds.StreamdsError, match="would split row 0"):
        list(stream.pack(20, too_long="split"))
    with pytest.raises(sds.StreamdsError, match=r"lasts 3\.0 s"):
        tokenized([{"messages": chat(1, "audio"), "audio": file_of(np.zeros(48_000))}], qwen2_audio())[0]


@pytest.mark.parametrize("end", ["buckets", "budget", "packs"])
def test_a_mixture_with_text_makes_pixels_late_and_resumes(end, monkeypatch):
    text = tokenized([{"messages": chat(0)}] * 20, llava().tokenizer, chat_template=llava().chat_template)
    rows = sds.mix({"text": text, "pictures": tokenized(rows_for(llava()) * 15, llava())}).shuffle()
    ends = {"buckets": rows.batch(2, bucket=True), "budget": rows.batch(max_tokens=90), "packs": rows.pack(90).batch(1)}
    calls, make = [], Processor.make
    monkeypatch.setattr(Processor, "make", lambda self, media: calls.append(1) or make(self, media))
    first, resumed = sds.Loader(ends[end]), sds.Loader(ends[end], num_workers=2)
    made = list(islice(first, 3))
    assert len(calls) < 12
    resumed.load_state_dict(first.state_dict())
    first.close()
    calls.clear()
    made += resumed
    assert not calls  # The workers made them all.
    assert all(same(*pair) for pair in zip(made, sds.Loader(ends[end]), strict=True))
    assert sum(len(batch.get("pixel_values", ())) for batch in made) == 60


def test_a_stream_with_media_can_be_looked_at():
    stream = tokenized(rows_for(llava()), llava())
    assert "pixel_values" in str(stream.batch(2).preview()) and "LlavaProcessor" in repr(stream)
    assert "4" in str(stream.pack(200).batch(2).plan()) and str(stream.profile())


class TestWithoutAProcessor:
    def test_a_message_with_media_is_refused(self):
        with pytest.raises(sds.StreamdsError, match=r"row 1 .* the model's processor"):
            list(
                tokenized([{"messages": chat(0)}, {"messages": chat(1)}], "bytes", chat_template=llava().chat_template)
            )

    @pytest.mark.parametrize("name, make", [("image", lambda: b"file"), ("spectrum", lambda: np.ones((2, 3)))])
    def test_a_column_of_media_is_left_out_only_on_request(self, name, make):
        rows = sds.from_rows([{"text": "a"}, {"text": "b"}])
        stream = rows.map(lambda row: {name: make()} if row["text"] == "b" else {}).tokenize("bytes")
        for blind in (stream.batch(2), stream.pack(4), stream.pack(4, whole=True)):
            with pytest.raises(sds.StreamdsError, match=f"leave out '{name}' of row 1"):
                list(blind)
        assert len([*stream.batch(2, drop=name), *stream.drop(name).pack(4)]) == 2

    def test_a_picture_may_stay_behind_its_pixels(self):
        rows = sds.from_rows([{"text": "a", "photo": file_of(noise(4, 2))}]).decode("photo")
        with pytest.raises(sds.StreamdsError, match="leave out 'photo'"):
            list(rows.tokenize("bytes").batch(1))
        stream = rows.map(lambda row: {"pixels": np.asarray(row["photo"])}).tokenize("bytes")
        assert next(iter(stream.batch(1, keep="pixels")))["pixels"].shape == (1, 2, 4, 3)


class TestTrainers:
    def batches(self, tmp_path, rows, kind=SFTTrainer, config=trl.SFTConfig, models=1, **options):
        options |= {"max_steps": 1, "per_device_train_batch_size": 4, "dataloader_num_workers": 1, "max_length": 200}
        args = config(tmp_path, use_cpu=True, bf16=False, save_strategy="no", **options)
        models = [tiny_model(llava()) for _ in range(models)]
        trainer = kind(*models, args=args, train_dataset=rows, processing_class=llava())
        assert trainer.train().training_loss > 0
        return list(trainer.get_train_dataloader())

    def test_sft_sees_pictures_that_only_later_rows_have(self, tmp_path):
        noise(40, 40).save(tmp_path / "a.png")
        rows = [{"messages": chat(0)}, {"messages": chat(1), "image": "a.png"}]
        (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (batch,) = self.batches(tmp_path, sds.open(tmp_path / "chats.jsonl"))
        assert len(batch["pixel_values"]) == 1 and llava().image_token_id not in batch["labels"]

    @pytest.mark.parametrize("packing", [False, True])
    def test_sft_keeps_the_labels_of_tokenize(self, tmp_path, packing):
        (batch,) = self.batches(tmp_path, tokenized(rows_for(llava()), llava()), packing=packing)
        assert len(batch["pixel_values"]) == 4 and len(batch["labels"]) == (1 if packing else 4)
        assert llava().decode(batch["labels"][batch["labels"] != -100]) == "A pattern.<|im_end|>" * 4

    def test_sft_goes_on_from_a_checkpoint_whose_chats_trl_collated(self, tmp_path):
        def trainer(steps):
            args = trl.SFTConfig(tmp_path, max_steps=steps, per_device_train_batch_size=1, use_cpu=True, bf16=False)
            rows = sds.from_rows(rows_for(llava()))
            return SFTTrainer(tiny_model(llava()), args, train_dataset=rows, processing_class=llava())

        first, second = trainer(1), trainer(4)
        first._chats_with_media = lambda stream: None
        first.train()
        second.train(resume_from_checkpoint=True)
        loader = second.callback_handler.train_dataloader
        assert (loader.stats["rows"], loader.epoch) == (4, 1)

    def test_dpo_gets_decoded_pictures_after_a_row_of_text(self, tmp_path):
        def pairs(count):
            question, answer = chat(count)
            return {"prompt": [question], "chosen": [answer], "rejected": chat(0, answer="No.")[1:]}

        tasks = {"text": [pairs(0)], "pictures": [{**pairs(1), "image": file_of(noise(40, 40))}]}
        rows = sds.mix({name: sds.from_rows(own) for name, own in tasks.items()})
        (batch,) = self.batches(tmp_path, rows, DPOTrainer, trl.DPOConfig, models=2)
        assert len(batch["pixel_values"]) == 2

    def test_grpo_gets_decoded_pictures_and_no_url(self, tmp_path):
        args = trl.GRPOConfig(tmp_path, per_device_train_batch_size=2, num_generations=2, use_cpu=True, bf16=False)
        args.shuffle_dataset, question = (
            False,
            {"role": "user", "content": [{"type": "image", "url": "http://localhost/a"}]},
        )
        rows = sds.from_rows([{"prompt": chat(1)[:1], "image": file_of(noise(4, 2))}, {"prompt": [question]}])
        trainer = GRPOTrainer(tiny_model(llava()), lambda **_: [0], args, rows, processing_class=llava())
        assert next(iter(trainer._prompts(rows)))["image"].size == (4, 2)
        with pytest.raises(sds.StreamdsError, match=r"row 1 .* none is ever fetched"):
            list(trainer.get_train_dataloader())


def test_the_example_trains_and_resumes(tmp_path, monkeypatch, capsys):
    tiny_model(smolvlm()).save_pretrained(tmp_path / "model")
    smolvlm().save_pretrained(tmp_path / "model")

    def losses(steps, output):
        options = ["--model", tmp_path / "model", "--steps", steps, "--output", tmp_path / output, "--lr", 0.01]
        monkeypatch.setattr(sys, "argv", ["", *map(str, options)])
        runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/vision_fine_tuning.py"), run_name="__main__")
        return [float(line.split()[3]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]

    whole = losses(4, "whole")
    assert losses(2, "parts") + losses(4, "parts") == whole and len(set(whole)) == 4
    assert torch.load(tmp_path / "parts/checkpoint.pt")["step"] == 4


def test_a_processors_arrays_are_not_kept(tmp_path):
    stream = tokenized(rows_for(llava()), llava())
    for keep in (stream.in_memory, lambda: stream.save(tmp_path / "out")):
        with pytest.raises(sds.StreamdsError, match="before tokenize"):
            keep()
