"""Conversations as datasets store them, brought into the form that a chat template takes.

What cannot be read raises a ValueError with the reason. The caller knows the row, and names it.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from streamds.columns.media import MediaPart, kind_of_part
from streamds.errors import suggest
from streamds.text.chat.forms import CallForm, Forms, as_parts, nested
from streamds.text.chat.jinja import Message, Tools
from streamds.text.chat.pieces import REASONING_KEYS, TEXT_KEYS, Note

# The keys of the role and of the text: in the ``messages`` layout, and in ShareGPT's.
LAYOUTS = (("role", "content"), ("from", "value"))
WEIGHT_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "trainable", "train", "training")
READ_KEYS = frozenset({"tool_calls", "function_call", *TEXT_KEYS})  # They matter even if a template never names them.
TOOL_KEYS = ("functions", "tools")  # A column, or a key of a message. The first is OpenAI's older name.
JSON_CHAT = r'^\s*\[\s*\{(?s:.*)"(role|from)"\s*:'  # How a conversation that is stored as text begins.

_ARGUMENT_KEYS = ("parameters", "args", "input")  # What Llama, LangChain and Anthropic call a call's arguments.
_SCHEMA_KEYS = ("input_schema", "inputSchema")  # What Anthropic and MCP call a tool's parameters.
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
    has_tools: bool  # Also if their definitions have become the text of a message.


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
    """1, unless any of the keys for it says otherwise."""
    return next((message[key] for key in WEIGHT_KEYS if message.get(key) not in (None, 1)), 1)


def as_chat(stored: object) -> object:
    """The list of messages that JSON text spells. Any other value stays as it is."""
    if isinstance(stored, str) and re.match(JSON_CHAT, stored):
        with suppress(ValueError):
            messages = json.loads(stored)
            return messages if role_of(messages[0]) else stored
    return stored


def read_conversation(stored: object, forms: Forms, tools: Tools = None, system: object = None) -> Conversation:
    """``system`` is the row's system prompt, if a column holds one."""
    functions = [tool.get("function", tool) for tool in tools or ()]
    required = {str(_field(each, "name")): _field(each, "parameters", "required") or () for each in functions}
    is_json = isinstance(stored, str) and stored.lstrip().startswith("[")
    stored = _parsed(stored, "the conversation") if is_json else without_nulls(stored, required)
    if not isinstance(stored, list) or not stored:
        raise ValueError(f"a conversation must be a list of messages, not {stored!r:.80}")
    messages = [_message(each, forms) for message in stored for each in _with_results_apart(message)]
    for key in TOOL_KEYS:
        if key in messages[0] and not re.search(rf"""['".]{key}\b""", forms.source):  # Some templates read it there.
            tools = read_tools(messages[0].pop(key)) or tools

    notes: list[Note] = []
    if isinstance(system, list) and all(isinstance(part, dict) for part in system):
        system = _joined(system)
    if not isinstance(system, str | None):
        raise ValueError(f"its system prompt must be text, not {system!r:.80}. To ignore the column, pass system=False")
    if system and system.strip():
        if messages[0]["role"] not in ("system", "developer"):
            messages = _with_instruction(messages, system, forms)
        elif (_joined(messages[0]["content"]) or "").strip() != system.strip():
            notes.append("unshown_system_prompts")
    has_tools = bool(tools)
    if tools:
        functions = [tool.get("function", tool) for tool in tools]
        _require_defined(messages, forms.words | {str(_field(each, "name")) for each in functions})
        if not forms.tool_layouts or (not forms.describes_tools and any(_field(f, "description") for f in functions)):
            lines = [json.dumps(each, ensure_ascii=False) for each in functions]
            messages = _with_instruction(messages, "\n".join(["Tools:", *lines]), forms)
        tools = [_in_layout(tool, forms.tool_layouts) for tool in tools] if forms.tool_layouts else None
    if forms.calls is None:
        messages = [_with_calls_as_text(message, forms) for message in messages]
    return Conversation(messages, tools, notes, has_tools)


def _field(record: Any, *keys: str) -> Any:
    for key in keys:
        record = record.get(key) if isinstance(record, dict) else None
    return record


def _require_defined(messages: list[Any], names: frozenset[str]) -> None:
    """``names`` has the row's tools, and those built into the template. A system prompt or a result may add others."""
    for message in messages:
        if message["role"] not in ("user", "assistant"):
            names = names.union(re.findall(r"[\w-]+", str(message["content"])))
        for call in message.get("tool_calls", ()) if is_trained(message) else ():
            if (name := call.get("function", call)["name"]) not in names and name.split(".")[-1] not in names:
                raise ValueError(f"it calls {name!r}, which is not among its tools. Add it, or filter such rows out")


def _with_instruction(messages: list[Message], text: str, forms: Forms) -> list[Message]:
    """The text ends the system message. If the template takes none, it opens the first message."""
    first, form = messages[0], forms.role("system")
    is_system = first["role"] in ("system", "developer")
    if not is_system and (form.takes_text or form.takes_parts or first["role"] != "user"):
        return [forms.say("system", text), *messages]
    own: Any = first["content"]
    added: Any = f"\n\n{text}" if is_system else f"{text}\n\n"
    added = as_parts(added) if isinstance(own, list) else added
    return [{**first, "content": own + added if is_system else added + own}, *messages[1:]]


