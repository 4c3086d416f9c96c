import json

import numpy as np
import pytest

import streamds as sds

PAD, END = 256, 257


def texts(*documents):
    return sds.from_rows([{"text": text} for text in documents]).tokenize("bytes", add_special_tokens=False)


def examples(lengths):
    """Example ``i`` is the id ``i + 1`` over and over, all of it a target."""
    return sds.from_rows([{"input_ids": [i + 1] * n, "labels": [i + 1] * n} for i, n in enumerate(lengths)])


def run(stream, **options):
    loader = sds.Loader(stream, format="numpy", **options)
    return list(loader), loader


def test_plain_text_is_joined_cut_and_padded():
    assert list(texts("abc", "", "d").pack(5)) == [
        {"input_ids": [97, 98, 99, END, END], "attention_mask": [1] * 5, "labels": [97, 98, 99, END, END]},
        {"input_ids": [100, END, PAD, PAD, PAD], "attention_mask": [1, 1, 0, 0, 0], "labels": [100, END, *[-100] * 3]},
    ]


def test_the_end_token_is_not_doubled():
    ended = sds.from_rows([{"text": "a"}, {"text": "b"}]).tokenize("bytes")
    assert ended[0]["input_ids"] == [97, END]
    assert [row["input_ids"] for row in ended.pack(4)] == [[97, END, 98, END]]


def test_a_pad_that_is_the_end_token_hides_no_real_end():
    (batch,), _ = run(sds.from_rows([{"text": "Hello"}]).tokenize("gpt2").pack(4).batch(1))
    assert batch["input_ids"].tolist() == [[15496, 50256, 50256, 50256]]
    assert batch["labels"].tolist() == [[15496, 50256, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0]]


@pytest.mark.parametrize("length", [16, 17])
def test_cutting_keeps_every_token(length):
    documents = [letter * n for letter, n in zip("abcde", [1, length - 1, length, length + 1, 3 * length], strict=True)]
    batches, _ = run(texts(*documents).pack(length).batch(3))
    assert {batch["input_ids"].shape[1] for batch in batches} == {length}
    kept = np.concatenate([batch["input_ids"][batch["attention_mask"] == 1] for batch in batches])
    assert kept.tolist() == [id for text in documents for id in [*text.encode(), END]]
    assert batches[0].rows[0] == [("", 0), ("", 1)]


@pytest.mark.parametrize("length", [16, 17])
@pytest.mark.parametrize(("rule", "stat"), [("drop", "dropped_long"), ("truncate", "truncated")])
def test_examples_are_never_split_and_losses_are_counted(length, rule, stat):
    lengths = [1, length - 1, length, length + 1, 3 * length]
    batches, loader = run(examples(lengths).pack(length, too_long=rule).batch(1))
    packs = [batch["input_ids"][0].tolist() for batch in batches]
    cut_short = [[4] * length, [5] * length] if rule == "truncate" else []
    assert packs == [[1] + [2] * (length - 1), [3] * length, *cut_short]
    assert loader.stats[f"{stat}_rows"] == 2
    assert len(packs) * length + loader.stats[f"{stat}_tokens"] == sum(lengths)


def test_an_example_too_long_is_an_error():
    with pytest.raises(sds.StreamdsError, match=r"row 1 .* 9 tokens, more than a pack of 8"):
        list(examples([2, 9]).pack(8))


def test_a_window_of_nothing_but_long_examples_gives_no_pack():
    assert [row["input_ids"] for row in examples([9, 9, 2]).pack(2, window=2, too_long="drop")] == [[3, 3]]


def test_whole_examples_restart_positions_and_have_no_mask():
    (batch,), _ = run(examples([3, 4, 2]).pack(6, cu_seqlens=True).batch(2))
    assert {name: np.asarray(value).tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 1, 1, 0, 0, 0], [2, 2, 2, 2, 3, 3]],
        "position_ids": [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 0, 1]],
        "labels": [[-100, 1, 1, -100, -100, -100], [-100, 2, 2, 2, -100, 3]],
        "cu_seq_lens_q": [0, 3, 6, 10, 12],
        "cu_seq_lens_k": [0, 3, 6, 10, 12],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }
    assert batch["cu_seq_lens_q"].dtype == np.int32 and type(batch["max_length_q"]) is int
    assert batch.rows == [[("", 0)], [("", 1), ("", 2)]]


