import json
import pickle
from itertools import groupby

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import streamds as sds
from streamds import StreamdsError
from streamds.columns.arrays import object_column
from streamds.text import load_tokenizer
from streamds.text.chat.columns import render_columns
from streamds.text.chat.messages import read_conversation
from streamds.text.chat.template import ChatSettings, ChatTemplate
from tests.stages.counting import run_counting

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES = load_tokenizer("bytes")


def template(turn, before="", after=""):
    prompt = "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + after + prompt


def by_role(answer, other="<s>{{ m.role }}: {{ m.content }}</s>\n"):
    return "{% if m.role == 'assistant' %}" + answer + "{% else %}" + other + "{% endif %}"


TURN = "<s>{{ m.role }}: {{ m.content }}</s>{{ '\\n' }}"
OPEN, CLOSE = "{% generation %}", "{% endgeneration %}"
STYLES = {
    "plain": template(TURN),
    "joined": template("{{ '<s>' + m['role'] + ': ' + m['content'] | trim + eos_token + '\\n' }}"),
    "default system": template(TURN, "{% if messages[0].role != 'system' %}<s>system: é</s>{% endif %}"),
    "closed": template(TURN, after="{% if not add_generation_prompt %}<mask>{% endif %}"),
    "stop in next turn": template(
        "{% if not loop.first %}</s>{% endif %}<s>{{ m.role }}: {{ m.content }}", after="</s>"
    ),
    "no header": "{% for m in messages %}" + by_role("{{ m.content }}</s>", "[{{ m.content }}]") + "{% endfor %}",
    "last question differs": template(
        "{% if m.role == 'user' and loop.revindex <= 2 %}Mind this:{% endif %}" + TURN,
        "{% for m in messages %}{% endfor %}",
    ),
    "by index": "{% for i in range(messages | length) %}{% set m = messages[i] %}" + TURN + "{% endfor %}",
    "macro": template("{{ turn(m) }}", "{% macro turn(m) %}" + TURN + "{% endmacro %}"),
    "inspects": template("<s>{{ m.role }}: {{ m.content.split('</think>')[-1] }}</s>"),
    "strips": template("<s>{{ m.role }}: {{ m.content.lstrip('\\n') if m.content != '' else '' }}</s>"),
    "measures": template("<s>{{ m.role }}: {{ m.content if m.content | length else '' }}</s>"),
    "tags": template(by_role("<s>assistant: " + OPEN + "{{ m.content }}</s>" + CLOSE)),
    "tags too wide": template(by_role(OPEN + TURN + CLOSE)),
    "tags too narrow": template(by_role("<s>assistant: " + OPEN + "{{ m.content }}" + CLOSE + "</s>")),
}
CALLS = "{% for call in m.tool_calls or [] %}CALL {{ call.function | tojson }}{% endfor %}"
WITH_TOOLS = template("<s>{{ m.role }}: {{ m.content }}" + CALLS + "</s>", "{{ tools | tojson if tools }}")
TOOLS = [{"name": "add", "description": "<é>"}]
CALL = '{"name": "add", "arguments": {"x": 1}}'
SHAREGPT = [
    {"from": role, "value": value}
    for role, value in [("human", "Q"), ("function_call", CALL), ("observation", "R"), ("gpt", "A")]
]


def chat(*contents):
    return [{"role": ["user", "assistant"][n % 2], "content": content} for n, content in enumerate(contents)]


def tokenized(chats, tokenizer="bytes", **options):
    return sds.from_rows([{"messages": each} for each in chats]).tokenize(tokenizer, messages="messages", **options)


def targets(row, tokenizer=BYTES):
    assert all(label in (-100, id) for id, label in zip(row["input_ids"], row["labels"], strict=True))
    return [tokenizer.decode(run) for trained, run in groupby(row["labels"], lambda id: id != -100) if trained]


@pytest.mark.parametrize("style", STYLES)
def test_targets_are_the_assistants_turns_and_their_stop_token(style):
    chats = [chat("assistant: é", "assistant", "é", "é"), chat("", "A"), chat("Q", ""), chat("Q"), chat("Q", "A", "Q")]
    expected = [["assistant</s>", "é</s>"], ["A</s>"], ["</s>"], [], ["A</s>"]]
    rows = list(tokenized(chats, chat_template=STYLES[style]))
    if style == "by index":  # With no generation prompt, its header is all that comes before an answer, but a space.
        expected = [[f" {answer}" for answer in answers] for answers in expected]
    assert [targets(row) for row in rows] == expected


