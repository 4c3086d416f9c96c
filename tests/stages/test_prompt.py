from collections import Counter

import pytest

import streamds as sds
from streamds import StreamdsError
from tests.stages.counting import run_counting

FEW_SHOT = "{% for example in examples %}{{ example.q }}={{ example.a }};{% endfor %}{{ q }}="


def numbered(count):
    return sds.from_rows([{"id": n} for n in range(count)])


def sums(count):
    return sds.from_rows([{"q": f"{n:03}", "a": f"{n % 10}"} for n in range(count)])


def shown(row):
    return [shot.partition("=")[0] for shot in row["input"].split(";")[:-1]]


def test_a_row_gets_the_same_template_with_any_workers_and_after_resume_and_another_next_epoch():
    stream = numbered(4000).prompt(input=list("abcd")).shuffle(seed=1).batch(100, collate=list)

    def drawn(batches):
        return {row["id"]: row["input"] for batch in batches for row in batch}

    loader = sds.Loader(stream)
    first, second = drawn(loader), drawn(loader)
    assert all(900 < count < 1100 for count in Counter(first.values()).values())
    assert 0.7 < sum(first[id] != second[id] for id in first) / 4000 < 0.8

    parallel = sds.Loader(stream, num_workers=4)
    batches = iter(parallel)
    before = drawn(next(batches) for _ in range(7))
    resumed = sds.Loader(stream)
    resumed.load_state_dict(parallel.state_dict())
    assert before | drawn(resumed) == before | drawn(batches) == first


def test_lists_pair_up_and_a_single_template_goes_with_all():
    rows = numbered(50).prompt(input=["a{{ id }}", lambda row: f"b{row['id']}"], target=["A", "B"], note="n")
    assert {(row["input"][0], row["target"], row["note"]) for row in rows} == {("a", "A", "n"), ("b", "B", "n")}
    assert [row["input"][1:] for row in rows] == [str(n) for n in range(50)]
    assert rows[17] == list(rows)[17]


def test_seeds_and_successive_prompts_draw_apart():
    twice = list(numbered(200).prompt(x=["0", "1"]).prompt(y=["0", "1"]))
    assert {(row["x"], row["y"]) for row in twice} == {("0", "0"), ("0", "1"), ("1", "0"), ("1", "1")}
    assert [row["x"] for row in numbered(200).prompt(x=["0", "1"], seed=1)] != [row["x"] for row in twice]


def test_the_random_filter_follows_the_row_and_the_epoch():
    stream = numbered(100).prompt(x="{{ range(1000) | random }}")
    assert list(stream) == list(stream) != list(stream.at_epoch(1))
    assert len({row["x"] for row in stream}) > 80


@pytest.mark.parametrize("template", ["<{{ text }}>", "<{{ text | string }}>"])
def test_row_text_that_looks_like_a_template_stays_text(template):
    text = "{{ 7 * 7 }} {% if x %} {# #} {0} %s"
    assert sds.from_rows([{"text": text}]).prompt(input=template)[0]["input"] == f"<{text}>"


def test_label_names_are_those_stored_with_the_data(tmp_path):
    rows = sds.convert([{"label": "good"}, {"label": "bad"}], tmp_path / "d", labels={"label": ["bad", "good"]})
    prompted = rows.prompt(target="{{ label | label_name }}", input="{{ label | label_names | join('/') }}")
    assert [(row["input"], row["target"]) for row in prompted] == [("bad/good", "good"), ("bad/good", "bad")]


@pytest.mark.parametrize(
    "template",
    ["{id}", "Row {idd}", "{id:03d}", "{{ id }} of {id}", "{% if id %}{a.b}{% endif %}", "Say {}", "{0}", "{ id }"],
)
def test_single_braces_are_refused(template):
    with pytest.raises(sds.StreamdsError, match="would be plain text"):
        numbered(1).prompt(input=template)


@pytest.mark.parametrize(
    "template",
    [
        '{"id": 1}',
        r"\boxed{x}",
        r"{{ id }} \boxed{id} {x}",
        "{% raw %}{id}{% endraw %}",
        r"\boxed{} \frac{1}{2} x^{2} { x }",
    ],
)
def test_other_braces_are_text(template):
    assert "{" in numbered(1).prompt(input=template)[0]["input"]


def test_a_template_may_be_a_file(tmp_path):
    (tmp_path / "question.jinja").write_text("Number:\n{{ id }}\n")
    assert numbered(1).prompt(input=tmp_path / "question.jinja")[0]["input"] == "Number:\n0"


