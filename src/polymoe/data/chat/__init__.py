"""What a conversation teaches, whatever its layout and the chat template. docs/reference/chats.md gives the rules."""

from polymoe.data.chat.messages import Chat, is_answer
from polymoe.data.chat.template import ChatTemplate, chat_examples
from polymoe.data.chat.turn_format import Reply, ReplyFormat

__all__ = ["Chat", "ChatTemplate", "Reply", "ReplyFormat", "chat_examples", "is_answer"]
