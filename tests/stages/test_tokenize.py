import gzip

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import streamds as sds
from streamds import StreamdsError
from tests.stages.counting import run_counting

BERT, GPT2, T5 = "google-bert/bert-base-uncased", "openai-community/gpt2", "google-t5/t5-small"
END = 257


def letters(single="[CLS] $A [SEP]"):
    """A token for each of the words a to z."""
    specials = ["[PAD]", "[CLS]", "[SEP]", "</s>", "en_XX", "fr_XX"]
    vocabulary = {token: id for id, token in enumerate([*specials, *"abcdefghijklmnopqrstuvwxyz"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="z"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single, "[CLS] $A [SEP] $B:1 [SEP]:1", [(token, vocabulary[token]) for token in specials]
    )
    return tokenizer


def one(row, *arguments, **options):
    return sds.from_rows([row]).tokenize(*arguments, **options)[0]


def spelled(ids):
    return "".join("_" if id == -100 else "$" if id == END else chr(id) for id in ids)


WORDS = st.lists(st.sampled_from("abcdefgh"), max_size=12).map(" ".join)


@given(
    st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=5), st.integers(4, 20), st.sampled_from(["left", "right"])
)
def test_pairs_are_laid_out_and_cut_as_tokenizers_does(pairs, max_length, side):
    rows = sds.from_rows([{"a": a, "b": b} for a, b in pairs])
    reference = letters()
    reference.enable_truncation(max_length, direction=side)
    made = rows.tokenize(letters(), "a", pair="b", max_length=max_length, truncation_side=side)
    for row, pair in zip(made, pairs, strict=True):
        expected = reference.encode(*pair)
        assert (row["input_ids"], row["token_type_ids"]) == (expected.ids, expected.type_ids)


@given(st.lists(WORDS, min_size=1, max_size=4), st.integers(0, 2), st.sampled_from(["left", "right"]), st.booleans())
def test_windows_are_the_overflow_of_tokenizers(texts, overlap, side, paired):
    reference = letters()
    reference.enable_truncation(
        8, stride=overlap, strategy="only_second" if paired else "longest_first", direction=side
    )
    expected = []
    for number, text in enumerate(texts):
        first = reference.encode("x y", text) if paired else reference.encode(text)
        expected += [(number, window.ids) for window in [first, *first.overflowing]]
    rows = sds.from_rows([{"id": number, "question": "x y", "text": text} for number, text in enumerate(texts)])
    fields = {"text": "question", "pair": "text"} if paired else {}
    windows = rows.tokenize(letters(), **fields, max_length=8, overlap=overlap, truncation_side=side)
    assert [(row["id"], row["input_ids"]) for row in windows] == expected


@pytest.mark.parametrize(
    ("options", "ids", "labels"),
    [
        ({}, "abcdXY$", "____XY$"),
        ({"max_length": 5}, "cdXY$", "__XY$"),
        ({"max_length": 3}, "dXY", "_XY"),
        ({"max_length": 5, "truncation_side": "right"}, "abcdX", "____X"),
        ({"max_length": 5, "truncation_side": "left"}, "cdXY$", "__XY$"),
        ({"max_length": 5, "truncation": "q"}, "abXY$", "__XY$"),
        ({"max_length": 5, "truncation": "q", "truncation_side": {"q": "left"}}, "cdXY$", "__XY$"),
        ({"max_length": 4, "truncation": "longest_first"}, "abXY", "__XY"),
        ({"add_special_tokens": False}, "abcdXY", "____XY"),
    ],
)
def test_causal_rows_train_on_the_answer_and_the_end(options, ids, labels):
    row = one({"q": "abcd", "a": "XY"}, "bytes", "q", target="a", style="causal", **options)
    assert (spelled(row["input_ids"]), spelled(row["labels"])) == (ids, labels)


def test_the_causal_boundary_is_found_by_offsets():
    pairs = [("Answer: ", "yes"), ("Answer:", " yes<|endoftext|>"), ("Réponse é", ""), ("", "yes")]
    rows = sds.from_rows([{"q": q, "a": a} for q, a in pairs]).tokenize(GPT2, "q", target="a", style="causal")
    for row in rows[:2]:
        assert (row["input_ids"], row["labels"]) == ([33706, 25, 3763, 50256], [-100, -100, 3763, 50256])
    assert [id for id in rows[2]["labels"] if id != -100] == [50256]
    assert rows[3]["labels"] == [8505, 50256]


def test_seq2seq_targets_have_their_own_length_and_side():
    options = {"target": "a", "style": "seq2seq", "max_length": 3, "truncation_side": {"q": "left"}}
    row = one({"q": "abcd", "a": "WXYZ"}, "bytes", "q", **options)
    assert (spelled(row["input_ids"]), spelled(row["labels"])) == ("cd$", "WX$")
    assert spelled(one({"q": "abcd", "a": "WXYZ"}, "bytes", "q", **options, max_target_length=4)["labels"]) == "WXY$"


def test_the_decoders_start_is_never_guessed():
    rows = sds.from_rows([{"text": "a"}])
    (unknown,) = rows.tokenize(letters(), target="text", style="seq2seq").batch(1)
    assert list(unknown) == ["input_ids", "attention_mask", "labels"]
    given, none = (
        next(iter(rows.tokenize(letters(), target="text", style="seq2seq", decoder_start_id=start).batch(1)))
        for start in (0, False)
    )
    assert given["decoder_input_ids"].tolist() == [[0, 1, 6]]
    assert "decoder_input_ids" not in none


def test_labels_of_an_earlier_tokenize_do_not_outlive_their_ids():
    answered = sds.from_rows([{"text": "a", "to": "b"}]).tokenize("bytes", target="to", style="causal")
    with pytest.raises(StreamdsError, match="Drop the labels"):
        answered.tokenize("bytes", "to")
    assert answered.drop("labels").tokenize("bytes", "to")[0]["input_ids"] == [98, END]


def test_truncation_true_is_the_default_strategy():
    assert spelled(one({"text": "abcd"}, "bytes", truncation=True, max_length=3)["input_ids"]) == "ab$"
    with pytest.raises(StreamdsError, match="needs max_length"):
        one({"text": "abcd"}, "bytes", truncation=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizer_written_in_python_cuts_and_pads_pairs_as_it_does_itself(side):
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer(truncation_side=side, padding_side=side)
    pairs = [{"a": "abcdefg"[:a], "b": "tuvwxyz"[:b]} for a in range(1, 8) for b in range(1, 8)]
    for limit in (8, 9):
        expected = tokenizer(
            *([pair[key] for pair in pairs] for key in "ab"), padding=True, truncation=True, max_length=limit
        )
        tokenized = sds.from_rows(pairs).tokenize(tokenizer, "a", pair="b", max_length=limit)
        assert {name: ids.tolist() for name, ids in next(iter(tokenized.batch(49))).items()} == dict(expected)
    assert next(iter(tokenized.batch(49, side="right")))["attention_mask"][:, 0].all()
    assert next(iter(tokenized.batch(49, collate=len))) == 49


def test_a_model_without_a_tokenizer_json_is_told_from_a_wrong_name(tmp_path):
    with pytest.raises(StreamdsError, match="Check the name"):
        one({"text": "a"}, tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(StreamdsError, match="AutoTokenizer"):
        one({"text": "a"}, tmp_path)


def test_a_translations_target_gets_its_own_language_token(caplog):
    row, mbart = {"en": "a", "fr": "b"}, letters("en_XX $A </s>")
    options = {"target": "fr", "style": "seq2seq", "decoder_start_id": 3}
    made = one(row, mbart, "en", **options, target_language="fr_XX")
    assert (made["input_ids"], made["labels"], caplog.text) == ([4, 6, 3], [5, 7, 3], "")
    with pytest.raises(StreamdsError, match="target_language="):
        one(row, mbart, "en", **options)
    with pytest.raises(StreamdsError, match="no token 'de_DE'"):
        one(row, mbart, "en", **options, source_language="de_DE")


def test_a_transformers_translation_tokenizer_encodes_targets_in_target_mode():
    from transformers import MBart50Tokenizer

    vocabulary = [(piece, -1.0) for piece in ["<s>", "<pad>", "</s>", "<unk>", "▁cat", "▁chat"]]
    tokenizer = MBart50Tokenizer(vocab=vocabulary, src_lang="en_XX", tgt_lang="fr_XX")
    expected = tokenizer("cat", text_target="chat")
    assert expected["input_ids"][0] != expected["labels"][0]
    row = one({"en": "cat", "fr": "chat"}, tokenizer, "en", target="fr", style="seq2seq", decoder_start_id=2)
    assert (row["input_ids"], row["labels"]) == (expected["input_ids"], expected["labels"])


def test_word_labels_go_to_first_tokens_or_to_all():
    row = {"words": ["Hide", "secretions", "\u200b", "."], "tags": [1, 2, 3, 4]}
    first, every = (one(row, BERT, "words", word_labels="tags", label_all_tokens=flag) for flag in (False, True))
    assert first["input_ids"] == [101, 5342, 3595, 8496, 1012, 102]
    assert (first["labels"], every["labels"]) == ([-100, 1, 2, -100, 4, -100], [-100, 1, 2, 2, 4, -100])
    assert one(row, BERT, "words", word_labels="tags", max_length=4)["labels"] == [-100, 1, 2, -100]


@pytest.mark.parametrize(
    ("classes", "tags", "expected"),
    [
        ("O B-X I-X B-Y", "B-X I-X O B-Y", "B-X I-X I-X I-X I-X O B-Y B-Y"),
        ("O B-X I-X E-X S-X", "S-X B-X E-X S-X", "B-X I-X E-X B-X I-X E-X B-X E-X"),
        ("B S VERB", "B S VERB B", "B B B S S VERB B B"),
    ],
)
def test_later_tokens_of_a_word_go_on_with_its_entity(classes, tags, expected, tmp_path):
    rows = [{"words": ["unaffable", "secretions", "a", "secretions"], "tags": tags.split()}]
    data = sds.convert(rows, tmp_path / "tagged", labels={"tags": classes.split()})
    labels = data.tokenize(BERT, "words", word_labels="tags", label_all_tokens=True)[0]["labels"]
    assert [classes.split()[label] for label in labels[1:-1]] == expected.split()


def test_a_long_chat_keeps_its_start_token_and_its_first_answer():
    template = (
        "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )

    def cut(*texts, **options):
        chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=False)]
        row = one({"chat": chat}, "bytes", messages="chat", chat_template=template, max_length=10, **options)
        assert len(row["input_ids"]) == 10 and row["input_ids"][0] > END
        return spelled(row["input_ids"][1:]), spelled(row.get("labels", [])).strip("_")

    assert cut("0123456789", "yes") == ("89$a:yes$", "yes$")
    assert cut("0123456789", "abcdefghijk") == ("9$a:abcde", "abcde")
    assert cut("0", "y", "0123456789", "no") == ("u:0$a:y$u", "y$")
    assert cut("0123456789", add_generation_prompt=True) == ("456789$a:", "")


def test_prompts_to_go_on_from_are_padded_on_the_left():
    chats = sds.from_rows([{"chat": [{"role": "user", "content": text}]} for text in ("a", "abc")])
    (batch,) = chats.tokenize("bytes", messages="chat", add_generation_prompt=True).batch(2)
    assert batch["attention_mask"][0].tolist()[:3] == [0, 0, 1] and batch["attention_mask"][:, -1].all()


@pytest.mark.parametrize("is_in_config", [True, False])
def test_a_folders_sides_are_followed(tmp_path, is_in_config):
    tokenizer = letters("$A")
    if is_in_config:
        (tmp_path / "tokenizer_config.json").write_text('{"padding_side": "left", "truncation_side": "left"}')
    else:
        tokenizer.enable_padding(direction="left")
        tokenizer.enable_truncation(99, direction="left")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (batch,) = sds.from_rows([{"text": "a b c"}, {"text": "a"}]).tokenize(tmp_path, max_length=2).batch(2)
    assert batch["input_ids"].tolist() == [[7, 8], [0, 6]]


@pytest.mark.parametrize("labels", [[1, 0, 1], [1.0, 0.0, 1.0]])
def test_labels_for_several_classes_are_not_padded_with_the_tokens(labels):
    (batch,) = sds.from_rows([{"text": "ab", "labels": labels}]).tokenize("bytes").batch(1, length=8)
    assert batch["labels"].tolist() == [labels]


def test_a_loss_mask_from_a_function_is_obeyed():
    rows = sds.from_rows([{"text": "ab"}]).tokenize("bytes", style="causal").map(lambda row: {"loss_mask": [1, 0, 1]})
    (batch,) = rows.batch(1)
    assert (list(batch), batch["labels"].tolist()) == (["input_ids", "attention_mask", "labels"], [[97, -100, END]])


def test_words_are_spaced_for_a_tokenizer_that_spells_spaces():
    made = one({"words": ["Answer", "yes"], "tags": [0, 1]}, GPT2, "words", word_labels="tags")
    assert (made["input_ids"], made["labels"]) == ([33706, 3763], [0, 1])


def test_special_token_text_is_a_token_unless_it_is_split():
    assert spelled(one({"text": "a</s>"}, "bytes")["input_ids"]) == "a$$"
    assert spelled(one({"text": "a</s>"}, "bytes", split_special_tokens=True)["input_ids"]) == "a</s>$"


def test_cut_rows_and_rows_without_a_target_are_counted_with_one_notice(caplog):
    rows = sds.from_rows([{"q": "a" * (n % 4 * 2), "a": "b"} for n in range(20_000)])
    _, stats = run_counting(
        rows.tokenize("bytes", "q", target="a", style="causal", max_length=5, truncation_side="right")
    )
    assert (stats["truncated_rows"], stats["truncated_tokens"], stats["rows_without_target"]) == (10_000, 20_000, 5000)
    (notice,) = caplog.messages
    assert "row 2 " in notice and "truncated_rows" in notice and "rows_without_target" in notice


def test_tokenizing_before_or_after_a_mixture_gives_the_same_rows():
    tasks = {
        "a": sds.from_rows([{"x": n} for n in range(9)]).prompt(input="a{{ x }}", target=["1", "2"]),
        "b": sds.from_rows([{"y": {"z": "é"}}] * 4).prompt(input="{{ y.z }}", target="3"),
    }

    def tokenized(stream):
        return stream.tokenize("bytes", "input", target="target", style="seq2seq")

    assert list(tokenized(sds.mix(tasks))) == list(sds.mix({name: tokenized(task) for name, task in tasks.items()}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "txt"}, "Did you mean 'text'"),
        ({"text": ["text", "b"]}, "pair="),
        ({"target": "b"}, "needs a style"),
        ({"style": "masked"}, "style must be one of"),
        ({"target": "b", "style": "causal", "pair": "b"}, "pair has no meaning"),
        ({"messages": "b", "target": "b"}, "not both"),
        ({"overlap": 2}, "without max_length"),
        ({"max_length": 1}, "no room"),
        ({"max_length": 4, "overlap": 3}, "no room"),
        ({"max_length": 4.5}, "whole number"),
        ({"truncation": "only_second"}, "needs a pair"),
        ({"truncation": "c"}, "truncation must be one of"),
        ({"truncation_side": {"b": "left"}}, "not tokenized"),
        ({"train_on": "last"}, "without messages"),
        ({"columns": []}, "columns must list"),
    ],
)
def test_bad_arguments_are_refused_when_built(options, message):
    with pytest.raises(StreamdsError, match=message):
        sds.from_rows([{"text": "a", "b": "c"}]).tokenize("bytes", **options)