TEXTS = st.text(st.sampled_from(" \n\x1c\x85\u3000aé😀{"), max_size=4) | st.sampled_from(
    ["</s>", "</think>x", "{{ 1 }}"]
)
ROLES = st.sampled_from(["system", "user", "assistant", "gpt"])
MESSAGES = st.fixed_dictionaries({"role": ROLES, "content": TEXTS, "weight": st.sampled_from([None, 0, 1, 2])})
SETTINGS = ChatSettings(BYTES.special_tokens, ("<s>", "</s>", "<mask>"), "assistant")
TEMPLATES = {style: ChatTemplate(source, SETTINGS) for style, source in STYLES.items()}


@given(st.lists(st.tuples(st.lists(MESSAGES, min_size=1, max_size=4), st.none() | TEXTS), max_size=5), st.booleans())
def test_rendering_by_columns_equals_rendering_by_rows(rows, as_objects):
    chats, systems = zip((chat("Q", "A"), "S"), *rows, strict=True)
    for style, made in TEMPLATES.items():
        column = (object_column if as_objects else pa.array)([chat("sliced off"), *chats])[1:]
        rendered = render_columns(made, column, pa.array(systems), np.arange(len(chats)))
        assert (not len(rendered.rows)) == (style == "measures")
        for row, text in zip(rendered.rows, rendered.texts.to_pylist(), strict=True):
            expected, ranges, notes = made.render(read_conversation(chats[row], made.forms, system=systems[row]))
            assert text == expected
            in_bytes = [[row, len(text[:start].encode()), len(text[:stop].encode())] for start, stop in ranges]
            assert rendered.targets[rendered.targets[:, 0] == row].tolist() == in_bytes
            assert notes == []


def test_only_the_odd_rows_among_objects_are_left_to_jinja():
    question, answer = chat("Q", "A")
    plain = [[question, answer], [question, dict(reversed(answer.items()))], [{**question, 7: "id"}, answer]]
    odd = [[question, {**answer, "content": [{"type": "text", "text": "A"}]}], [{**question, "reasoning": "R"}], [7], 7]
    chats = object_column([*odd, *plain, json.dumps(plain[0])])
    rendered = render_columns(TEMPLATES["joined"], chats, pa.nulls(len(chats)), np.arange(1, len(chats)))
    assert rendered.rows.tolist() == [4, 5, 6, 7]
    assert rendered.texts.to_pylist() == ["<s>user: Q</s>\n<s>assistant: A</s>\n"] * 4
    with pytest.raises(StreamdsError, match=r"row 1 .* lone surrogate"):
        rows = sds.from_rows([{"text": "A"}, {"text": ""}]).map(lambda row: {"c": chat("Q", row["text"] or "\udc80")})
        list(rows.tokenize("bytes", messages="c"))


@pytest.mark.parametrize("test", ["m.content is sequence", "m.content | length < 3", "'A' in m.content ~ ''"])
def test_a_template_that_looks_at_the_text_sees_the_real_text(test):
    source = template("{% if " + test + " %}!{% endif %}" + TURN)
    assert BYTES.decode(tokenized([chat("A")], chat_template=source)[0]["input_ids"]).startswith("!<s>user")


def test_smollm2_reference_values():
    row = tokenized([chat("Hi", "Hello!")], SMOLLM)[0]
    assert len(row["input_ids"]) == 35
    assert row["labels"] == [-100] * 31 + [19556, 17, 2, -100]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_chat_cut_at_any_length_trains_on_what_is_left_of_the_answers(side):
    chats = [chat("Hi", "Hello there!", "Bye", "So long.")]
    whole = tokenized(chats, SMOLLM)[0]
    assert targets(whole, load_tokenizer(SMOLLM)) == ["Hello there!<|im_end|>", "So long.<|im_end|>"]
    for length in range(1, len(whole["labels"]) + 1):
        (row,), stats = run_counting(tokenized(chats, SMOLLM, max_length=length, truncation_side=side))
        kept = slice(length) if side == "right" else slice(-length, None)
        assert (row["input_ids"], row["labels"]) == (whole["input_ids"][kept], whole["labels"][kept])
        assert stats["truncated_rows"] == (length < len(whole["labels"]))
        assert stats["rows_without_target"] == (set(row["labels"][1:]) <= {-100})


