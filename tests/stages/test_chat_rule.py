"""Every piece of a conversation reaches the model, and is a target if the assistant wrote it, or is refused or counted.

The check shares nothing with the code under test: each piece is a word of its own, which is sought in the decoded ids
and labels. It runs on every template that the installed TRL ships.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

import streamds as sds
from streamds.text import load_tokenizer
from streamds.text.chat.messages import read_conversation
from streamds.text.chat.template import ChatSettings, ChatTemplate

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}

# A word is a kind, such as "ANSWER", and the number of the thing that it is part of.
WORD = re.compile(r"(SYSTEM|QUESTION|ANSWER|MUTED|THOUGHT|CALL|VALUE|RESULT)(\d+)")
TRAINED = ("ANSWER", "THOUGHT", "CALL", "VALUE")
COUNTS = {"THOUGHT": "unshown_reasoning", "ANSWER": "unshown_texts", "MUTED": "unshown_texts"}


def user(n):
    return {"role": "user", "content": f"QUESTION{n} é?"}


def answer(n, **more):
    return {"role": "assistant", "content": f"ANSWER{n}.", **more}


def calls(*numbers, as_text=False, **more):
    def call(n):
        arguments = {"city": f"VALUE{n}", "days": 2}
        function = {"name": f"CALL{n}", "arguments": json.dumps(arguments) if as_text else arguments}
        return {"id": f"id{n:07}", "type": "function", "function": function}

    return {"role": "assistant", "content": "", "tool_calls": list(map(call, numbers)), **more}


def result(n):
    return {"role": "tool", "content": f"RESULT{n}", "tool_call_id": f"id{n:07}"}


def in_parts(message):
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


SYSTEM = {"role": "system", "content": "SYSTEM1"}
THINKING = "<think>\nTHOUGHT{0}\n</think>\n\nANSWER{0}."
GEMMA_CALL = '<|tool_call>call:CALL1{city:<|"|>VALUE1<|"|>,days:2}<tool_call|><|tool_response>'
CHATS = {
    "turns": [user(1), answer(1), user(2), answer(2)],
    "system": [SYSTEM, user(1), answer(1), user(2), answer(2)],
    "weights": [user(1), answer(1, content="MUTED1", weight=0), user(2), answer(2, weight=1)],
    "parts": list(map(in_parts, [user(1), answer(1)])),
    "reasoning": [user(1), answer(1, reasoning_content="THOUGHT1"), user(2), answer(2, thinking="THOUGHT2")],
    "inline reasoning": [
        user(1),
        answer(1, content=THINKING.format(1)),
        user(2),
        answer(2, content=THINKING.format(2)),
    ],
    "call": [user(1), calls(1), result(1), answer(1), user(2), calls(2)],
    "call as text": [user(1), calls(1, as_text=True), result(1), answer(1), user(2), calls(2, as_text=True)],
    "parallel calls": [SYSTEM, user(1), calls(1, 2), result(1), result(2), answer(1)],
    "text beside a call": [user(1), calls(1, content="ANSWER1."), result(1), answer(2)],
    "reasoned calls": [
        *(user(1), calls(1, reasoning="THOUGHT1"), result(1), answer(1, reasoning="THOUGHT2")),
        *(user(2), calls(2, reasoning="THOUGHT3"), result(2), answer(2, reasoning="THOUGHT4")),
    ],
}


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte, and a special one for each marker that any of the templates ends a turn with."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made.model = tokenizers.models.BPE({character: id for id, character in enumerate(alphabet)}, [])
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    markers = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|</assistant>", "".join(SOURCES.values()))
    made.add_special_tokens(["<s>", "</s>", *sorted(set(markers))])
    return load_tokenizer(made)


def run(tokenizer, source, chats, **options):
    """By chat, the text of its rows and the runs of targets in them; and the stats."""
    rows = sds.from_rows([{"messages": messages, "chat": n} for n, messages in enumerate(chats)])
    stream = rows.tokenize(tokenizer, messages="messages", chat_template=source, **options)
    loader = sds.Loader(stream.batch(99, collate=list))
    texts, runs = [""] * len(chats), [[] for _ in chats]
    for row in (row for batch in loader for row in batch):
        texts[row["chat"]] += tokenizer.decode(row["input_ids"])
        runs[row["chat"]] += [list(ids) for is_target, ids in groupby(row["labels"], lambda id: id >= 0) if is_target]
    return texts, runs, loader.stats


def by_transformers(source, messages):
    """None if the template fails in each form that a user of transformers could try."""
    hook = lambda value: {**value, "arguments": {"city": "Oslo"}} if "arguments" in value else value  # noqa: E731
    for form in (messages, list(map(in_parts, messages)), json.loads(json.dumps(messages), object_hook=hook)):
        with suppress(Exception):
            return render_jinja_template([form], chat_template=source, bos_token="<s>", eos_token="</s>")[0][0]
    return None


def problems(tokenizer, source, chats, **options):
    try:
        texts, runs, stats = run(tokenizer, source, chats, **options)
    except sds.StreamdsError as error:
        # A template may have no form for a conversation, and the user is then told. The others must still pass.
        refused = int(re.search(r"row (\d+)", str(error))[1])
        text = by_transformers(source, chats[refused])
        words = (word[0] for word in WORD.finditer(json.dumps(chats[refused])) if word[1] not in COUNTS)
        is_formless = re.search("leaves out messages of the role|no stop token", str(error))
        is_expected = is_formless and ("role" in is_formless[0] or chats[refused] == CHATS["text beside a call"])
        if not is_expected and text and all(word in text for word in words):
            raise
        if others := chats[:refused] + chats[refused + 1 :]:
            yield from problems(tokenizer, source, others, **options)
        return
    missing = set()
    for number, (messages, text) in enumerate(zip(chats, texts, strict=True)):
        trained = " ".join(map(tokenizer.decode, runs[number]))
        for word in WORD.finditer(json.dumps(messages)):
            if word[0] not in text:
                missing.add((COUNTS.get(word[1], "nothing that may be lost"), number, word[2]))
            elif (word[0] in trained) != (word[1] in TRAINED):
                yield f"{word[0]} is wrongly {'trained' if word[0] in trained else 'not trained'}: {trained!r}"
        if '\\"' in text or "{'" in text or '{{"' in text:
            yield f"a value is encoded twice, or spelled as in Python: {text!r}"
    counted = {name: count for name, count in stats.items() if name.startswith("unshown_") and count}
    if counted != Counter(name for name, *_ in missing):
        yield f"{counted} is counted, but {missing} is missing"
    unstopped = [tokenizer.decode(ids) for chat in runs for ids in chat if ids[-1] not in tokenizer.special_ids]
    if unstopped:
        yield f"{unstopped} have no stop token"


@pytest.mark.parametrize("name", SOURCES)
def test_every_piece_is_shown_and_rightly_trained_or_is_counted(tokenizer, name):
    assert list(problems(tokenizer, SOURCES[name], list(CHATS.values()))) == []
    assert list(problems(tokenizer, SOURCES[name], [CHATS["reasoning"]], train_on="each")) == []


@pytest.mark.parametrize("first", [0, 1])
def test_an_answer_of_weight_zero_is_left_out_of_tags_that_it_shares(first):
    """``assistant_only_loss`` goes by the tags, and this template joins answers that follow each other."""
    settings = ChatSettings({"bos_token": "<s>", "eos_token": "</s>"}, ("<s>", "</s>"), "tags")
    template = ChatTemplate(SOURCES["mistral_medium_3_5_training"], settings)
    messages = [user(1), answer(0, weight=first), answer(1, weight=1 - first)]
    text, targets, _ = template.render(read_conversation(messages, template.forms))
    assert re.findall(r"ANSWER\d", "".join(text[start:stop] for start, stop in targets)) == [f"ANSWER{1 - first}"]


def test_the_check_finds_a_wrong_loss(tokenizer):
    found = list(problems(tokenizer, SOURCES["qwen3"], [CHATS["turns"]], train_on="last"))
    assert [problem.partition(":")[0] for problem in found] == ["ANSWER1 is wrongly not trained"]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss", "gemma4"])
def test_each_turn_can_be_trained_with_its_own_reasoning(tokenizer, name):
    chat = CHATS["reasoned calls"]
    thoughts = ["THOUGHT1", "THOUGHT3"] if name == "gemma4" else [f"THOUGHT{n}" for n in range(1, 5)]
    for train_on in ("assistant", "each"):
        _, (runs,), _ = run(tokenizer, SOURCES[name], [chat], train_on=train_on)
        trained = re.findall(r"THOUGHT\d", " ".join(map(tokenizer.decode, runs)))
        assert (trained == thoughts) == (train_on == "each")


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("glm4moe", "turns", ["\n<think></think>\nANSWER1.<|user|>", "\n<think></think>\nANSWER2.<|user|>"]),
        ("idefics3", "turns", [" ANSWER1.<end_of_utterance>", " ANSWER2.<end_of_utterance>"]),
        *(
            (name, "text beside a call", [GEMMA_CALL, "ANSWER1.<turn|>", "ANSWER2.<turn|>"])
            for name in ("gemma4", "gemma4_training")
        ),
    ],
)
def test_targets_begin_after_the_header_and_end_with_the_stop_token(tokenizer, name, kind, expected):
    _, (runs,), _ = run(tokenizer, SOURCES[name], [CHATS[kind]])
    assert list(map(tokenizer.decode, runs)) == expected


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "qwen2_5", "llama3_1", "deepseekv3", "glm4moe"])
def test_real_calls_are_trained_and_their_results_are_not(tokenizer, public_data, name):
    stored = json.loads((public_data / "instruct-chat" / "glaive_toolcall_en_demo.json").read_text())[:30]
    rows = sds.from_rows(stored).tokenize(tokenizer, messages="conversations", chat_template=SOURCES[name])
    calls = 0
    for row in rows:
        trained = tokenizer.decode(id for id in row["labels"] if id >= 0)
        rest = tokenizer.decode(id for id, label in zip(row["input_ids"], row["labels"], strict=True) if label < 0)
        for message in row["conversations"]:
            if message["from"] == "function_call":
                assert json.loads(message["value"])["name"] in trained
                calls += 1
            elif message["from"] == "observation":
                assert message["value"] not in trained
            else:
                assert message["value"].strip() in (trained if message["from"] == "gpt" else rest)
    assert calls > 10