def test_isolated_text_restarts_at_documents_and_at_cuts():
    assert list(texts("a", "bcd").pack(4, isolate=True)) == [
        {"input_ids": [97, END, 98, 99], "position_ids": [0, 1, 0, 1], "labels": [-100, END, -100, 99]},
        {"input_ids": [100, END, PAD, PAD], "position_ids": [0, 1, 0, 1], "labels": [-100, END, -100, -100]},
    ]


def test_plain_text_can_stay_whole():
    packs = texts("abc", "de", "f").pack(6, whole=True)
    assert [row["input_ids"] for row in packs] == [[97, 98, 99, END, 102, END], [100, 101, END, PAD, PAD, PAD]]


def test_plain_text_beside_examples_gets_an_end_and_is_trained_on():
    plain = sds.from_rows([{"text": "ab"}]).tokenize("bytes", style="causal", add_special_tokens=False)
    answers = sds.from_rows([{"q": "qq", "a": "c"}]).tokenize("bytes", "q", target="a", style="causal")
    mixed = sds.mix({"plain": plain, "answers": answers})
    (row,) = mixed.pack(7)
    assert row["labels"] in ([-100, 98, END, -100, -100, 99, END], [-100, -100, 99, END, -100, 98, END])
    labels = {batch.rows[0].task: batch["labels"].tolist() for batch in mixed.batch(1)}
    assert labels == {"plain": [[97, 98]], "answers": [[-100, -100, 99, END]]}


def test_best_fit_leaves_little_room():
    lengths = np.random.default_rng(0).integers(10, 200, 1000)
    packs = list(examples(lengths.tolist()).pack(512))
    ids = np.array([row["input_ids"] for row in packs])
    assert np.bincount(ids.ravel())[1:].tolist() == lengths.tolist()
    assert (ids == 0).mean() < 0.01


def test_stored_ids_of_a_narrow_type_can_be_packed():
    stored = sds.from_rows([{"input_ids": np.array([65535, 7], np.uint16)}])
    (row,) = stored.pack(4, end_id=70000)
    assert row["labels"] == [65535, 7, 70000, -100]


def test_packs_of_stored_ids_can_be_mixed():
    (batch,), _ = run(sds.mix({"a": examples([2]).pack(2), "b": examples([1, 1]).pack(2)}).batch(2))
    assert sorted(zip(batch["task"], batch["position_ids"].tolist(), strict=True)) == [("a", [0, 1]), ("b", [0, 0])]
    assert "attention_mask" not in batch


def test_labels_made_by_a_function_are_not_replaced_in_silence():
    labelled = texts("ab").map(lambda row: {"labels": [-100, 98]})
    with pytest.raises(sds.StreamdsError, match="whole=True"):
        list(labelled.pack(4))
    assert next(iter(labelled.pack(4, whole=True)))["labels"] == [-100, 98, -100, -100]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.pack(8), "tokenize first"),
        (lambda ds: ds.tokenize("bytes", target="text", style="seq2seq").pack(8), "seq2seq.*bucket"),
        (lambda ds: ds.tokenize("bytes").mask_tokens().pack(8), "encoder"),
        (lambda ds: ds.tokenize("bytes").pack(8).pack(16), "packed already"),
        (lambda ds: sds.mix({"a": texts("a").pack(8), "b": texts("b").pack(8, whole=True)}).batch(2), "isolate=True"),
        (lambda ds: sds.mix({"a": texts("a").pack(8), "b": texts("b").pack(8, shift=True)}), "same shift"),
        (lambda ds: ds.tokenize("bytes").pack(0), "at least 1"),
        (lambda ds: ds.rename({"text": "input_ids"}).pack(8), "end_id"),
    ],
)
def test_what_cannot_be_packed_is_refused_when_built(build, message):
    with pytest.raises(sds.StreamdsError, match=message):
        build(sds.from_rows([{"text": "a"}]))


