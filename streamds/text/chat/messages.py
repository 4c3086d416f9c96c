"""Conversations as datasets store them, brought into the form that a chat template takes.

What cannot be read raises a ValueError with the reason. The caller knows the row, and names it.
"""

import json
import re
from numbers import Real
from typing import NamedTuple

from streamds.columns.media import MediaPart, kind_of_part
from streamds.errors import suggest
from streamds.text.chat.forms import CallForm, Forms, as_parts, nested
from streamds.text.chat.jinja import Message, Tools
from streamds.text.chat.notes import Note
from streamds.text.chat.pieces import REASONING_KEYS, TEXT_KEYS

# The keys of the role and of the text: in the ``messages`` layout, and in ShareGPT's.
LAYOUTS = (("role", "content"), ("from", "value"))
WEIGHT_KEYS = ("weight", "loss_weight")
READ_KEYS = frozenset({"tool_calls", "function_call", *TEXT_KEYS})  # They matter even if a template never names them.

_ARGUMENT_KEYS = ("parameters", "args", "input")  # What Llama, LangChain and Anthropic call a call's arguments.
_MEDIA = re.compile("(in|out)put_.*|(text|image|audio|video)(_url)?")  # The usual types of parts.

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}


class Conversation(NamedTuple):
    """A conversation in the form that one template takes."""

    messages: list[Message]
    tools: Tools
    notes: list[Note]  # What reading it has shown.


def is_trained(message: object) -> bool:
    """Whether a message, in whichever layout, is the assistant's and has a weight other than 0."""
    return isinstance(message, dict) and role_of(message) == "assistant" and weight_of(message) != 0


def role_of(message: object) -> str | None:
    """The usual name of a stored message's role. None if it has none that is known."""
    names = (message.get(key) for key, _ in LAYOUTS) if isinstance(message, dict) else ()
    return _ROLES.get(str(next(filter(None, names), None)))


def is_unanswered(last: Message) -> bool:
    """Whether a conversation that ends with this stored message ends with a question, or with an empty answer."""
    if (role := role_of(last)) != "assistant":
        return role == "user"
    return not any(map(last.get, ("content", "value", *READ_KEYS)))


def weight_of(message: Message) -> object:
    return next((message[key] for key in WEIGHT_KEYS if message.get(key) is not None), 1)


def read_conversation(stored: object, forms: Forms, tools: Tools = None, system: object = None) -> Conversation:
    """``system`` is the row's system prompt, if a column holds one."""
    if not isinstance(stored, list | tuple) or not stored:
        raise ValueError(f"a conversation must be a list of messages, not {stored!r:.80}")
    notes: list[Note] = []
    messages = [_message(message, forms, notes) for message in stored]
    if not isinstance(system, str | None):
        raise ValueError(f"its system prompt must be text, not {system!r:.80}. To ignore the column, pass system=False")
    if system and system.strip():
        messages = _with_system(messages, system, forms, notes)
    if forms.calls is None and any(message.get("tool_calls") for message in messages):
        notes.append("rows_with_tool_calls_as_text")
        messages = [_with_calls_as_text(message, forms) for message in messages]
    if tools and not forms.shows_tools:
        notes.append("rows_with_unshown_tools")
        tools = None
    return Conversation(messages, tools and [_in_layout(tool, forms.tool_layouts) for tool in tools], notes)


def _with_system(messages: list[Message], system: str, forms: Forms, notes: list[Note]) -> list[Message]:
    """A conversation's own system prompt goes before the column's."""
    form = forms.role("system")
    if messages[0]["role"] in ("system", "developer"):
        if (_joined(messages[0]["content"]) or "").strip() == system.strip():
            return messages
    elif form.takes_text or form.takes_parts:
        return [forms.say("system", system), *messages]
    notes.append("unshown_system_prompts")
    return messages


def _role(name: object, forms: Forms) -> str:
    if not isinstance(name, str) or not (name in _ROLES or forms.names_role(name)):
        raise ValueError(f"the role {name!r} is unknown. Rename it with map. {suggest(str(name), _ROLES).rstrip('.')}")
    role = _ROLES.get(name, name)
    if name == "function" and forms.names_role(name) and not forms.names_role(role):
        role = name  # The template is as old as the data.
    if forms.role(role).is_left_out:
        raise ValueError(
            f"the chat template leaves out messages of the role {role!r}. Pass a chat_template= that has them, "
            "or merge them into other messages with map"
        )
    return role


