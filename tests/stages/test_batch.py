import copy
import csv
import gzip
import json
import logging
import pickle

import numpy as np
import pytest

import streamds as sds

PAD, END = 256, 257
REVIEWS = [{"text": "ab", "label": 1, "id": 10}, {"text": "c", "label": 0, "id": 11}]


def batches(stream):
    return list(sds.Loader(stream, format="numpy"))


def lists(value):
    if isinstance(value, dict):
        return {name: lists(field) for name, field in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def only(stream):
    (batch,) = batches(stream)
    return batch


def column(values, **options):
    return only(sds.from_rows([{"x": value} for value in values]).batch(len(values), **options))["x"]


def of_lengths(lengths):
    rows = [{"text": "x" * (length - 1), "key": "abc"[row % 3]} for row, length in enumerate(lengths)]
    return sds.from_rows(rows).tokenize("bytes")


def row_numbers(stream):
    return [[origin.row for origin in batch.rows] for batch in batches(stream)]


class TestModelInputs:
    def test_a_tokenized_batch_holds_inputs_and_what_is_kept(self):
        tokenized = sds.from_rows(REVIEWS).tokenize("bytes")
        inputs = {"input_ids": [[97, 98, END], [99, END, PAD]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}
        batch = only(tokenized.batch(2))
        assert lists(batch) == {**inputs, "labels": [1, 0]}
        assert {value.dtype.name for value in batch.values()} == {"int64"}
        kept = only(tokenized.batch(2, keep=["id", "text"]))
        assert lists(kept) == {**inputs, "labels": [1, 0], "id": [10, 11], "text": ["ab", "c"]}

    def test_causal_labels_are_the_ids_without_padding(self):
        batch = only(sds.from_rows(REVIEWS).tokenize("bytes", style="causal").batch(2))
        assert batch["labels"].tolist() == [[97, 98, END], [99, END, -100]]

    def test_decoder_inputs_are_the_padded_labels_shifted_and_stay_on_the_right(self):
        rows = sds.from_rows([{"text": "a", "to": "xyz"}, {"text": "bc", "to": "x"}])
        tokenized = rows.tokenize("bytes", target="to", style="seq2seq", decoder_start_id=5)
        assert lists(only(tokenized.batch(2, side="left"))) == {
            "input_ids": [[PAD, 97, END], [98, 99, END]],
            "attention_mask": [[0, 1, 1], [1, 1, 1]],
            "labels": [[120, 121, 122, END], [120, END, -100, -100]],
            "decoder_input_ids": [[5, 120, 121, 122], [5, 120, END, PAD]],
        }
        fixed = only(tokenized.batch(2, length={"labels": 6}))
        assert [value.shape[1] for value in fixed.values()] == [3, 3, 6, 6]

    def test_lists_with_a_value_for_each_token_follow_the_ids_and_others_do_not(self):
        tokenized = sds.from_rows(REVIEWS).tokenize("bytes")
        tagged = tokenized.map(lambda row: {"tags": [7] * len(row["input_ids"]), "label": [0.0, 1.0]})
        batch = only(tagged.batch(2, keep="tags", side="left", multiple_of=4))
        assert batch["input_ids"].tolist() == [[PAD, 97, 98, END], [PAD, PAD, 99, END]]
        assert batch["tags"].tolist() == [[0, 7, 7, 7], [0, 0, 7, 7]]
        assert batch["labels"].tolist() == [[0.0, 1.0], [0.0, 1.0]]
        assert only(tagged.batch(2, keep="tags", length=2, too_long="truncate"))["tags"].shape == (2, 2)

    def test_a_row_longer_than_a_fixed_length_is_an_error_or_is_counted(self):
        with pytest.raises(sds.StreamdsError, match=r"row 1 .* 5 items in 'input_ids'.*too_long"):
            batches(of_lengths([2, 5]).batch(2, length=3))
        loader = sds.Loader(of_lengths([2, 5]).batch(2, length=3, too_long="truncate"), format="numpy")
        assert [batch["input_ids"].tolist() for batch in loader] == [[[120, END, PAD], [120, 120, 120]]]
        assert loader.stats["truncated_values"] == 2

    def test_ids_need_a_pad_id(self):
        tokenized = sds.from_rows(REVIEWS).tokenize("gpt2")
        with pytest.raises(sds.StreamdsError, match=r"pad_values=\{'input_ids': 50256\}"):
            tokenized.batch(2)
        assert only(tokenized.batch(2, pad_values={"input_ids": 9}, length=2))["input_ids"][:, 1].tolist() == [9, 9]

    @pytest.mark.parametrize("stored", [list, lambda ids: np.array(ids, np.uint16)])
    def test_stored_ids_get_a_mask_and_labels_pad_to_be_ignored(self, stored):
        rows = sds.from_rows([{"input_ids": stored(ids), "labels": stored(ids)} for ids in ([1, 2], [3])])
        with pytest.raises(sds.StreamdsError, match="no id to pad 'input_ids'"):
            batches(rows.batch(2))
        batch = only(rows.batch(2, pad_values={"input_ids": 9}))
        expected = {"input_ids": [[1, 2], [3, 9]], "attention_mask": [[1, 1], [1, 0]], "labels": [[1, 2], [3, -100]]}
        assert lists(batch) == expected
        assert {value.dtype.name for value in batch.values()} == {"int64"}

    def test_labels_and_a_mask_made_by_a_function_are_used(self):
        tokenized = sds.from_rows(REVIEWS).tokenize("bytes", style="causal")
        own = tokenized.map(lambda row: {name: [0, *row["input_ids"][1:]] for name in ("labels", "attention_mask")})
        batch = lists(only(own.batch(2)))
        assert batch["labels"] == [[-100, 98, END], [-100, END, -100]]
        assert batch["attention_mask"] == [[0, 98, END], [0, END, 0]]
        with pytest.raises(sds.StreamdsError, match="3 input_ids but 1 labels"):
            batches(tokenized.map(lambda row: {"labels": [1]}).batch(2))

    def test_ids_for_each_choice_need_a_pad_id_too(self):
        rows = sds.from_rows([{"input_ids": [[1, 2], [3]]}])
        with pytest.raises(sds.StreamdsError, match="no id to pad"):
            batches(rows.batch(1))
        assert lists(only(rows.batch(1, pad_values={"input_ids": 9}))) == {"input_ids": [[[1, 2], [3, 9]]]}

    def test_a_stored_mask_is_kept(self):
        rows = sds.from_rows([{"input_ids": [1, 0], "attention_mask": [1, 0]}])
        assert only(rows.batch(1))["attention_mask"].tolist() == [[1, 0]]

    def test_columns_that_no_batch_holds_are_never_made(self):
        unusable = sds.from_rows([{"text": "a", "n": None}]).prompt(unused="{{ n + 1 }}").tokenize("bytes")
        assert list(only(unusable.batch(1))) == ["input_ids", "attention_mask"]


class TestColumns:
    @pytest.mark.parametrize(
        ("values", "dtype", "expected"),
        [
            ([1, 2**62], "int64", [1, 2**62]),
            ([1, 2.5], "float32", [1, 2.5]),
            ([True, False], "bool", [True, False]),
            ([[1, 2], []], "int64", [[1, 2], [0, 0]]),
            ([[[1], [2, 3]], [[4]]], "int64", [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]),
            ([np.full((1, 2), 3, np.uint8)] * 2, "uint8", [[[3, 3]], [[3, 3]]]),
            ([np.ones((2, 1), np.float16), np.ones((1, 1), np.float16)], "float16", [[[1], [1]], [[1], [0]]]),
        ],
    )
    def test_numbers_become_arrays(self, values, dtype, expected):
        stacked = column(values)
        assert (stacked.dtype.name, stacked.tolist()) == (dtype, expected)

    @pytest.mark.parametrize(
        "values", [["a", None], [b"a\0", b""], [1, "a"], [1, 2**64 - 1], [["a"], []], [[{"a": 1}], []], [None, None]]
    )
    def test_anything_else_stays_a_list(self, values):
        assert column(values) == values

    def test_arrays_of_unlike_shapes_stay_a_list(self):
        assert [image.shape for image in column([np.ones((2, 3)), np.ones((3, 2))])] == [(2, 3), (3, 2)]

    def test_records_become_dicts(self):
        records = [{"n": 1, "s": "a"}, {"n": None, "s": "b"}]
        assert lists(column(records, pad_values={"x.n": -1})) == {"n": [1, -1], "s": ["a", "b"]}

    def test_nulls_are_filled_only_when_asked(self, caplog):
        with caplog.at_level(logging.WARNING, "streamds"):
            assert column([1, None]) == [1, None]
        assert "pad_values={'x'" in caplog.text
        assert column([1, None], pad_values={"x": -1}).tolist() == [1, -1]
        assert np.isnan(column([1, None], pad_values={"x": float("nan")})).tolist() == [False, True]

    def test_a_missing_class_is_ignored_by_the_loss_but_a_missing_score_is_not_made_up(self):
        def labels(label, **options):
            rows = sds.from_rows([{"text": "a", "label": label}, {"text": "b", "label": None}])
            return lists(only(rows.tokenize("bytes").batch(2, **options))["labels"])

        assert labels(1) == [1, -100]
        assert labels(0.5) == [0.5, None]
        assert labels(0.5, pad_values={"label": -1}) == [0.5, -1]

    def test_columns_that_some_tasks_lack(self):
        mixed = sds.mix({"a": sds.from_rows([{"n": 1}]), "b": sds.from_rows([{"s": "x"}])})
        by_task = {batch["task"][0]: lists(batch) for batch in batches(mixed.batch(1))}
        assert by_task == {"a": {"n": [1], "task": ["a"]}, "b": {"s": ["x"], "task": ["b"]}}
        both = lists(only(mixed.batch(2, pad_values={"n": -1})))
        assert sorted(zip(both["task"], both["n"], both["s"], strict=True)) == [("a", 1, None), ("b", -1, "x")]

    def test_types_can_be_chosen_but_never_change_a_whole_number(self):
        batch = only(of_lengths([2]).batch(1, dtypes={"input_ids": np.int32, "attention_mask": "bool"}))
        assert [value.dtype.name for value in batch.values()] == ["int32", "bool"]
        assert column([0.1], dtypes={"x": "float64"}).tolist() == [0.1]
        for values in ([300], [0.5], [np.array([300])]):
            with pytest.raises(sds.StreamdsError, match="cannot hold"):
                column(values, dtypes={"x": "uint8"})


class TestOrder:
    LENGTHS = np.random.default_rng(0).integers(1, 60, 1003).tolist()

    def test_buckets_pad_little_in_a_random_order_that_is_fixed_by_the_epoch(self):
        stream = of_lengths(self.LENGTHS).batch(8, bucket=True, window=400)
        found = row_numbers(stream)
        assert sorted(row for rows in found for row in rows) == list(range(1003))
        assert [len(rows) for rows in found] == [8] * 125 + [3]
        assert max(max(rows) for rows in found[:50]) == 399
        widths = [max(self.LENGTHS[row] for row in rows) for rows in found]
        assert sum(self.LENGTHS) / (8 * sum(widths)) > 0.95
        assert abs(np.corrcoef(widths[:50], range(50))[0, 1]) < 0.5
        assert row_numbers(stream) == found != row_numbers(stream.at_epoch(1))

    def test_drop_last_with_buckets_drops_the_last_rows_and_not_the_longest(self):
        found = row_numbers(of_lengths([9, 1, 8, 2, 3]).batch(2, bucket=True, drop_last=True))
        assert sorted(found) == [[1, 3], [2, 0]]

    def test_buckets_can_go_by_any_column(self):
        rows = sds.from_rows([{"seconds": seconds} for seconds in (0.9, 0.1, 0.8, 0.2)])
        assert sorted(row_numbers(rows.batch(2, bucket="seconds"))) == [[1, 3], [2, 0]]

    @pytest.mark.parametrize("bucket", [False, True])
    def test_a_token_budget_counts_padding(self, bucket):
        found = batches(of_lengths(self.LENGTHS).batch(20, max_tokens=256, multiple_of=8, bucket=bucket))
        assert max(batch["input_ids"].size for batch in found) == 256
        assert max(len(batch.rows) for batch in found) <= 20
        assert np.mean([batch["input_ids"].size for batch in found]) > 200
        rows = [origin.row for batch in found for origin in batch.rows]
        assert (sorted(rows) if bucket else rows) == list(range(1003))

    def test_a_row_over_the_budget_is_a_batch_of_its_own(self):
        loader = sds.Loader(of_lengths([2, 2, 30, 2]).batch(max_tokens=8), format="numpy")
        assert [batch["input_ids"].shape for batch in loader] == [(2, 2), (1, 30), (1, 2)]
        assert loader.stats["rows_over_max_tokens"] == 1

    def test_groups_share_a_key_within_a_window(self):
        assert row_numbers(of_lengths([1] * 10).batch(2, group_by="key", window=8)) == [
            *([0, 3], [1, 4], [2, 5], [6], [7]),
            *([8], [9]),
        ]
        loader = sds.Loader(of_lengths([1] * 10).batch(2, group_by="key", window=8, drop_last=True), format="numpy")
        assert len(list(loader)) == 3
        assert loader.stats["dropped_rows"] == 4

    @pytest.mark.parametrize("options", [{"bucket": True}, {"max_tokens": 200}, {"group_by": "key"}])
    def test_regrouped_batches_resume_exactly(self, options):
        stream = of_lengths(self.LENGTHS[:200]).shuffle(seed=3).batch(8, window=48, **options)
        first = sds.Loader(stream, format="numpy")
        seen = [batch.rows for _, batch in zip(range(9), first, strict=False)]
        second = sds.Loader(stream, format="numpy", num_workers=1)
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert seen + [batch.rows for batch in second] == [batch.rows for batch in batches(stream)]


class TestCollate:
    def test_collate_gets_rows_and_its_result_is_left_alone(self):
        tokenized = sds.from_rows(REVIEWS).tokenize("bytes")
        assert list(sds.Loader(tokenized.batch(2, collate=tuple))) == [tuple(tokenized)]
        assert list(sds.Loader(tokenized.batch(1, collate=lambda rows: list(rows[0]), keep=[]))) == 2 * [
            ["label", "input_ids"]
        ]
        (result,) = sds.Loader(tokenized.batch(2, collate=lambda rows: {"x": np.zeros(1)}))
        assert type(result["x"]) is np.ndarray

    def test_a_failure_names_the_batch(self):
        with pytest.raises(sds.StreamdsError, match=r"collate failed .* row 1 .*ZeroDivisionError"):
            batches(sds.from_rows(REVIEWS).batch(1, collate=lambda rows: 1 / rows[0]["label"]))


class TestBatch:
    @pytest.fixture
    def batch(self):
        rows = [{"n": n, "text": "a", "record": {"m": 0.5}} for n in range(3000)]
        batch = batches(sds.mix({"only": sds.from_rows(rows)}).batch(2))[1]
        batch.filler = True
        return batch

    def test_copies_keep_their_origins_and_pickle_without_the_span(self, batch):
        for copied in (batch.copy(), copy.copy(batch), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
            assert (type(copied), lists(copied), copied.filler) == (sds.Batch, lists(batch), True)
            assert copied.rows == [("only", 2), ("only", 3)]
        assert len(pickle.dumps(batch)) < 1500
        assert (sds.Batch(batch).rows, sds.Batch(batch).filler) == ([], False)

    @pytest.mark.parametrize("mover", ["itself", "accelerate", "lightning"])
    def test_it_moves_to_a_device(self, batch, mover):
        import torch

        move = {
            "itself": lambda: lambda batch, device: batch.to(device, non_blocking=True),
            "accelerate": lambda: pytest.importorskip("accelerate.utils").send_to_device,
            "lightning": lambda: pytest.importorskip("lightning.fabric.utilities").move_data_to_device,
        }[mover]()
        moved = move(torch.utils.data.default_convert(batch), torch.device("meta"))
        assert moved["n"].is_meta and moved["record"]["m"].is_meta and moved["text"] == ["a", "a"]
        assert (moved.rows, moved.filler) == (batch.rows, True)
        assert batch.to("meta")["record"]["m"].is_meta
        assert type(batch["record"]["m"]) is np.ndarray

    def test_pinning_reaches_every_tensor(self, batch, monkeypatch):
        import torch
        from torch.utils.data._utils.pin_memory import pin_memory

        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: -tensor)  # Real pinning needs an accelerator.
        pinned = pin_memory(batch)
        assert (pinned["n"].tolist(), pinned["record"]["m"].tolist()) == ([-2, -3], [-0.5, -0.5])
        assert pinned.rows == batch.rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": None}, "needs a size"),
        ({"size": 0}, "at least 1"),
        ({"keep": ["idd"]}, "Did you mean 'id'"),
        ({"pad_values": {"lable": 0}}, "Did you mean 'label'"),
        ({"pad_values": 0}, "dict by column"),
        ({"pad_values": {"input_ids": 0.5}}, "whole number"),
        ({"dtypes": {"id": "text"}}, "NumPy type"),
        ({"side": "up"}, "'right', 'left'"),
        ({"bucket": 100}, "window="),
        ({"window": 100}, "no effect"),
        ({"group_by": "nothing"}, "needs a column 'nothing'"),
        ({"max_tokens": 9, "drop_last": True}, "Leave out drop_last"),
        ({"collate": list, "length": 8}, "up to your function"),
    ],
)
def test_bad_options_are_refused_when_built(options, message):
    with pytest.raises(sds.StreamdsError, match=message):
        sds.from_rows(REVIEWS).tokenize("bytes").batch(**{"size": 2, **options})


