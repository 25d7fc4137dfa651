"""A number that remembers its spelling, for configs and data files alike."""

from typing import Self


class WrittenFloat(float):
    """A float that prints as its file has it. Where it is used as text, `3.10` is not `3.1`."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._text,)
