"""Rows in each of TRL's layouts, and the configs under which our trainers are compared with the stock ones."""

import json
from typing import NamedTuple

_WORDS = ["It", "was", "late,", "and", "nobody", "didn't", "care:", "1,024", "cafés", "had", "shut."]
_TOOLS = json.dumps([{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}])


def _text(number, salt):
    return (
        " ".join(_WORDS[(number * salt + at * at) % 11] for at in range(1 + (number * salt + salt) % 9)) + f" {number}"
    )


def _said(role, number, salt):
    return [{"role": role, "content": _text(number, salt)}]


def _asked(number):
    earlier = _said("user", number, 4) + _said("assistant", number, 8) if number % 3 == 0 else []
    return earlier + _said("user", number, 1)


def _rows(make, count=22):
    return [{"id": number, **make(number)} for number in range(count)]


def _text_pair(n):
    # A prompt that ends with a space shares its last token with the answer.
    end = "<|im_end|>" * (n % 5 == 0)
    return {"prompt": _text(n, 1) + " " * (n % 2), "chosen": _text(n, 2) + end, "rejected": _text(n, 5) + "!"}


def _chat_pair(n):
    return {"prompt": _asked(n), "chosen": _said("assistant", n, 2), "rejected": _said("assistant", n, 5)}


def _whole(pair):
    return {name: pair["prompt"] + pair[name] for name in ("chosen", "rejected")}


def _completion(pair):
    return {"prompt": pair["prompt"], "completion": pair["chosen"]}


def _ids(n, salt=1):
    return [(n * salt + at * 7) % 200 for at in range(3 + n * salt % 17)]


ROWS = {
    "texts": _rows(lambda n: {"text": _text_pair(n)["chosen"]}),
    "chats": _rows(lambda n: {"messages": _whole(_chat_pair(n))["chosen"]}),
    "chats with options": _rows(
        lambda n: {
            **_completion(_chat_pair(n)),
            "tools": _TOOLS if n % 4 == 0 else None,
            "chat_template_kwargs": {"enable_thinking": n % 3 == 1},
        }
    ),
    "chats with tools as options": _rows(
        lambda n: {"messages": _whole(_chat_pair(n))["chosen"], "chat_template_kwargs": {"tools": json.loads(_TOOLS)}}
    ),
    "opened texts": _rows(lambda n: {**_text_pair(n), "prompt": "<s>" * (n % 2) + _text(n, 1)}),
    "completions": _rows(lambda n: _completion(_text_pair(n))),
    "chat completions": _rows(lambda n: _completion(_chat_pair(n))),
    "ids": _rows(lambda n: {"input_ids": _ids(n), "completion_mask": [int(at > n % 9) for at in range(len(_ids(n)))]}),
    "id rows": _rows(lambda n: {"input_ids": _ids(n)}),
    "questions": _rows(lambda n: {"question": _text(n, 1)}),
    "text pairs": _rows(_text_pair),
    "chat pairs": _rows(lambda n: {**_chat_pair(n), "margin": n / 10}),
    "whole texts": _rows(lambda n: _whole(_text_pair(n))),
    "whole chats": _rows(lambda n: _whole(_chat_pair(n))),
    "id pairs": _rows(lambda n: {"chosen_ids": _ids(n), "rejected_ids": _ids(n, 3)}),
    "input id pairs": _rows(lambda n: {"chosen_input_ids": _ids(n), "rejected_input_ids": _ids(n, 3)}),
    "rated texts": _rows(lambda n: {**_completion(_text_pair(n)), "label": n % 3 == 0}),
    "rated chats": _rows(lambda n: {**_completion(_chat_pair(n)), "label": n % 3 == 0}),
    "prompts": _rows(lambda n: {"prompt": _asked(n)}, 13),
}


class Case(NamedTuple):
    kind: str
    rows: str
    config: dict = {}  # noqa: RUF012
    tokens: dict = {}  # noqa: RUF012
    given: dict = {}  # noqa: RUF012


_PACKING = {"packing": True, "max_length": 150, "per_device_train_batch_size": 2}
_KTO = {"max_steps": 5}

CASES = {
    "SFT on texts": Case("SFT", "texts", {"max_length": 12, "num_train_epochs": 2}, {"adds": "<s> $A"}),
    "SFT where the tokenizer ends texts": Case("SFT", "texts", {"padding_free": True}, {"adds": "$A <|im_end|>"}),
    "SFT on formatted rows": Case("SFT", "questions", given={"formatting_func": lambda row: row["question"] + "?"}),
    "SFT on chats": Case("SFT", "chats", {"max_length": 90, "truncation_mode": "keep_end", "loss_type": "dft"}),
    "SFT on the assistant": Case("SFT", "chats", {"assistant_only_loss": True, "max_length": 100}),
    "SFT on completions": Case(
        "SFT", "completions", {"max_length": 24, "num_train_epochs": 2, "gradient_accumulation_steps": 2}
    ),
    "SFT on prompts too": Case("SFT", "chat completions", {"completion_only_loss": False, "pad_to_multiple_of": 8}),
    "SFT with options": Case("SFT", "chats with options", tokens={"template": "qwen3"}),
    "SFT with tools as options": Case("SFT", "chats with tools as options", tokens={"template": "qwen3"}),
    "SFT on ids": Case("SFT", "ids", {"completion_only_loss": True, "max_length": 7}),
    "SFT on ids as they are": Case("SFT", "id rows", {"dataset_kwargs": {"skip_prepare_dataset": True}}),
    "SFT packed": Case("SFT", "chat completions", _PACKING | {"assistant_only_loss": True, "eval_packing": False}),
    "SFT packed and split": Case("SFT", "chats", _PACKING | {"packing_strategy": "bfd_split"}),
    "SFT wrapped": Case("SFT", "completions", _PACKING | {"packing_strategy": "wrapped", "max_length": 32}),
    "DPO on texts": Case("DPO", "text pairs", {"max_length": 16, "num_train_epochs": 2}, {"adds": "<s> $A"}),
    "DPO on chats": Case("DPO", "chat pairs", {"loss_type": ["ipo", "sft"]}, {"template": "qwen3"}),
    "DPO on whole texts": Case("DPO", "whole texts", {"max_length": 16, "truncation_mode": "keep_end"}),
    "DPO on whole chats": Case("DPO", "whole chats", {"max_length": None}),
    "KTO on texts": Case("KTO", "rated texts", _KTO | {"max_length": 16}),
    "KTO on chats": Case("KTO", "rated chats", _KTO | {"per_device_train_batch_size": 2}),
    "KTO on pairs": Case("KTO", "whole chats", {"max_steps": 8}),
    "Reward on texts": Case("Reward", "text pairs", {"max_length": 36}),
    "Reward with margins": Case("Reward", "chat pairs"),
    "Reward on whole chats": Case("Reward", "whole chats", {"max_length": 150}),
    "Reward on ids": Case("Reward", "id pairs", {"max_length": 16}),
    "Reward on input ids": Case("Reward", "input id pairs", {"max_length": 16}),
    "GRPO": Case("GRPO", "prompts", {"shuffle_dataset": False, "steps_per_generation": 3, "num_iterations": 2}),
}