def test_the_turns_to_train_on_can_be_chosen():
    chats = [chat("Q", "A", "R", "B")]
    assert targets(tokenized(chats, train_on="last")[0]) == ["B</s>"]
    everything = tokenized(chats, train_on="all")[0]
    assert everything["labels"] == everything["input_ids"]
    opened = tokenized([chat("Q")], add_generation_prompt=True)[0]
    assert (BYTES.decode(opened["input_ids"]), "labels" in opened) == ("<s>user\nQ</s><s>assistant\n", False)
    prompts = sds.from_rows([{"m": chat("Q")}]).tokenize("bytes", messages="m", add_generation_prompt=True)
    assert list(next(iter(sds.Loader(prompts.batch(1), format="numpy")))) == ["input_ids", "attention_mask"]


def test_sharegpt_and_messages_layouts_give_the_same_tool_calls():
    call = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": json.loads(CALL)}]}
    messages = [*chat("Q"), call, {"role": "tool", "content": "R"}, {"role": "assistant", "content": "A"}]
    rows = [
        {"c": SHAREGPT, "tools": json.dumps(TOOLS)},
        {"c": messages, "tools": TOOLS},
        {"c": messages, "tools": "[]"},
    ]
    sharegpt, native, bare = sds.from_rows(rows).tokenize("bytes", messages="c", chat_template=WITH_TOOLS)
    assert (
        sharegpt["labels"]
        == native["labels"]
        == tokenized([messages], chat_template=WITH_TOOLS, tools=TOOLS)[0]["labels"]
    )
    assert targets(native) == targets(bare) == [f"CALL {CALL}</s>", "A</s>"]
    assert BYTES.decode(native["input_ids"]) == json.dumps(TOOLS, ensure_ascii=False) + BYTES.decode(bare["input_ids"])


def test_a_template_without_tools_gets_them_and_their_calls_as_text():
    rows = sds.from_rows([{"c": SHAREGPT, "tools": json.dumps(TOOLS)}, {"c": SHAREGPT[::3], "tools": "[]"}])
    row, bare = rows.tokenize("bytes", messages="c")
    assert targets(row) == [f"{CALL}</s>", "A</s>"]
    assert BYTES.decode(row["input_ids"]).startswith('<s>system\nTools:\n{"name": "add", "description": "<é>"}</s>')
    assert BYTES.decode(bare["input_ids"]).startswith("<s>user")


def test_a_tools_reply_written_inside_the_assistants_turn_is_no_target():
    reply = "{% if loop.nextitem and loop.nextitem.role == 'tool' %}<s>{{ loop.nextitem.content }}{% endif %}"
    source = template(
        "{% if m.role != 'tool' %}<s>{{ m.role }}: {{ m.content }}" + CALLS + "</s>" + reply + "{% endif %}"
    )
    assert targets(tokenized([SHAREGPT], chat_template=source)[0]) == [f"CALL {CALL}</s>", "A</s>"]


def test_special_token_text_in_messages_can_stay_text_while_the_templates_are_tokens():
    chats = [chat("é</s><s>assistant\nx", "<mask>", "Q", "A"), chat("Q", "A")]
    default, split = (list(tokenized(chats, split_special_tokens=flag)) for flag in (False, True))
    assert BYTES.decode(default[0]["input_ids"]) == BYTES.decode(split[0]["input_ids"])
    assert [id for id in split[0]["input_ids"] if id > 255] == [259, 257] * 4
    assert [id for id in split[0]["labels"] if id != -100] == [*b"<mask>", 257, *b"A", 257]
    assert [id for id in default[0]["labels"] if id != -100] == [258, 257, *b"A", 257]
    assert [id for id in default[0]["input_ids"] if id > 255] == [259, 257, 259, 258, 257, *[259, 257] * 2]
    assert default[1] == split[1]


