"""What a template may do amiss with a conversation. A note is refused, or else counted in ``Loader.stats``."""

from typing import Literal, TypeAlias

Note: TypeAlias = Literal["unshown_texts", "unshown_system_prompts", "unshown_reasoning", "input", "call", "tool"]

# The model would learn to answer from what it was not shown, or to make half a call.
REFUSALS: dict[Note, str] = {
    "input": "a question, a system prompt or a tool's result. Merge it into another message with map",
    "call": "a tool call or its arguments. Give each call a message of its own with map",
    "tool": "the definition of a tool. Describe it in a system message and pass tools=[]",
}

# What is left is still a conversation as the model would have it.
NOTICES: dict[Note, str] = {
    "unshown_texts": "the chat template leaves out text of an answer, as some do beside a tool call.",
    "unshown_system_prompts": "the conversation has a system prompt of its own, which takes the place of the column's.",
    "unshown_reasoning": (
        "the chat template leaves out reasoning, so the model does not learn it. Many templates keep only that of the "
        'last turn: train_on="each" trains on each turn with its own.'
    ),
}