@pytest.mark.parametrize(
    ("good", "bad", "options", "message"),
    [
        ({"text": "a"}, {"text": None}, {}, "has null. Filter"),
        ({"text": "a"}, {"text": 3}, {}, "has 3. Make it text"),
        ({"text": "a"}, {"text": [{"role": "user"}]}, {}, "messages="),
        ({"text": "a"}, {"text": "\ud800"}, {}, "lone surrogate"),
        ({"t": {"en": "a"}}, {"t": {"fr": "a"}}, {"text": "t.en"}, "has no 'en'"),
        ({"text": "a"}, {"text": "abc"}, {"max_length": 3, "truncation": "error"}, "has 4 tokens"),
        ({"text": "a"}, {"text": "abcd"}, {"pair": "text", "max_length": 5, "truncation": "only_second"}, "cannot fit"),
        ({"text": ["a"], "y": [1]}, {"text": ["a"], "y": []}, {"word_labels": "y"}, "1 words .* 0 labels"),
        ({"text": ["a"], "y": [1]}, {"text": ["a"], "y": ["O"]}, {"word_labels": "y"}, "Convert it with map"),
    ],
)
def test_a_row_that_cannot_be_tokenized_is_named(good, bad, options, message):
    rows = sds.from_rows([{"id": 0}, {"id": 1}]).map(lambda row: [good, bad][row["id"]])
    with pytest.raises(StreamdsError, match=f"row 1 .*{message}"):
        list(rows.tokenize("bytes", **options))


