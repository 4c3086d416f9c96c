"""However a conversation is stored, it reaches a template in the form that the template takes."""

import json
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamds as sds
from tests.stages.counting import run_counting
from tests.stages.test_chat import BYTES, CLOSE, OPEN, TURN, by_role, chat, targets, template

QUESTION, ANSWER = chat("Q", "A")
FUNCTION = {"name": "add", "arguments": {"x": "é"}}


def run(messages, source=None, columns=None, **options):
    """The text, the runs of targets, and the counts that are not 0."""
    rows = sds.from_rows([{"messages": messages, **(columns or {})}])
    (row,), stats = run_counting(rows.tokenize("bytes", messages="messages", chat_template=source, **options))
    counts = {
        name: count for name, count in stats.items() if name.startswith(("unshown", "answers", "tool_", "rows_with"))
    }
    return BYTES.decode(row["input_ids"]), targets(row), {name: count for name, count in counts.items() if count}


def with_calls(each):
    calls = "{% for c in m.tool_calls or [] %}" + each + "{% endfor %}"
    return template("<s>{{ m.role }}: {{ m.content }}" + calls + "</s>")


def calling(**keys):
    return [QUESTION, {"role": "assistant", "content": None, **keys}]


def nested(**function):
    return [{"type": "function", "function": FUNCTION | function}]


WANTS_OBJECT = with_calls("{{ c.function.name }} {{ c.function.arguments | tojson }}")
WANTS_TEXT = with_calls("{{ c.function.name + ' ' + c.function.arguments }}")
PRINTS = with_calls("{{ c.function.name }} {{ c.function.arguments }}")
WANTS_BARE = with_calls("{{ c.name + ' ' }}{{ c.arguments | tojson }}")
AS_TEXT = json.dumps(FUNCTION["arguments"], ensure_ascii=False)


@pytest.mark.parametrize("source", [WANTS_OBJECT, WANTS_TEXT, PRINTS, WANTS_BARE])
@pytest.mark.parametrize(
    "keys",
    [
        {"tool_calls": nested()},
        {"tool_calls": nested(arguments=AS_TEXT)},
        {"tool_calls": nested(arguments=json.dumps(AS_TEXT))},
        {"tool_calls": json.dumps([FUNCTION])},
        {"tool_calls": [{"name": "add", "parameters": {"x": "é"}}]},
        {"tool_calls": [{"name": "add", "args": {"x": "é"}, "type": "tool_call"}]},
        {"tool_calls": [{"name": "add", "input": {"x": "é"}}]},
        {"content": [{"type": "tool_use", "id": "t", "name": "add", "input": {"x": "é"}}]},
        {"function_call": FUNCTION | {"arguments": AS_TEXT}, "tool_calls": None},
        {"content": [{"type": "tool_call", "value": json.dumps(FUNCTION)}]},
    ],
)
def test_a_call_is_written_alike_however_it_is_stored(source, keys):
    assert run(calling(**keys), source)[1:] == (['add {"x": "é"}</s>'], {})


def test_arguments_that_are_not_json_are_refused():
    broken = calling(tool_calls=nested(arguments="{x"))
    with pytest.raises(sds.StreamdsError, match=r"row 0 .*arguments of 'add' is not valid JSON"):
        run(broken, WANTS_OBJECT)
    assert run(calling(tool_calls=nested(arguments="")), WANTS_OBJECT)[1] == ["add {}</s>"]


@pytest.mark.parametrize("result", [{"role": "function", "content": "[1]"}, {"role": "tool", "content": [1]}])
def test_a_result_may_have_the_older_role_or_be_data(result):
    assert "<s>tool: [1]</s>" in run([*calling(function_call=FUNCTION), result, ANSWER], WANTS_OBJECT)[0]


@pytest.mark.parametrize("data", [[], 42, [{"text": "Hi", "likes": 7}], [{"type": "hotel", "text": "Ritz"}]])
def test_a_result_that_only_looks_like_parts_keeps_all_its_fields(data):
    messages = [*calling(function_call=FUNCTION), {"role": "tool", "content": data}, ANSWER]
    assert f"<s>tool: {json.dumps(data)}</s>" in run(messages, WANTS_OBJECT)[0]


def test_arguments_under_an_unknown_name_are_not_taken_for_missing():
    with pytest.raises(sds.StreamdsError, match=r"row 0 .*has 'kwargs' but no 'arguments'"):
        run(calling(tool_calls=[{"name": "add", "kwargs": {"x": 1}}]), WANTS_OBJECT)


def test_a_call_gets_no_layout_that_the_template_prints_as_python_does():
    source = with_calls("{{ c.function | tojson if c.function else c }}")
    assert run(calling(function_call=FUNCTION), source)[1] == [json.dumps(FUNCTION, ensure_ascii=False) + "</s>"]


def test_an_option_that_is_no_variable_is_refused():
    with pytest.raises(sds.StreamdsError, match="'tools' is no variable"):
        run(chat("Q", "A"), chat_options={"tools": [{"name": "add"}]})