def test_a_kept_column_that_no_function_made_is_an_error():
    with pytest.raises(sds.StreamdsError, match="keep needs a column 'wieght'"):
        batches(sds.from_rows(REVIEWS).map(lambda row: {"weight": 1}).tokenize("bytes").batch(2, keep="wieght"))


def test_sst2(public_data):
    with open(public_data / "sst2" / "train.tsv") as file:
        rows = [{"text": text} for text, _ in list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]]
    tokenized = sds.from_rows(rows).tokenize("google-bert/bert-base-uncased")
    assert only(tokenized.take(10).batch(10))["attention_mask"].sum(1).tolist() == [
        10,
        11,
        15,
        10,
        22,
        13,
        29,
        6,
        13,
        16,
    ]
    masks = [batch["attention_mask"] for batch in batches(tokenized.batch(32, bucket=True))]
    assert (len(masks), len(masks[-1])) == (2105, 21)
    assert sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks) > 0.9


def test_multi30k(public_data):
    def lines(language):
        with gzip.open(next((public_data / "multi30k").glob(f"train*{language}.gz")), "rt") as file:
            return file.read().split("\n")[:2]

    pairs = zip(lines("en"), lines("fr"), strict=True)
    rows = sds.from_rows([{"text": f"translate English to French: {en}", "fr": fr} for en, fr in pairs])
    batch = only(rows.tokenize("google-t5/t5-small", target="fr", style="seq2seq").batch(2))
    target = [20523, 9001, 12462, 8753, 7, 527, 3, 25648, 9800, 20, 8524, 12661, 7, 5, 1]
    assert batch["input_ids"][0, 15:].tolist() == [3, 30271, 5, 1, 0, 0, 0, 0, 0]
    assert batch["labels"][0].tolist() == [*target, -100, -100, -100]
    assert batch["decoder_input_ids"][0].tolist() == [0, *target, 0, 0]


