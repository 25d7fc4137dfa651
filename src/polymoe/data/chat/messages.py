"""The common layouts of a conversation, brought to one form: OpenAI's, with a call's arguments as an object."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from polymoe.config import TaskConfig
from polymoe.data.records import Record, as_json, decode, listing, not_json, plain_name
from polymoe.errors import UserError

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
TOOL_ROLES = ("tool", "ipython")
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")

# ShareGPT's and LLaMA-Factory's names, and those of OpenAI's older files.
_ROLE_NAMES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
_CALLING_ROLE = "function_call"
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_mask", "loss", "train", "training")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](\w+)["']\s*:""")

Message = dict[str, Any]


class Chat(NamedTuple):
    """`variables` are for the chat template, such as `enable_thinking`."""

    place: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}

    def until(self, end: int) -> "Chat":
        return Chat(self.place, self.messages[:end], self.tools, self.variables)


def is_answer(message: Message) -> bool:
    """A turn of weight 0, such as a mistake, is only context."""
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return any(map(str.strip, split_reasoning(message["content"]))) or "tool_calls" in message or REASONING in message


def split_reasoning(content: str, is_opened: bool = False) -> tuple[str, str]:
    """The reasoning that a text starts with in <think> tags, if any, and the rest."""
    reasoning, closed, rest = content.partition("</think>")
    if closed and (is_opened or reasoning.lstrip().startswith("<think>")):
        return reasoning.strip().removeprefix("<think>").lstrip(), rest.lstrip()
    return "", content


def read_chat(record: Record, messages: list[Message]) -> Chat:
    """The messages, with what the record's other columns add to them."""
    extras = {plain_name(name): value for name, value in record.values.items() if value}
    if (system := extras.get("system")) is not None:
        first = {"role": "system", "content": system}
        if not isinstance(system, str):
            raise UserError(f"{record.place}: found {reprlib.repr(system)} in column 'system'. Put text there.")
        if not messages or messages[0]["role"] != "system":
            messages = [first, *messages]
        elif messages[0]["content"] != system:
            raise UserError(f"{record.place}: the 'system' column and the system message differ. Keep one of them.")
    schemas = extras.get("tools", extras.get("functions", []))
    tools = _objects(schemas, record.place, "'tools'", "a list of tool schemas")
    tools = [tool if "name" not in tool else {"type": "function", "function": without(tool, "type")} for tool in tools]
    variables = _object(extras.get("chat_template_kwargs", {}), record.place, "'chat_template_kwargs'")
    return Chat(record.place, messages, tools or None, variables)


def read_history(record: Record) -> list[Message]:
    """The earlier turns of a record in Alpaca's layout."""
    cell: Any = next((value for name, value in record.values.items() if plain_name(name) == "history" and value), [])
    expected = "a list of [question, answer] pairs"
    pairs = _decoded(cell, record.place, "column 'history'", expected)
    if not (isinstance(pairs, list) and all(isinstance(p, list) and list(map(type, p)) == [str, str] for p in pairs)):
        raise _not_a(cell, record.place, "column 'history'", expected)
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def holds_messages(cell: Any, task: TaskConfig) -> bool:
    """A table can hold a list only as text. One that starts like a list of messages counts, even if it is no JSON."""
    if isinstance(cell, str):
        start = _LIST_OF_OBJECTS.match(cell)
        return start is not None and start[1] in (task.role_key, task.content_key, "from")
    turns, bodies = _listed(cell), {task.content_key, "value", "tool_calls", "function_call"}
    if not isinstance(turns, list) or not turns:
        return False
    roles = {task.role_key, "from"}
    return all(isinstance(turn, dict) and roles & turn.keys() and bodies & turn.keys() for turn in turns)


def read_messages(record: Record, column: str, task: TaskConfig) -> list[Message]:
    expected, messages = "a list of messages, each with a role and content", []
    turns = _objects(_listed(record.cell(column)), record.place, f"column {column!r}", expected)
    for number, turn in enumerate(turns, 1):
        place = f"{record.place}, message {number}"
        message = _message(turn, task, place)
        messages += _with_results_apart(message, place) if message.get("tool_responses") else [message]
    return messages


def _with_results_apart(message: Message, place: str) -> list[Message]:
    """In Gemma's layout, one message has the calls, their results and the answer to those."""
    turns = [without(message, "tool_responses") | {"content": ""}] if "tool_calls" in message else []
    for result in _objects(message["tool_responses"], place, "'tool_responses'", "a list of results"):
        response = result.get("response", "")
        content = response if isinstance(response, str) else as_json(response)
        turns.append(without(result, "response") | {"role": "tool", "content": content})
    answer = without(message, "tool_responses", *("tool_calls", REASONING) * ("tool_calls" in message))
    return turns + [answer] * bool(answer["content"].strip())