def _message(stored: object, forms: Forms, notes: list[Note]) -> Message:
    keys = next((keys for keys in LAYOUTS if isinstance(stored, dict) and stored.get(keys[0]) is not None), None)
    if keys is None or not isinstance(stored, dict):
        raise ValueError(f"a message needs 'role' and 'content', or 'from' and 'value', but one is {stored!r:.80}")
    name, content = stored[keys[0]], stored.get(keys[1])
    role = _role(name, forms)
    rest = {key: value for key, value in without_nulls(stored).items() if key not in keys}
    if rest.get("images"):
        raise _needs_processor("image")
    calls = _listed(rest.pop("tool_calls", None), "tool_calls")
    if forms.calls is not None or "function_call" not in forms.source:
        calls = calls or _listed(rest.pop("function_call", None), "a function_call")
    if name == "function_call":
        content, calls = "", [_in_layout(call, (True,)) for call in _listed(content, "a function_call")]
    if role == "tool" and _is_data(content, forms):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content = _parts(content, role, rest, calls, forms)
    _rename_reasoning(rest, forms)
    if role == "assistant" and (weight := weight_of(rest)) not in (0, 1):
        if not isinstance(weight, Real):
            raise ValueError(f"the weight of a message must be a number, not {weight!r:.80}")
        notes.append("answers_with_ignored_weight")

    if calls:
        rest["tool_calls"] = [_call(call, forms.calls, notes) for call in calls]
    if calls and not content:
        content = (forms.calls or CallForm()).no_content
    elif isinstance(content, str | list) or (content is None and not READ_KEYS.isdisjoint(rest)):
        content = _content(content or "", role, forms, notes)
    else:
        raise ValueError(
            f"a message of {name!r} has {'null' if content is None else repr(content):.80} for its {keys[1]!r}. "
            "Filter such rows out, or make it text with map"
        )
    return {"role": role, "content": content, **rest}


def _is_data(content: object, forms: Forms) -> bool:
    """Whether a tool's result is a JSON value other than a text or a list of parts."""
    if isinstance(content, list):
        return not content or not all(isinstance(each, dict) and _is_part(each, forms) for each in content)
    return isinstance(content, dict | int | float)


def _is_part(stored: dict[str, object], forms: Forms) -> bool:
    """The records that a tool returns may also have a "type" or a "text", and their other fields must not be lost."""
    kind = stored.get("type")
    if not isinstance(kind, str):
        return list(without_nulls(stored)) == ["text"]
    return _MEDIA.fullmatch(kind) is not None or kind in stored or forms.names_role(kind)


def without_nulls(stored: dict[str, object]) -> dict[str, object]:
    """Formats with one schema for all records fill in nulls, where templates test for the key."""
    return {key: value for key, value in stored.items() if value is not None}


def _parts(stored: list[object], role: str, rest: Message, calls: list[object], forms: Forms) -> list[object]:
    """The parts that stay content. Those that hold calls go to ``calls``, and reasoning to the ``rest``."""
    parts: list[object] = []
    for each in stored:
        if (medium := kind_of_part(each)) and not isinstance(each, MediaPart):
            raise _needs_processor(medium)
        part = without_nulls(each) if isinstance(each, dict) else {"type": "text", "text": each}
        kind = str(part.get("type", "text"))
        text = next((part[key] for key in ("text", "value", kind) if key in part), None)
        if kind == "tool_call" and text is not None:
            calls += [_in_layout(call, (True,)) for call in _listed(text, "a tool_call")]
        elif kind in REASONING_KEYS and isinstance(text, str) and not _takes_part(forms, role, part):
            rest[REASONING_KEYS[0]] = f"{rest.get(REASONING_KEYS[0], '')}{text}"
        elif kind in ("text", "input_text", "output_text") and isinstance(text, str):
            parts.append({**part, "type": "text", "text": text})
        else:
            parts.append(part)
    return parts


def _needs_processor(kind: str) -> ValueError:
    advice = "Video is not supported" if kind == "video" else "Give tokenize the model's processor"
    return ValueError(f"a message holds {kind!r} media, which a tokenizer cannot pass to the model. {advice}")


def _takes_part(forms: Forms, role: str, part: dict[str, object]) -> bool:
    return "thinking" in part and forms.role(role).takes_parts and bool(forms.shows_part(role, str(part["type"])))


def _content(content: str | list[object], role: str, forms: Forms, notes: list[Note]) -> object:
    form = forms.role(role)
    if isinstance(content, str):
        return as_parts(content) if form.takes_parts and not form.takes_text else content
    if form.takes_parts:
        kinds = [str(part.get("type")) for part in content if isinstance(part, dict) and "text" not in part]
        notes += ["unshown_parts" for kind in kinds if forms.shows_part(role, kind) is False]
        return content
    if (text := _joined(content)) is None:
        raise ValueError(f"the chat template takes only text, but a message holds {content!r:.80}")
    return text