def test_sst2_reference_values(public_data):
    lines = (public_data / "sst2" / "train.tsv").read_text().splitlines()[1:11]
    rows = sds.from_rows([{"sentence": line.split("\t")[0]} for line in lines]).tokenize(BERT, "sentence")
    assert rows[0]["input_ids"] == [101, 5342, 2047, 3595, 8496, 2013, 1996, 18643, 3197, 102]
    assert [len(row["input_ids"]) for row in rows] == [10, 11, 15, 10, 22, 13, 29, 6, 13, 16]


def test_multi30k_reference_values(public_data):
    en, fr = (
        gzip.decompress((public_data / "multi30k" / f"train.{language}.gz").read_bytes()).decode().split("\n")[:2]
        for language in ("en", "fr")
    )
    rows = sds.from_rows([{"en": source, "fr": target} for source, target in zip(en, fr, strict=True)])
    rows = rows.prompt(input="translate English to French: {{ en }}").tokenize(
        T5, "input", target="fr", style="seq2seq"
    )
    batch = next(iter(rows.batch(2)))
    words = [13959, 1566, 12, 2379, 10, 2759, 1021, 6, 1945, 5069, 7, 33, 1067, 1084, 186, 3, 30271, 5, 1]
    labels = [20523, 9001, 12462, 8753, 7, 527, 3, 25648, 9800, 20, 8524, 12661, 7, 5, 1]
    assert batch["input_ids"][0].tolist() == words + [0] * 5
    assert batch["labels"][0].tolist() == labels + [-100] * 3
    assert batch["decoder_input_ids"][0].tolist() == [0, *labels, 0, 0]