@pytest.mark.parametrize("whole", [False, True])
def test_packed_batches_resume_exactly_on_other_workers(whole):
    stream = texts(*("x" * (n * 7 % 23) for n in range(150))).shuffle(seed=1)
    stream = stream.pack(32, whole=whole, window=40 if whole else None).batch(4)
    expected = [(batch["labels"].tolist(), batch.rows) for batch in run(stream)[0]]
    first = sds.Loader(stream, format="numpy")
    for _ in zip(range(5), first, strict=False):
        pass
    second = sds.Loader(stream, format="numpy", num_workers=2)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [(batch["labels"].tolist(), batch.rows) for batch in second] == expected[5:]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("cu_seqlens", [False, True])
def test_packed_loss_equals_the_loss_of_separate_examples(attention, cu_seqlens, tmp_path):
    import torch

    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=400, initializer_range=0.5, attn_implementation=attention, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    rows = [{"q": "1+1=", "a": "two"}, {"q": "stop</s>go", "a": "a</s>b"}, {"q": "", "a": "only an answer"}]
    tokenized = sds.from_rows([*rows, rows[0]]).tokenize("bytes", "q", target="a", style="causal")
    assert tokenized[1]["input_ids"].count(END) == 3

    def summed_loss(stream):
        with torch.no_grad():
            batches = [
                {k: v if type(v) is int else v.to("cpu") for k, v in each.items()} for each in sds.Loader(stream)
            ]
            losses = [model(**batch, num_items_in_batch=1).loss for batch in batches]
        return float(sum(losses))

    packed = tokenized.pack(28, cu_seqlens=cu_seqlens).batch(2)
    assert [len(batch.rows) for batch in packed] == [2]
    assert summed_loss(packed) == pytest.approx(summed_loss(tokenized.batch(1)), rel=1e-5)
    saved = tokenized.pack(28, cu_seqlens=cu_seqlens).save(tmp_path / "packs").batch(2)
    assert summed_loss(saved) == pytest.approx(summed_loss(packed), rel=1e-5)
    assert next(iter(saved)).keys() == next(iter(packed)).keys()


def test_alpaca_wastes_under_two_percent(public_data):
    rows = json.loads((public_data / "instruct-chat" / "alpaca_en_demo.json").read_text())
    prompted = sds.from_rows(rows).prompt(prompt="{{ instruction }}\n{{ input }}\n")
    tokenized = prompted.tokenize("gpt2", "prompt", target="output", style="causal")
    batches, loader = run(tokenized.pack(2048).batch(4))
    positions = sum(batch["input_ids"].size for batch in batches)
    assert positions - loader.stats["padding_tokens"] == sum(len(row["input_ids"]) for row in tokenized)
    assert loader.stats["padding_tokens"] / positions < 0.02


def weighted(lengths):
    """Token ``j`` of example ``i`` has the id ``100 * i + j + 1`` and a quarter of that as its weight."""
    lists = [[100 * i + j + 1 for j in range(n)] for i, n in enumerate(lengths)]
    return sds.from_rows([{"input_ids": ids, "weight": [id / 4 for id in ids]} for ids in lists])


@pytest.mark.parametrize("options", [{}, {"whole": True, "too_long": "truncate"}, {"too_long": "split"}])
def test_kept_columns_follow_their_tokens(options):
    batches, _ = run(weighted([3, 20, 1, 7, 8, 2]).pack(8, keep="weight", end_id=9999, **options).batch(2))
    ids, weights = (np.concatenate([batch[name].ravel() for batch in batches]) for name in ("input_ids", "weight"))
    assert weights.dtype == np.float32
    assert np.count_nonzero(ids != 9999) == (29 if options.get("whole") else 41)
    assert np.array_equal(weights[ids != 9999], ids[ids != 9999] / 4)