def _with_results_apart(message: Any) -> Iterator[object]:
    """Anthropic's layout has the results of tools as parts of the user's message."""
    parts = _field(message, "content")
    results = [part for part in parts if _field(part, "type") == "tool_result"] if isinstance(parts, list) else []
    for part in results:
        yield {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
    if not results:
        yield message
    elif others := [part for part in parts if part not in results]:
        yield {**message, "content": others}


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


def _message(stored: object, forms: Forms) -> Message:
    keys = next((keys for keys in LAYOUTS if isinstance(stored, dict) and stored.get(keys[0]) is not None), None)
    if keys is None or not isinstance(stored, dict):
        raise ValueError(f"a message needs 'role' and 'content', or 'from' and 'value', but one is {stored!r:.80}")
    name, content = stored[keys[0]], stored.get(keys[1])
    role = _role(name, forms)
    rest = {key: value for key, value in stored.items() if key not in keys and value is not None}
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
        raise ValueError(
            f"the weight of an answer must be 0 or 1, or false or true, not {weight!r:.80}. Set it with map"
        )

    if calls:
        rest["tool_calls"] = [_call(call, forms.calls) for call in calls]
    if calls and not content:
        content = (forms.calls or CallForm()).no_content
    elif isinstance(content, str | list) or (content is None and not READ_KEYS.isdisjoint(rest)):
        content = _content(content or "", role, forms)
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


def without_nulls(stored: Any, required: Mapping[str, Collection[str]] = {}, kept: Collection[str] = ()) -> Any:
    """Formats with one schema for all records, such as Parquet, give each a null for the keys that only others have.

    ``required`` has, by the name of a tool, the arguments that no call lacks. A null there is the data's own.
    """
    if isinstance(stored, list | tuple):
        return [without_nulls(each, required) for each in stored]
    if not isinstance(stored, dict) or isinstance(stored, MediaPart):
        return stored
    inner = required.get(str(stored.get("name")), ())
    return {
        key: without_nulls(each, required, inner) for key, each in stored.items() if each is not None or key in kept
    }


def _parts(stored: list[object], role: str, rest: Message, calls: list[object], forms: Forms) -> list[object]:
    """The parts that stay content. Those that hold calls go to ``calls``, and reasoning to the ``rest``."""
    parts: list[object] = []
    for each in stored:
        if (medium := kind_of_part(each)) and not isinstance(each, MediaPart):
            raise _needs_processor(medium)
        part = dict(each) if isinstance(each, dict) else {"type": "text", "text": each}
        kind = str(part.get("type", "text"))
        text = next((part[key] for key in ("text", "value", kind) if part.get(key) is not None), None)
        if kind in ("tool_call", "tool_use"):
            calls += [_in_layout(call, (True,)) for call in _listed(part if text is None else text, f"a {kind}")]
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


def _content(content: str | list[object], role: str, forms: Forms) -> object:
    form = forms.role(role)
    if isinstance(content, str):
        return as_parts(content) if form.takes_parts and not form.takes_text else content
    if form.takes_parts:
        kinds = [str(part.get("type")) for part in content if isinstance(part, dict) and "text" not in part]
        if lost := [kind for kind in kinds if forms.shows_part(role, kind) is False]:
            raise ValueError(f"the chat template leaves out parts of the type {lost[0]!r}. Remove them with map")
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


def _call(stored: object, form: CallForm | None) -> dict[str, object]:
    call = {key: each for key, each in _in_layout(stored, form.layouts if form else ()).items() if each is not None}
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a 'name' and 'arguments', but one is {stored!r:.80}")
    is_nested = function is not call
    if function.get("arguments") is None:
        function = _with_arguments({key: each for key, each in function.items() if each is not None})
    made = {**function, "arguments": _arguments(function, form or CallForm())}
    return {**call, "type": call.get("type", "function"), "function": made} if is_nested else made


def _with_arguments(function: dict[str, object]) -> dict[str, object]:
    """A call whose arguments may have another name. Taking them for missing would train on an empty call."""
    found = next((key for key in _ARGUMENT_KEYS if key in function), None)
    if found is None and (unknown := [key for key, item in function.items() if item and isinstance(item, dict)]):
        raise ValueError(f"the call of {function['name']!r} has {unknown[0]!r} but no 'arguments'. Rename it with map")
    return {"arguments" if key == found else key: item for key, item in function.items()}


def _arguments(function: dict[str, object], form: CallForm) -> object:
    stored = function.get("arguments")
    if stored is None or (isinstance(stored, str) and not stored.strip()):
        stored = {}
    if not isinstance(stored, str):
        return stored if form.takes_object else json.dumps(stored, ensure_ascii=False)
    parsed = _parsed(stored, f"the text of the arguments of {function['name']!r}")
    if isinstance(parsed, str):  # The data was encoded twice.
        return _arguments({**function, "arguments": parsed}, form)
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
            return list(map(_with_parameters, valid))
    raise ValueError(f"tools must be a list of JSON schemas, not {tools!r:.80}")


def _with_parameters(tool: dict[str, Any]) -> dict[str, object]:
    """A tool whose parameters have another name, or are JSON text, as templates take it."""
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": _with_parameters(tool["function"])}
    tool = {"parameters" if key in _SCHEMA_KEYS else key: each for key, each in tool.items()}
    return tool | {"parameters": _parsed(tool["parameters"], "a tool's schema")} if tool.get("parameters") else tool


def _parsed(text: object, what: str) -> object:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except ValueError as error:
        raise ValueError(
            f"{what} is not valid JSON ({error}): {text!r:.80}. Mend it, or filter such rows out"
        ) from None