@pytest.mark.parametrize("options", [{}, {"bucket": True}, {"max_tokens": 30}, {"group_by": "side"}])
def test_no_two_rows_of_a_batch_agree_in_a_distinct_column(options):
    drawn = np.random.default_rng(0).integers(0, 12, (200, 2)).tolist()
    rows = sds.from_rows([{"n": n, "text": "q" * a, "hit": [b], "side": n % 2} for n, (a, b) in enumerate(drawn)])
    kept = ["n", "text", "hit", "side"]
    batches = list(rows.tokenize("bytes").batch(4, keep=kept, distinct=["text", "hit"], **options))
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == list(range(200))
    for batch in batches:
        assert len(set(batch["text"])) == len(batch["hit"].unique()) == len(batch["n"]) <= 4
        assert batch["input_ids"].numel() <= options.get("max_tokens", 99)
        assert "group_by" not in options or len(batch["side"].unique()) == 1


def test_a_repeated_value_waits_for_the_next_batch():
    rows = sds.from_rows([{"query": query} for query in "aabcaad"])
    assert ["".join(batch["query"]) for batch in rows.batch(2, distinct="query")] == ["ab", "ac", "ad", "a"]
    loader = sds.Loader(rows.batch(2, distinct="query", drop_last=True))
    assert (len(list(loader)), loader.stats["dropped_rows"]) == (3, 1)