def test_an_added_end_token_has_the_weight_before_it_and_padding_has_none():
    (row,) = weighted([2]).pack(5, keep=["weight"], end_id=9)
    assert (row["input_ids"], row["weight"]) == ([1, 2, 9, 9, 9], [0.25, 0.5, 0.5, 0, 0])


def test_a_batch_of_tokenized_packs_holds_what_they_kept():
    rows = texts("ab", "c").map(lambda row: {"weight": np.full(len(row["input_ids"]), 0.5)})
    (batch,), _ = run(rows.pack(6, whole=True, keep=["weight"]).batch(1))
    assert batch["weight"].tolist() == [[0.5] * 5 + [0]]


@pytest.mark.parametrize(("value", "message"), [([1], "2 input_ids but 1"), (3, "has 3"), (["a", "b"], "a number for")])
def test_a_kept_column_needs_a_number_for_each_token(value, message):
    rows = sds.from_rows([{"input_ids": [1], "weight": [1]}, {"input_ids": [1, 2], "weight": value}])
    with pytest.raises(sds.StreamdsError, match=message) as caught:
        list(rows.pack(4, keep=["weight"], end_id=0))
    assert "row 1" in str(caught.value)


def test_targets_are_never_discarded_in_silence():
    answers = sds.from_rows([{"q": "a", "a": "y"}] * 2).tokenize("bytes", "q", target="a", style="causal")
    with pytest.raises(sds.StreamdsError, match="would discard 'wanted'"):
        answers.rename(labels="wanted").pack(7)
    (row,) = answers.rename(labels="wanted").pack(7, whole=True, keep=["wanted"])
    assert row["wanted"] == [-100, 121, END] * 2 + [-100]


@pytest.mark.parametrize("keep", [(), ["loss_mask"]])
def test_stored_masks_are_obeyed(keep):
    rows = [
        {"input_ids": [0, 1, 2, 3], "attention_mask": [0, 1, 1, 1], "loss_mask": [0, 1, 0, 1]},
        {"input_ids": [4, 5, 9, 9], "attention_mask": [1, 1, 1, 0], "loss_mask": [0, 1, 1, 1]},
    ]
    (row,) = sds.from_rows(rows).pack(8, end_id=9, keep=keep)
    assert row["input_ids"] == [1, 2, 3, 9, 4, 5, 9, 9]
    assert row["labels"] == [-100, -100, 3, 9, -100, 5, 9, -100]


def test_a_mask_of_one_task_leaves_the_others_alone():
    masked = sds.from_rows([{"input_ids": [1, 2, 3], "completion_mask": [False, False, True]}])
    packs = sds.mix({"masked": masked, "text": sds.from_rows([{"input_ids": [5] * 7}])}).pack(4, end_id=9)
    assert sorted(row["labels"] for row in packs) == [[-100, -100, 3, 9], [-100, 5, 5, 5], [-100, 5, 5, 9]]


def test_a_batch_obeys_a_kept_loss_mask():
    rows = sds.from_rows([{"text": "ab"}]).tokenize("bytes", style="causal").map(lambda row: {"loss_mask": [1, 0, 1]})
    (batch,), _ = run(rows.batch(1, keep="loss_mask"))
    assert batch["labels"].tolist() == [[97, -100, END]]


