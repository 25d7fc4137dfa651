"""What a conversation teaches, whatever its layout and the chat template. docs/chats.md gives the rules."""

from polymoe.data.chat.messages import Chat, is_answer
from polymoe.data.chat.replies import Reply, ReplyFormat
from polymoe.data.chat.targets import chat_examples
from polymoe.data.chat.template import ChatTemplate

__all__ = ["Chat", "ChatTemplate", "Reply", "ReplyFormat", "chat_examples", "is_answer"]
