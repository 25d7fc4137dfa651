"""A record's conversation, in the form that chat templates expect."""

import reprlib
from typing import Any

from polymoe.config import TaskConfig
from polymoe.data.records import Record, listing, plain_name
from polymoe.data.strict_json import decode, not_json
from polymoe.errors import UserError

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")

Message = dict[str, Any]


def read_messages(record: Record, column: str, task: TaskConfig) -> list[Message]:
    turns = _list_of_objects(record, column, "a list of messages, each with a role and content")
    return [_message(turn, task, f"{record.place}, message {number}") for number, turn in enumerate(turns, 1)]


def is_answer(message: Message) -> bool:
    """OpenAI's fine-tuning files give a weight of 0 to an assistant's turn that is only context, such as a mistake."""
    return message["role"] == "assistant" and message.get("weight") != 0


def read_tools(record: Record) -> list[dict[str, Any]] | None:
    """The tools that the conversation may call, from an optional `tools` column."""
    if not any(value for name, value in record.values.items() if plain_name(name) == "tools"):
        return None
    return _list_of_objects(record, "tools", "a list of tool schemas") or None


def _list_of_objects(record: Record, column: str, expected: str) -> list[dict[str, Any]]:
    value = cell = record.cell(column)
    cause = ""
    if isinstance(cell, str):
        # A table can hold a list only as JSON text.
        try:
            value = decode(cell) if cell.strip() else []
        except ValueError as error:
            cause = f" It is {not_json(error)}"
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise UserError(
            f"{record.place}: found {reprlib.repr(cell)} in column {column!r}. Give {expected}, as JSON.{cause}"
        )
    return value


def _message(turn: dict[str, Any], task: TaskConfig, place: str) -> Message:
    if task.role_key not in turn:
        raise UserError(f"{place}: no key {task.role_key!r}; found {listing(turn)}. Set the task's 'role_key'.")
    name = str(turn[task.role_key])
    role = task.roles.get(name) or task.roles.get(plain_name(name), plain_name(name))
    if role not in ROLES:
        raise UserError(
            f"{place}: unknown role {reprlib.repr(task.roles.get(name, name))}. Map it to one of {', '.join(ROLES)} "
            "with the task's 'roles', such as {human: user, gpt: assistant}."
        )
    own_keys = task.role_key, task.content_key
    extras = {key: value for key, value in turn.items() if key not in own_keys and value is not None}
    return extras | {"role": role, "content": _content(turn, task.content_key, place)}


def _content(turn: dict[str, Any], key: str, place: str) -> str:
    content = turn.get(key)
    if isinstance(content, str):
        return content
    if content is None and turn.get("tool_calls"):
        return ""
    if key not in turn:
        raise UserError(f"{place}: no key {key!r}; found {listing(turn)}. Set the task's 'content_key'.")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    found = "null" if content is None else reprlib.repr(content)
    raise UserError(f"{place}: found {found} as the {key!r}. Put text there, or remove the record.")