def test_stored_rows_with_plain_positions_keep_their_mask():
    rows = [{"input_ids": [1] * n, "position_ids": list(range(n)), "labels": [1] * n} for n in (1, 3)]
    (batch,), _ = run(sds.from_rows(rows).batch(2, pad_values={"input_ids": 0}))
    assert batch["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]] and "use_cache" not in batch


@pytest.mark.parametrize("too_long", [None, "drop", "truncate"])
def test_plain_text_beside_examples_loses_no_token(too_long):
    answers = sds.from_rows([{"q": "q", "a": "a"}]).tokenize("bytes", "q", target="a", style="causal")
    packs = sds.mix({"web": texts("w" * 70, "w" * 5), "answers": answers}).pack(16, too_long=too_long)
    assert sum(row["input_ids"].count(ord("w")) for row in packs) == 75


@pytest.mark.parametrize("length", [1, 4, 5, 11, 12, 13])
def test_shifted_packs_have_every_token_but_the_first_as_a_target(length):
    stream = texts("abc", "", "\x01de", "f").pack(length, shift=True, start_id=1).batch(1)
    ids = [1, *b"abc", END, 1, END, 1, *b"de", END, 1, *b"f", END]
    batches, _ = run(stream)
    inputs, labels = (np.concatenate([batch[name][0] for batch in batches]) for name in ("input_ids", "labels"))
    assert inputs[:13].tolist() == ids[:-1]
    assert labels.tolist() == ids[1:] + [-100] * (-13 % length)
    first, second = sds.Loader(stream, format="numpy"), sds.Loader(stream, format="numpy")
    next(iter(first))
    second.load_state_dict(first.state_dict())
    if len(batches) > 1:
        assert [batch["labels"].tolist() for batch in second] == [batch["labels"].tolist() for batch in batches[1:]]


def test_shifted_labels_cross_cuts_but_not_documents_that_are_kept_apart():
    packs = texts("a", "bcd").pack(4, isolate=True, shift=True)
    assert [row["labels"] for row in packs] == [[END, -100, 99, 100], [END, -100, -100, -100]]
    rows = sds.from_rows([{"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "loss_mask": [0, 0, 1]}])
    (row,) = rows.pack(5, shift=True, start_id=1, keep="loss_mask")
    assert row["input_ids"][:4] == [1, 5, 6, 7]
    assert (row["labels"], row["loss_mask"]) == ([-100, -100, 7, -100, -100], [0, 0, 1, 0, 0])


def test_the_default_window_fills_long_packs_with_short_examples():
    batches, loader = run(sds.from_rows([{"input_ids": [7] * 4, "labels": [7] * 4}] * 30_000).pack(60_000).batch(1))
    assert (len(batches), loader.stats["padding_tokens"]) == (2, 0)


def test_seq_idx_numbers_the_sequences_of_a_whole_batch():
    (batch,), _ = run(examples([3, 2, 4]).pack(5, seq_idx=True).batch(2))
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
    assert batch["seq_idx"].tolist() == [[0, 0, 0, 1, 1], [2, 2, 2, 2, 3]]
    assert batch["seq_idx"].dtype == np.int32
    assert [row["seq_idx"] for row in texts("ab", "c").pack(4, seq_idx=True)] == [[0, 0, 0, 1], [0, 1, 1, 1]]


def test_a_long_example_is_split_and_its_tail_shares_a_pack():
    batches, loader = run(examples([10, 2, 4]).pack(4, too_long="split").batch(1))
    assert [batch["input_ids"][0].tolist() for batch in batches] == [[1] * 4, [1] * 4, [1, 1, 2, 2], [3] * 4]
    assert (loader.stats["split_rows"], loader.stats["padding_tokens"]) == (1, 0)


def test_a_window_of_packs_keeps_long_packs_full_and_resumes():
    lengths = np.random.default_rng(0).integers(1, 20, 40_000)
    rows = sds.from_rows([{"input_ids": [7] * n} for n in lengths.tolist()])
    stream = rows.pack(20_000, window_packs=4, end_id=7).batch(1)
    batches, _ = run(stream)
    real = [int((batch["position_ids"] < 20).sum()) for batch in batches]
    assert sum(real[:16]) > 0.98 * 16 * 20_000
    assert sorted(origin.row for batch in batches for origin in batch.rows[0]) == list(range(40_000))
    first = sds.Loader(stream, format="numpy")
    for _ in zip(range(6), first, strict=False):
        pass
    second = sds.Loader(stream, format="numpy")
    second.load_state_dict(first.state_dict())
    assert [batch.rows for batch in second] == [batch.rows for batch in batches[6:]]