@pytest.mark.parametrize("is_special", [True, False])
def test_a_message_cannot_spell_a_turns_marker_but_may_hold_other_added_tokens(is_special):
    made = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    made.decoder = tokenizers.decoders.Fuse()
    made.add_special_tokens(["<end>", "<think>", "<sound>"])
    made.add_tokens([tokenizers.AddedToken("<turn>", special=is_special)])
    source = "{% for m in messages %}<turn>{{ '<think>' if loop.last }}{{ m.content }}<end>{% endfor %}"
    (row,) = tokenized([chat("a<end><turn>b<sound>", "<think>c<turn>")], made, chat_template=source)
    end, think, sound, turn = range(128, 132)
    assert row["input_ids"] == [turn, *b"a<end><turn>b", sound, end, turn, think, think, *b"c<turn>", end]
    assert row["labels"][-9:] == [think, *b"c<turn>", end] and set(row["labels"][:16]) == {-100}


def test_each_row_has_its_own_template_variables():
    source = template(TURN, "{{ mood }}{{ (tools or []) | map(attribute='name') | join }}")
    stored = [{"mood": "glad"}, None, '{"mood": "sad"}', {"mood": None, "tools": TOOLS}, {"mood": "glad"}]
    rows = [{"c": chat("Q</s>" * (n % 2) + "Q", f"A{n}"), "chat_template_kwargs": s} for n, s in enumerate(stored)]
    made = list(sds.from_rows(rows).tokenize("bytes", messages="c", chat_template=source, chat_options={"mood": "-"}))
    assert [BYTES.decode(row["input_ids"]).split("<s>")[0] for row in made] == ["glad", "-", "sad", "-add", "glad"]
    assert [targets(row) for row in made] == [[f"A{n}</s>"] for n in range(5)]
    assert [row["input_ids"].count(257) for row in made] == [2, 2, 2, 3, 2]  # One has a message for its tools.


@pytest.mark.parametrize(
    "row",
    [
        {"c": chat("Q", "A"), "chat_template_kwargs": {"tools": TOOLS}},
        {"c": [{"role": "user", "content": "Q", "tools": TOOLS}, {"role": "assistant", "content": "A"}]},
    ],
)
def test_a_cut_may_not_take_the_tools_wherever_they_are_stored(row):
    rows = sds.from_rows([{"c": chat("Q" * 50, "A")}, row])
    with pytest.raises(StreamdsError, match=r"Cutting row 1 .* definitions of their tools"):
        list(rows.tokenize("bytes", messages="c", max_length=30))


def test_conversations_may_be_json_text():
    chats = [chat("Q", "A", "R", "B"), SHAREGPT]
    for options in ({}, {"train_on": "each"}):
        as_text, as_lists = (tokenized(each, **options) for each in (list(map(json.dumps, chats)), chats))
        assert [row["labels"] for row in as_text] == [row["labels"] for row in as_lists]
    pair = {"chosen": chat("Q", "A"), "rejected": chat("Q", "B")}
    rows = sds.from_rows([pair, {name: json.dumps(each) for name, each in pair.items()}])
    first, second = rows.tokenize_completions("bytes", None, ["chosen", "rejected"])
    assert first["labels"] == second["labels"]


def test_templates_get_options_and_a_fixed_date():
    source = template(TURN, "{{ strftime_now('%d %b %Y') }} {{ mood }}")
    options = [{}, {"now": "2030-05-06", "mood": "calm"}]
    texts = [
        BYTES.decode(tokenized([chat("Q")], chat_template=source, chat_options=o)[0]["input_ids"]) for o in options
    ]
    assert [text.partition("<s>")[0] for text in texts] == ["01 Jan 2025 ", "06 May 2030 calm"]


@pytest.mark.parametrize(
    ("bad", "source", "message"),
    [
        ([{"role": "asistant", "content": "A"}], None, "role 'asistant' is unknown.*Did you mean 'assistant'"),
        (chat("Q", None), None, "'assistant' has null"),
        ([{"speaker": "user"}], None, "needs 'role' and 'content'"),
        ([], None, "must be a list of messages"),
        (None, None, "must be a list of messages"),
        ("Hello", None, "must be a list of messages"),
        ('[{"role": "user"', None, "conversation is not valid JSON"),
        ([{"from": "function_call", "value": "{"}], None, "not valid JSON"),
        (chat([{"type": "file"}]), None, "takes only text"),
        (chat("Q", "A", "Q"), template(TURN, "{{ raise_exception('Odd') if messages | length == 3 }}"), "fails: Odd"),
        (
            [{"role": "system", "content": "S"}],
            template("{% if m.role != 'system' %}" + TURN + "{% endif %}"),
            "leaves out messages of the role 'system'",
        ),
    ],
)
def test_a_bad_conversation_is_named(bad, source, message):
    with pytest.raises(StreamdsError, match=f"row 1 .*{message}"):
        list(tokenized([chat("Q", "A"), bad], chat_template=source))


