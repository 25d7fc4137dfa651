"""Reads the answer and the reasoning out of what a model has written."""

from typing import NamedTuple

from polymoe.data.chat.messages import split_reasoning


class Reply(NamedTuple):
    answer: str
    reasoning: str = ""


class ReplyFormat(NamedTuple):
    """A model writes `before_reasoning`, its reasoning and `after_reasoning`, if it reasons. One of `before_answer`,
    the answer and `after_answer` follow. `before_reasoning` is empty where the generation prompt has that part."""

    before_reasoning: str = ""
    after_reasoning: str = ""
    before_answer: tuple[str, ...] = ()
    after_answer: str = ""
    header: str = ""  # the model writes this itself where the generation prompt lacks it

    def read(self, text: str) -> Reply:
        reasoning, answer = "", (text := text.removeprefix(self.header))
        if self.after_reasoning:
            thought, closed, rest = text.partition(self.after_reasoning)
            # Reasoning that was cut short is no answer.
            if text.lstrip().startswith(self.before_reasoning) and (closed or not self._opens_answer(text)):
                reasoning, answer = thought.lstrip().removeprefix(self.before_reasoning).strip(), rest.lstrip()
        if opening := self._opens_answer(answer):
            answer = answer.lstrip().removeprefix(opening).lstrip()
        if self.after_answer:
            # A model that has not learnt to stop writes on after it.
            has_stopped = answer.rstrip().endswith(self.after_answer)
            answer = (answer.rpartition if has_stopped else answer.partition)(self.after_answer)[0]
        if not reasoning:
            reasoning, answer = split_reasoning(answer)
        return Reply(answer, reasoning)

    def _opens_answer(self, text: str) -> str:
        return max((words for words in self.before_answer if text.lstrip().startswith(words)), key=len, default="")