def _joined(content: object) -> str | None:
    """None if the content holds anything but text."""
    if not isinstance(content, list):
        return str(content or "")
    texts = [part.get("text") for part in content]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else None


def _rename_reasoning(rest: Message, forms: Forms) -> None:
    stored = [key for key in REASONING_KEYS if rest.get(key)]
    if stored and forms.reasoning_keys and set(stored).isdisjoint(forms.reasoning_keys):
        rest[forms.reasoning_keys[0]] = rest.pop(stored[0])


def _listed(stored: object, what: str) -> list[object]:
    """One call or several, which may be stored as JSON text."""
    calls = _parsed(stored.strip() or None if isinstance(stored, str) else stored, what)
    return list(calls) if isinstance(calls, list | tuple) else [calls] if calls else []


def _in_layout(stored: object, layouts: tuple[bool, ...]) -> dict[str, object]:
    """A call or a tool, with or without a "function" around it. It stays as it is if that is among the ``layouts``."""
    if not isinstance(stored, dict):
        raise ValueError(f"a tool call needs a 'name' and 'arguments', but one is {stored!r:.80}")
    is_nested = isinstance(stored.get("function"), dict)
    if not layouts or is_nested in layouts:
        return stored
    outer = {key: stored[key] for key in ("id",) if key in stored}
    inner = stored["function"] if is_nested else {key: stored[key] for key in stored if key not in ("id", "type")}
    return {**outer, **(inner if is_nested else nested(inner))}


def _call(stored: object, form: CallForm | None, notes: list[Note]) -> dict[str, object]:
    call = without_nulls(_in_layout(stored, form.layouts if form else ()))
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a 'name' and 'arguments', but one is {stored!r:.80}")
    is_nested = function is not call
    if function.get("arguments") is None:
        function = _with_arguments(without_nulls(function))
    made = {**function, "arguments": _arguments(function, form or CallForm(), notes)}
    return {**call, "type": call.get("type", "function"), "function": made} if is_nested else made


def _with_arguments(function: dict[str, object]) -> dict[str, object]:
    """A call whose arguments may have another name. Taking them for missing would train on an empty call."""
    found = next((key for key in _ARGUMENT_KEYS if key in function), None)
    if found is None and (unknown := [key for key, item in function.items() if item and isinstance(item, dict)]):
        raise ValueError(f"the call of {function['name']!r} has {unknown[0]!r} but no 'arguments'. Rename it with map")
    return {"arguments" if key == found else key: item for key, item in function.items()}


def _arguments(function: dict[str, object], form: CallForm, notes: list[Note]) -> object:
    stored = function.get("arguments")
    if stored is None or (isinstance(stored, str) and not stored.strip()):
        stored = {}
    if not isinstance(stored, str):
        return stored if form.takes_object else json.dumps(stored, ensure_ascii=False)
    try:
        parsed = _parsed(stored, f"the text of the arguments of {function['name']!r}")
    except ValueError as error:
        if not form.takes_text:
            raise ValueError(f"{error}. The chat template needs an object. Filter such rows out") from None
        notes.append("tool_calls_with_invalid_json")
        return stored
    if isinstance(parsed, str):  # The data was encoded twice.
        return _arguments({**function, "arguments": parsed}, form, notes)
    return stored if form.takes_text else parsed


def _with_calls_as_text(message: Message, forms: Forms) -> Message:
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return message
    if (text := _joined(message["content"])) is None:
        raise ValueError(f"a message that calls a tool must hold only text, but one holds {message['content']!r:.80}")
    lines = [text, *(json.dumps(call.get("function", call), ensure_ascii=False) for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | forms.say(str(message["role"]), "\n".join(filter(None, lines)))


def read_tools(stored: object) -> Tools:
    """Tools as a list of JSON schemas, or None if there are none. Datasets often hold them as JSON text."""
    tools = _parsed(stored, "the list of tools") if isinstance(stored, str) and stored.strip() else stored
    if not tools or (isinstance(tools, str) and not tools.strip()):
        return None
    if isinstance(tools, list | tuple):
        schemas = [_parsed(tool, "a tool") for tool in tools]
        if len(valid := [schema for schema in schemas if isinstance(schema, dict)]) == len(schemas):
            return valid
    raise ValueError(f"tools must be a list of JSON schemas, not {tools!r:.80}")


def _parsed(text: object, what: str) -> object:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error}): {text!r:.80}") from None