def test_results_among_a_users_parts_become_messages():
    results = [{"type": "tool_result", "content": each} for each in ("1", [{"type": "text", "text": "2"}])]
    following = {"role": "user", "content": [*results, {"type": "text", "text": "Well?"}]}
    text, trained, _ = run([*calling(function_call=FUNCTION), following, ANSWER], WANTS_OBJECT)
    assert "<s>tool: 1</s><s>tool: 2</s><s>user: Well?</s>" in text
    assert trained == ['add {"x": "é"}</s>', "A</s>"]


def test_nulls_that_parquet_fills_in_are_left_out_and_the_datas_own_are_kept(tmp_path):
    def row(name, arguments):
        schema = {"properties": {key: {"type": "any"} for key in arguments}, "required": list(arguments)}
        call = calling(tool_calls=nested(name=name, arguments=arguments))
        return {"messages": call, "tools": [{"name": name, "input_schema": schema}]}

    rows = [row("a", {"x": 1, "own": None}), row("b", {"y": {"z": 2}}), row("c", {"y": {"w": 3}, "own": 4})]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "calls.parquet")
    source = "{% for t in tools or [] %}{{ t.name }}{{ t.parameters.properties | sort }}{% endfor %}" + WANTS_OBJECT
    made = list(sds.open(tmp_path / "calls.parquet").tokenize("bytes", messages="messages", chat_template=source))
    assert [json.loads(targets(row)[0][2:-4]) for row in made] == [
        row["messages"][1]["tool_calls"][0]["function"]["arguments"] for row in rows
    ]
    assert BYTES.decode(made[1]["input_ids"]).startswith("b['y']<s>")
    assert run(calling(tool_calls=nested(arguments='{"x": null}')), WANTS_OBJECT)[1] == ['add {"x": null}</s>']


def test_a_call_of_a_tool_that_the_row_does_not_define_is_refused():
    messages, tools = calling(tool_calls=nested()), {"tools": [{"name": "address"}]}
    with pytest.raises(sds.StreamdsError, match=r"row 0 .*calls 'add', which is not among its tools"):
        run(messages, WANTS_OBJECT, tools)
    assert run([{"role": "system", "content": "You also have add(x)."}, *messages], WANTS_OBJECT, tools)[1]
    assert '{"name": "add"}' in run([{**QUESTION, "tools": [{"name": "add"}]}, messages[1]], WANTS_OBJECT)[0]


def test_tools_get_the_layout_that_the_template_takes():
    source = template(TURN, "{% for tool in tools %}{{ tool.function.name }};{% endfor %}")
    assert run(chat("Q", "A"), source, {"functions": [{"name": "add"}]})[0].startswith("add;")


@pytest.mark.parametrize("key", ["weight", "loss_weight", "loss", "loss_mask", "trainable", "train"])
@pytest.mark.parametrize("source", [None, template(by_role("<s>assistant: " + OPEN + "{{ m.content }}</s>" + CLOSE))])
def test_an_answer_of_weight_zero_is_not_trained(key, source):
    messages = [QUESTION, {**ANSWER, "content": "No", key: 0.0}, {**QUESTION, key: 0.0}, {**ANSWER, key: 1.0}]
    assert run([{**each, key: each is not messages[1]} for each in messages], source)[1] == ["A</s>"]
    assert run(messages, source)[1:] == (["A</s>"], {})
    assert run(messages[:2], source, train_on="last")[1] == []
    text, everything, _ = run(messages, source, train_on="all")
    assert everything == text.split("No</s>")
    for odd in (0.5, "0"):
        with pytest.raises(sds.StreamdsError, match="weight of an answer must be 0 or 1"):
            run([QUESTION, {**ANSWER, key: odd}], source)


def test_a_system_column_opens_the_conversation():
    system = {"role": "system", "content": "S"}
    with_it, without = run([system, QUESTION, ANSWER]), run([QUESTION, ANSWER])
    assert run(chat("Q", "A"), columns={"system": "S"}) == with_it
    assert run(chat("Q", "A"), columns={"meta": {"persona": "S"}}, system="meta.persona") == with_it
    assert run([system, QUESTION, ANSWER], columns={"system": "S"}) == with_it
    assert run([system, QUESTION, ANSWER], columns={"system": "T"}) == (*with_it[:2], {"unshown_system_prompts": 1})
    assert run(chat("Q", "A"), columns={"system": None}) == run(chat("Q", "A"), columns={"system": ""}) == without
    assert run(chat("Q", "A"), columns={"system": 7}, system=False) == without
    refuses = template("{{ raise_exception('No system') if m.role == 'system' }}" + TURN)
    assert run(chat("Q", "A"), refuses, {"system": "S"})[0].startswith("<s>user: S\n\nQ</s>")
    with pytest.raises(sds.StreamdsError, match="system= names a column"):
        run(chat("Q", "A"), system="Be kind.")


