"""Conversations as datasets store them, brought into the one layout that chat templates take."""

import json
import re

from streamds.errors import suggest
from streamds.text.chat.jinja import Message, Tools
from streamds.text.chat.template import CallForm, ChatTemplate

# The keys of the role and of the text: in the ``messages`` layout, and in ShareGPT's.
LAYOUTS = (("role", "content"), ("from", "value"))

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def role_of(name: object, template: ChatTemplate) -> str:
    """The role that templates know by this name. Like the rest of this module, it raises ValueError with a reason."""
    if not isinstance(name, str) or not (name in _ROLES or _is_own_role(name, template)):
        raise ValueError(f"the role {name!r} is unknown. Rename it with map. {suggest(str(name), _ROLES).rstrip('.')}")
    role = _ROLES.get(name, name)
    if not template.shows(role):
        raise ValueError(
            f"the chat template leaves out messages of the role {role!r}. Pass a chat_template= that has them, "
            "or merge them into other messages with map"
        )
    return role


def _is_own_role(name: str, template: ChatTemplate) -> bool:
    """Whether the template's source compares something with this name, or lists it."""
    mention = rf"""(==|\[|,)\s*['"]{re.escape(name)}['"]"""
    return name not in ("role", "content") and re.search(mention, template.source) is not None


def read_messages(stored: object, template: ChatTemplate) -> tuple[list[Message], bool]:
    """The messages, and whether a tool call had to be written as plain text for this template."""
    if not isinstance(stored, list | tuple) or not stored:
        raise ValueError(f"a conversation must be a list of messages, not {stored!r:.80}")
    messages = [_message(message, template) for message in stored]
    unshown = [message for message in messages if message.get("tool_calls") and template.call_form is None]
    for message in unshown:
        calls = [call.get("function", call) for call in message.pop("tool_calls")]
        content = message["content"] or ""
        if not isinstance(content, str):
            raise ValueError(f"a message that calls a tool must hold only text, but one holds {content!r:.80}")
        lines = [content, *(json.dumps(call, ensure_ascii=False) for call in calls)]
        message["content"] = "\n".join(filter(None, lines))
    return messages, bool(unshown)


def _message(stored: object, template: ChatTemplate) -> Message:
    keys = next((keys for keys in LAYOUTS if isinstance(stored, dict) and stored.get(keys[0]) is not None), None)
    if keys is None or not isinstance(stored, dict):
        raise ValueError(f"a message needs 'role' and 'content', or 'from' and 'value', but one is {stored!r:.80}")
    name, content = stored[keys[0]], stored.get(keys[1])
    # Formats with one schema for all messages fill in nulls, where templates test for the key.
    rest = {key: value for key, value in stored.items() if value is not None and key not in keys}
    if name == "function_call":
        calls = _parsed(content, "a function_call")
        calls = calls if isinstance(calls, list) else [calls]
        content, rest["tool_calls"] = "", [_tool_call(call, template) for call in calls]
    if not content and rest.get("tool_calls"):
        content = (template.call_form or CallForm()).no_content
    elif isinstance(content, list) and not template.takes_parts:
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"the chat template takes only text, but a message holds {content!r:.80}")
        content = "".join(map(str, texts))
    elif not isinstance(content, str | list):
        raise ValueError(
            f"a message of {name!r} has {'null' if content is None else repr(content):.80} for its {keys[1]!r}. "
            "Filter such rows out, or make it text with map"
        )
    return {"role": role_of(name, template), "content": content, **rest}


def _tool_call(call: object, template: ChatTemplate) -> dict[str, object]:
    if not isinstance(call, dict) or "name" not in call:
        raise ValueError(f"a function_call needs a 'name' and 'arguments', but one is {call!r:.80}")
    if template.call_form and template.call_form.arguments_as_text and not isinstance(call.get("arguments"), str):
        call = {**call, "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False)}
    return {"type": "function", "function": call}


def read_tools(stored: object) -> Tools:
    """Tools as a list of JSON schemas, or None if there are none. Datasets often hold them as JSON text."""
    tools = _parsed(stored, "the list of tools") if isinstance(stored, str) and stored.strip() else stored
    if not tools or (isinstance(tools, str) and not tools.strip()):
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"tools must be a list of JSON schemas, not {tools!r:.80}")
    return list(tools)


def _parsed(text: object, what: str) -> object:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error}): {text!r:.80}") from None
