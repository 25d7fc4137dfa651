"""Short chats of made-up words. Rendering them shows how a chat template writes each kind of turn."""

from typing import Any

from polymoe.data.chat.messages import REASONING, Message

ASKED, ASKED_AGAIN, ANSWERED, ANSWERED_AGAIN, THOUGHT = "ZqAsked", "ZqAgain", "ZqAnswered", "ZqMore", "ZqThought"
TOOL, FUNCTION, VALUE, RETURNED = "ZqTool", "ZqFunction", "ZqValue", "ZqReturned"
ARGUMENTS = {"key": VALUE}

QUESTION: Message = {"role": "user", "content": ASKED}
NEXT_QUESTION: Message = {"role": "user", "content": ASKED_AGAIN}
ANSWER: Message = {"role": "assistant", "content": ANSWERED}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": FUNCTION, "arguments": ARGUMENTS}}],
}
RESULT: Message = {"role": "tool", "content": RETURNED}
WITH_REASONING: Message = {REASONING: THOUGHT}

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}
]


def after(text: str, *words: str) -> str:
    """Returns what follows the last of the words, or nothing if the text has none."""
    ends = [text.rfind(word) + len(word) for word in words if word in text]
    return text[max(ends) :] if ends else ""