def test_a_system_column_reaches_a_template_that_writes_it_only_before_a_last_question():
    source = template(
        "{% if m.role != 'system' or (loop.first and messages[-1].role == 'user') %}" + TURN + "{% endif %}"
    )
    with pytest.raises(sds.StreamdsError, match="leaves out a question, a system prompt"):
        run(chat("Q", "A"), source, {"system": "S"})
    assert run(chat("Q", "A", "R"), source, {"system": "S"})[0].startswith("<s>system: S")


def test_a_system_column_is_read_although_the_batch_does_not_hold_it():
    rows = sds.from_rows([{"messages": chat("Q", "A"), "system": system} for system in ("S", None)])
    (batch,) = rows.tokenize("bytes", messages="messages").batch(2)
    assert [BYTES.decode(ids)[:9] for ids in batch["input_ids"]] == ["<s>system", "<s>user\nQ"]


PARTS = template("<s>{{ m.role }}: {% for p in m.content %}{{ p.text if p.type == 'text' }}{% endfor %}</s>")
SPELLS_LISTS = template("<s>{{ m.role }}: {{ m.content }}{{ m.text or '' }}</s>")


@pytest.mark.parametrize("source", [PARTS, SPELLS_LISTS])
@pytest.mark.parametrize("content", ["AB", [{"type": "text", "text": "A"}, {"type": "text", "value": "B"}]])
def test_content_may_be_text_or_parts_for_any_template(source, content):
    assert run(chat(content, content), source) == ("<s>user: AB</s><s>assistant: AB</s>", ["AB</s>"], {})


@pytest.mark.parametrize("taken", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize(
    "keys",
    [
        {"thinking": "R"},
        {"reasoning": "R", "reasoning_content": "R"},
        {"content": [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]},
    ],
)
def test_reasoning_has_three_names(taken, keys):
    source = template("<s>{{ m.role }}: {{ m." + taken + " or '' }}|{{ m.content }}</s>")
    assert run([QUESTION, ANSWER | keys], source)[1:] == (["R|A</s>"], {})


@pytest.mark.parametrize(
    ("messages", "source", "count"),
    [
        # The same text stands elsewhere, so a search for it would find nothing amiss.
        (
            [{"role": "system", "content": "Q"}, QUESTION, ANSWER],
            template("{% if m.role != 'system' or loop.last %}" + TURN + "{% endif %}"),
            "a system prompt",
        ),
        (chat("Q", "<think>A</think>A"), template("{{ m.content.split('</think>')[-1] }}</s>"), "unshown_reasoning"),
        ([QUESTION, {**ANSWER, "reasoning": "A"}], None, "unshown_reasoning"),
        (chat("Q", "A" * 99), template("<s>{{ m.role }}: {{ m.content[:50] }}</s>"), "unshown_texts"),
        (calling(tool_calls=nested() * 2), with_calls("{{ c.function | tojson if loop.first }}"), "a tool call"),
        (calling(tool_calls=nested(arguments={"x": 1})), with_calls("{{ c.function.name }}"), "a tool call"),
        (calling(tool_calls=nested()), with_calls("{{ c.function.name }}"), "a tool call"),
        (chat([{"type": "file"}, {"type": "text", "text": "Q"}], "A"), PARTS, "type 'file'"),
        (
            chat("Q", "A"),
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
            "no stop token",
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused_or_counted(messages, source, count, caplog):
    if not count.startswith("unshown"):
        with pytest.raises(sds.StreamdsError, match=f"row 0 .*{count}"):
            run(messages, source)
        return
    with caplog.at_level(logging.INFO, "streamds"):
        assert run(messages, source)[2] == {count: 1}
    assert caplog.text.count(f"counts this as {count}") == 1


def test_a_template_that_acts_otherwise_on_marked_text_still_gives_its_own_text_and_targets():
    source = template("<s>{{ m.role }}: {{ m.content | capitalize }}{{ '!' if m.content.endswith('no') }}</s>")
    text, trained, counts = run(chat("say no", "no", "again", "fine"), source)
    assert text == "<s>user: Say no!</s><s>assistant: No!</s><s>user: Again</s><s>assistant: Fine</s>"
    assert (trained, counts) == (["No!</s>", "Fine</s>"], {})


def test_generation_tags_that_leave_out_a_call_do_not_keep_it_from_the_loss():
    call = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    source = template(by_role("<s>assistant: " + call + OPEN + "{{ m.content }}</s>" + CLOSE))
    (trained,) = run(calling(tool_calls=nested()), source)[1]
    assert trained == json.dumps(FUNCTION, ensure_ascii=False) + "</s>"


def test_each_answer_gets_a_row_and_the_rest_is_counted():
    messages = [*chat("Q", "A", "R"), {**ANSWER, "weight": 0}, *chat("S", "B", "T")]
    stream = sds.from_rows([{"c": {"turns": messages}}]).tokenize("bytes", messages="c.turns", train_on="each")
    rows, stats = run_counting(stream)
    assert [targets(row) for row in rows] == [["A</s>"], ["B</s>"]]
    assert stats["messages_after_last_answer"] == 1
    assert "B" in str(stream.preview(2))