def _message(turn: dict[str, Any], task: TaskConfig, place: str) -> Message:
    role_key = task.role_key if task.role_key in turn or "from" not in turn else "from"
    content_key = task.content_key if task.content_key in turn or "value" not in turn else "value"
    if role_key not in turn:
        raise UserError(f"{place}: no key {role_key!r}; found {listing(turn)}. Set the task's 'role_key'.")
    role, content = _role(str(turn[role_key]), task, place), turn.get(content_key)
    if len(turn) == 2 and isinstance(content, str) and role != _CALLING_ROLE:
        return {"role": role, "content": content}

    message = {key: value for key, value in turn.items() if key not in (role_key, content_key) and value is not None}
    calls = _objects(message.pop("tool_calls", []), place, "'tool_calls'", "a list of calls")
    calls = [*calls, *_objects(_listed(message.pop("function_call", [])), place, "'function_call'", "a call")]
    thoughts = [message.pop(key) for key in REASONING_KEYS if key in message]
    if role == _CALLING_ROLE:
        thought, content = split_reasoning(content) if isinstance(content, str) else ("", content)
        calls += _calls_in(content, place)
        role, content, thoughts = "assistant", "", [*thoughts, thought]
    elif isinstance(content, list) and (role not in TOOL_ROLES or _are_text_parts(content)):
        content = _join_parts(content, calls, thoughts, place)
    elif role in TOOL_ROLES and content is not None and not isinstance(content, str):
        content = as_json(content)
    elif content is None and calls:
        content = ""
    if not isinstance(content, str):
        if content_key not in turn:
            raise UserError(f"{place}: no key {content_key!r}; found {listing(turn)}. Set the task's 'content_key'.")
        found = "null" if content is None else reprlib.repr(content)
        raise UserError(f"{place}: found {found} as the {content_key!r}. Put text there, or remove the record.")
    if not all(isinstance(thought, str) for thought in thoughts):
        raise UserError(f"{place}: found {reprlib.repr(thoughts)} as the reasoning. Put text there.")

    if message.get("function_calls") and not content.strip():
        raise UserError(f"{place}: found only 'function_calls'. Give the calls as 'tool_calls', or as the content.")

    message |= {"role": role, "content": content}
    if reasoning := "\n".join(dict.fromkeys(thought for thought in thoughts if thought.strip())):
        message[REASONING] = reasoning
    if calls:
        message["tool_calls"] = [_call(call, place) for call in calls]
    if role == "assistant" and any(_is_zero(message[key], key, place) for key in _WEIGHT_KEYS if key in message):
        message["weight"] = 0
    return message


def _role(name: str, task: TaskConfig, place: str) -> str:
    given = task.roles.get(name) or task.roles.get(plain_name(name), name)
    role = _ROLE_NAMES.get(plain_name(given), plain_name(given))
    if role not in ROLES and role != _CALLING_ROLE:
        raise UserError(
            f"{place}: unknown role {reprlib.repr(given)}. Map it to one of {', '.join(ROLES)} with the task's "
            "'roles', such as {customer: user, agent: assistant}."
        )
    return role


def _are_text_parts(content: list[Any]) -> bool:
    """A tool's result may also be any other list."""
    return bool(content) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _join_parts(parts: list[Any], calls: list[dict[str, Any]], thoughts: list[Any], place: str) -> str:
    """Returns the text. Calls and reasoning go to their lists."""
    texts = []
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type", "text"))
        value = next((fields[key] for key in ("text", "value", kind) if fields.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text") and isinstance(value, str):
            texts.append(value)
        elif kind in ("reasoning", "thinking") and isinstance(value, str):
            thoughts.append(value)
        elif kind == "tool_call":
            calls += _calls_in(value, place)
        else:
            raise UserError(
                f"{place}: found the part {reprlib.repr(part)}. polymoe reads text, reasoning and tool calls: "
                "remove the part or the record."
            )
    return "".join(texts)


def _calls_in(value: Any, place: str) -> list[dict[str, Any]]:
    expected = "a call with a name and arguments"
    return _objects(_listed(_decoded(value, place, "the call", expected)), place, "the call", expected)


def _call(call: dict[str, Any], place: str) -> dict[str, Any]:
    is_nested = isinstance(call.get("function"), dict)
    function = call["function"] if is_nested else without(call, "type", "id")
    if not (isinstance(function.get("name"), str) and function["name"].strip()):
        raise UserError(f"{place}: found the call {reprlib.repr(call)}. Give it a 'name' and 'arguments'.")
    given = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), None)
    key = next((key for key, value in function.items() if isinstance(value, dict) and value), None)
    if key and not given:
        raise UserError(f"{place}: found {key!r} in the call of {function['name']!r}. Name that key 'arguments'.")
    arguments = _object(given or {}, place, f"the arguments of {function['name']!r}")
    outer = {key: value for key, value in call.items() if (is_nested or key == "id") and value is not None}
    return outer | {"type": "function", "function": without(function, *_ARGUMENT_KEYS) | {"arguments": arguments}}


def _is_zero(weight: Any, key: str, place: str) -> bool:
    text = str(weight).strip().lower()
    try:
        return text == "false" or (text not in ("true", "") and float(text) == 0)
    except ValueError:
        raise UserError(f"{place}: found {reprlib.repr(weight)} as the {key!r}. Give 1, or 0 for no loss.") from None


def _objects(cell: Any, place: str, where: str, expected: str) -> list[dict[str, Any]]:
    value = [] if isinstance(cell, str) and not cell.strip() else _decoded(cell, place, where, expected)
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise _not_a(cell, place, where, expected)
    return value


def _object(cell: Any, place: str, where: str) -> dict[str, Any]:
    if not isinstance(value := _decoded(cell, place, where, "an object"), dict):
        raise _not_a(cell, place, where, "an object")
    return value


def _decoded(cell: Any, place: str, where: str, expected: str) -> Any:
    try:
        return decode(cell) if isinstance(cell, str) else cell
    except ValueError as error:
        raise _not_a(cell, place, where, expected, f" It is {not_json(error)}") from None


def _not_a(cell: Any, place: str, where: str, expected: str, cause: str = "") -> UserError:
    return UserError(f"{place}: found {reprlib.repr(cell)} in {where}. Give {expected}, as JSON.{cause}")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value


def without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