def test_a_prompt_after_a_mixture_sees_each_rows_task():
    mixed = sds.mix({"a": numbered(2), "b": numbered(1)}).prompt(input="{{ task }}{{ id }}")
    assert sorted(row["input"] for row in mixed) == ["a0", "a1", "b0"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "at least one field"),
        ({"x": "{{ idd }}"}, "uses 'idd'.*Did you mean 'id'"),
        ({"x": "a\n{{ id "}, "not valid Jinja, at line 2"),
        ({"x": "{{ id | nonsense }}"}, "nonsense"),
        ({"x": "{{ id | label_name }}"}, "'id' has no label names"),
        ({"x": ["a", "b"], "y": ["c"]}, "equally long"),
        ({"x": 3}, "must be a template"),
        ({"x": "a", "shots": 2}, "no template shows them"),
        ({"x": "a", "examples": []}, "shots=4"),
        ({"x": "a", "examples": [], "shots": 1}, "takes a Dataset"),
    ],
)
def test_a_bad_prompt_is_refused_when_built(fields, message):
    with pytest.raises(StreamdsError, match=message):
        numbered(3).prompt(**fields)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("{{ text }}", "row 1 .*'text' is null.*default"),
        ("{{ ['no', 'yes'][label] }}", "row 1 .*-1 is not a position"),
        ("{{ pair.de }}", "row 0 .*de"),
        (lambda row: 1 / (row["label"] + 1), "row 1 .*ZeroDivisionError"),
    ],
)
def test_a_row_that_cannot_be_prompted_is_named(field, message):
    rows = [{"text": "a", "label": 0, "pair": {"en": ""}}, {"text": None, "label": -1, "pair": {"en": ""}}]
    with pytest.raises(StreamdsError, match=message):
        list(sds.from_rows(rows).prompt(input=field))


def test_a_typo_after_a_function_is_found_on_the_first_row():
    with pytest.raises(StreamdsError, match=r"row 0 .*'doubel' is undefined"):
        list(numbered(2).map(lambda row: {"double": 2 * row["id"]}).prompt(input="{{ doubel }}"))


def test_examples_are_distinct_never_the_row_and_drawn_anew_each_epoch():
    stream = sums(20).prompt(input=FEW_SHOT, shots=3)
    epochs = [list(stream.at_epoch(epoch)) for epoch in range(10)]
    for row in (row for rows in epochs for row in rows):
        assert len(set(shown(row)) - {row["q"]}) == 3
    uses = Counter(shot for rows in epochs for row in rows for shot in shown(row))
    assert len(uses) == 20 and max(uses.values()) < 50
    assert all(first != second for first, second in zip(*epochs[:2], strict=True))
    assert stream[7] == epochs[0][7]


def test_a_copy_of_the_row_is_no_example_and_a_shortage_is_counted():
    pool = sds.from_rows([{"q": q, "a": "0"} for q in ["000", "000", "x"]])
    rows, stats = run_counting(sums(1).prompt(input=FEW_SHOT, examples=pool, shots=2))
    assert shown(rows[0]) == ["x"]
    assert stats["rows_with_fewer_shots"] == 1


@pytest.mark.parametrize(("max_length", "shots"), [(30, 4), (29, 3), (18, 2), (12, 1), (11, 0), (6, 0)])
def test_examples_are_left_out_until_the_prompt_fits(max_length, shots):
    prompted = sums(30).prompt(input=FEW_SHOT, shots=4)
    rows, stats = run_counting(prompted.tokenize("bytes", "input", target="a", style="causal", max_length=max_length))
    for row, whole in zip(rows, prompted, strict=True):
        assert shown(row) == shown(whole)[:shots]
        assert row["input_ids"] == [*(row["input"] + row["a"]).encode(), 257]
    assert stats["rows_with_fewer_shots"] == (30 if shots < 4 else 0)
    assert stats["truncated_rows"] == 0


@pytest.mark.parametrize(
    "between",
    [
        lambda rows: rows.select("input").rename({"input": "text"}),
        lambda rows: rows.drop("q").prompt(text="{{ input }}"),
        lambda rows: rows.map(lambda row: {"text": row["input"]}).filter(lambda row: True).shuffle(),
    ],
)
def test_examples_are_left_out_whatever_stands_between_prompt_and_tokenize(between):
    (batch,) = between(sums(9).prompt(input=FEW_SHOT, shots=4)).tokenize("bytes", max_length=12).batch(9)
    assert batch["input_ids"].shape == (9, 11)


def test_examples_are_left_out_of_a_chat_that_a_function_made():
    def chat(row):
        turns = [turn for each in [*row["examples"], row] for turn in (("user", each["q"]), ("assistant", each["a"]))]
        return [{"role": role, "content": content} for role, content in turns]

    stream = sums(9).prompt(messages=chat, shots=5).tokenize("bytes", messages="messages", max_length=80)
    assert {(len(row["messages"]), len(row["input_ids"])) for row in stream} == {(6, 69)}


def test_examples_are_left_out_after_a_mixture_and_in_workers():
    tasks = {"few": sums(40).prompt(input=FEW_SHOT, shots=4), "zero": sums(5).prompt(input="{{ q }}")}
    stream = sds.mix(tasks).tokenize("bytes", "input", max_length=12).batch(9)
    alone, parallel = (
        [
            ids
            for batch in sds.Loader(stream, num_workers=workers, format="numpy")
            for ids in batch["input_ids"].tolist()
        ]
        for workers in (0, 2)
    )
    assert alone == parallel
    assert Counter(ids.index(257) for ids in alone) == {10: 40, 3: 5}