def test_a_batch_does_not_hold_the_columns_that_it_drops():
    rows = sds.from_rows([{"text": "ab", "seconds": 2, "label": 0}, {"text": "c", "seconds": 1, "label": 0}])
    assert list(next(iter(rows.batch(2, bucket="seconds", drop="seconds")))) == ["text", "label"]
    grouped = rows.tokenize("bytes").batch(2, group_by="label", drop=["label", "attention_mask"])
    assert list(next(iter(grouped))) == ["input_ids"]
    collated = rows.batch(2, bucket="seconds", drop=["seconds", "label"], collate=list)
    assert next(iter(collated)) == [{"text": "c"}, {"text": "ab"}]
    with pytest.raises(sds.StreamdsError, match="Did you mean 'seconds'"):
        rows.batch(2, drop="second")


@pytest.mark.parametrize(
    ("style", "padded"), [("causal", [-100, 121, 257, -100, -100]), ("seq2seq", [121, 257, -100, -100])]
)
def test_renamed_ids_and_labels_pad_as_before(style, padded):
    rows = sds.from_rows([{"q": "a", "a": "y"}, {"q": "a", "a": "yes"}]).tokenize("bytes", "q", target="a", style=style)
    assert next(iter(rows.rename(labels="wanted").batch(2)))["wanted"][0].tolist() == padded
    both = next(iter(rows.rename(input_ids="ids", labels="wanted").batch(2)))
    assert both["wanted"][0].tolist() == padded
    assert both["ids"].tolist() == next(iter(rows.batch(2)))["input_ids"].tolist()


def test_a_part_of_a_column_cannot_be_dropped():
    rows = sds.from_rows([{"about": {"kind": 1, "size": 2}}])
    with pytest.raises(sds.StreamdsError, match="drop takes whole columns"):
        rows.batch(2, group_by="about.kind", drop="about.kind")