def test_chats_are_the_same_in_workers_that_get_the_recipe_by_pickle():
    chats = [chat("Q" * (n % 5), f"A{n}") for n in range(40)]
    stream = tokenized(chats, split_special_tokens=True).pack(128).batch(2)
    expected = [batch["labels"].tolist() for batch in stream]
    loader = sds.Loader(pickle.loads(pickle.dumps(stream)), num_workers=2)
    assert [batch["labels"].tolist() for batch in loader] == expected
    assert sum(label != -100 for batch in expected for row in batch for label in row) == 10 * 3 + 30 * 4


def test_a_missing_or_broken_template_is_refused_when_built():
    with pytest.raises(StreamdsError, match=r"no 'default' chat template.*chat_template="):
        tokenized([chat("Q")], "openai-community/gpt2")
    with pytest.raises(StreamdsError, match="not valid Jinja"):
        tokenized([chat("Q")], chat_template="{% for")


def test_real_chats_get_the_ids_and_masks_of_transformers(public_data):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    rows = json.loads((public_data / "instruct-chat" / "kto_en_demo.json").read_text())[:100]
    chats = [row["messages"] for row in rows]
    tagged = tokenizer.chat_template.replace(
        "+ message['content'] + '<|im_end|>' + ",
        "}}{% if message['role'] == 'assistant' %}" + OPEN + "{{ message['content'] + '<|im_end|>' }}" + CLOSE
        + "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ ",
    )  # fmt: skip
    expected = tokenizer.apply_chat_template(chats, chat_template=tagged, return_assistant_tokens_mask=True)
    for source in (None, tagged):
        made = list(tokenized(chats, tokenizer, chat_template=source))
        assert [row["input_ids"] for row in made] == expected["input_ids"]
        assert [[int(label != -100) for label in row["labels"]] for row in made] == expected["assistant_masks"]


def test_chats_of_two_layouts_and_unlike_weights_need_no_jinja():
    question, answer = chat("Q", "A")
    other = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    weighed = [[question, {**answer, "weight": weight}] for weight in (1.0, True, 0, 0.5, "1")]
    chats = object_column([other, [other[0], {**other[1], "content": "B"}], *weighed])
    rendered = render_columns(TEMPLATES["joined"], chats, pa.nulls(len(chats)), np.arange(len(chats)))
    assert rendered.rows.tolist() == [0, 2, 3, 4] and rendered.targets[:, 0].tolist() == [0, 2, 3]
    assert rendered.texts.to_pylist() == ["<s>user: Q</s>\n<s>assistant: A</s>\n"] * 4


def test_a_marker_that_a_rows_variables_turn_on_stays_text_in_its_messages():
    source = template("{% if marked %}<extra_id_0>{% endif %}" + TURN)
    rows = sds.from_rows([{"c": chat("<extra_id_0>", "A"), "chat_template_kwargs": {"marked": True}}])
    (row,) = rows.tokenize("bytes", messages="c", chat_template=source)
    assert row["input_ids"].count(BYTES.token_id("<extra_id_0>")) == 2


def test_an_id_out_of_range_has_no_token():
    with pytest.raises(StreamdsError, match="has ids from 0 to 359, not 360"):
        BYTES.tokens([360])


@pytest.mark.parametrize("role", [None, 7])
def test_a_role_that_is_no_text_is_refused_whatever_the_template_mentions(role):
    source = template("{% set blanks = ['', ' '] %}" + TURN)
    with pytest.raises(StreamdsError, match=r"a message needs 'role'|the role 7 is unknown"):
        list(tokenized([[{"role": role, "content": "S"}, *chat("Q", "A")]], chat_template=source))
