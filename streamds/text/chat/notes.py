"""What can be pointed out about a conversation. Each name is a count in ``Loader.stats``, and has a notice."""

from typing import Literal, TypeAlias

Note: TypeAlias = Literal[
    "unshown_texts",
    "unshown_system_prompts",
    "unshown_reasoning",
    "unshown_tool_calls",
    "unshown_tool_results",
    "unshown_parts",
    "rows_with_unshown_tools",
    "rows_with_tool_calls_as_text",
    "tool_calls_with_invalid_json",
    "answers_without_stop_token",
    "answers_with_ignored_weight",
]

_OTHER_TEMPLATE = "Pass a chat_template= that writes it"

NOTICES: dict[Note, str] = {
    "unshown_texts": f"the chat template leaves out text of a message. {_OTHER_TEMPLATE}.",
    "unshown_system_prompts": (
        "a system prompt does not reach the model: the chat template leaves it out, or the conversation has one of its "
        "own in place of the column's. Merge it into the first message with map."
    ),
    "unshown_reasoning": (
        "the chat template leaves out reasoning, so the model does not learn it. Many templates keep only that of the "
        'last turn: train_on="each" trains on each turn with its own.'
    ),
    "unshown_tool_calls": (
        f"the chat template leaves out a tool call or its arguments. {_OTHER_TEMPLATE}, or give each call a message of "
        "its own with map."
    ),
    "unshown_tool_results": f"the chat template leaves out the result of a tool. {_OTHER_TEMPLATE}.",
    "unshown_parts": f"the chat template leaves out a part of a message, such as an image. {_OTHER_TEMPLATE}.",
    "rows_with_unshown_tools": (
        "the chat template has no place for tools, so the model does not see them. Pass a chat_template= that has, or "
        "describe them in a system message."
    ),
    "rows_with_tool_calls_as_text": (
        "the chat template has no form for tool calls, so each is written in its message as a line of JSON."
    ),
    "tool_calls_with_invalid_json": (
        "the arguments of a tool call are not valid JSON, and the model learns them as they are. Filter such rows out."
    ),
    "answers_without_stop_token": (
        "the chat template writes no stop token after an answer, so the model does not learn to stop. Pass a "
        "chat_template= that ends each answer with {{ eos_token }}."
    ),
    "answers_with_ignored_weight": (
        "an answer has a weight other than 0 or 1. Labels cannot hold that, so it is trained on as if it had 1."
    ),
}
