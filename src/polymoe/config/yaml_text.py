"""YAML as people expect it: `1e-4` is a number, `no` is a word, and a repeated key is a mistake.

The parser is libyaml, as PyYAML ships it. Parsers written in Python take many seconds to refuse a large file.
"""

import math
import re
from typing import Any, ClassVar, NoReturn, Self

import yaml
from yaml.composer import Composer
from yaml.reader import Reader

from polymoe.errors import UserError, brief

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARS = 1 << 20

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads a task named `no` as false, `010` as 8 and `1e-4` as text. These patterns follow YAML 1.2.
_SCALARS = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
}
# The text of these settings may well hold a "#": an order's number, a heading, GSM8K's "####".
_TEXT_KEYS = frozenset({"prompt", "response", "system", "text", "answer_pattern", "stop", "delimiter"})
_COMMENT = re.compile(r"([ \t]+)(#.*)")
_COLUMN = re.compile(r"\{[^{}]+\}")
_LINE_END = re.compile("\r\n|[\r\n\x85\u2028\u2029]")
# The fix for a syntax error goes by the character at which the parser stopped.
_FIXES = {
    "\t": "Replace the tab with spaces.",
    "*": "Define the anchor first, or quote text that starts with '*'.",
    "!": "Tags are not supported: quote text that starts with '!'.",
    "\\": "Between double quotes, a backslash starts an escape: use single quotes, or double it.",
}
# These noncharacters stand in for what `_masked` hides from the parser, and for a U+FDEF of the text itself.
_COLON, _HALF, _LITERAL = "\ufdd1\ufdef", "\ufdd2\ufdef", "\ufdd3\ufdef"
_MASKED_HALF = re.compile(f"\ufdd0{_HALF}(....)")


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


def parse_yaml(text: str, name: str, bare: Any = None) -> Any:
    """Messages start with `name`. A key that has nothing after it, not even `null`, gets the value `bare`."""
    if found := Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise UserError(
            f"{name}, line {line}: found {found[0]!r}, which YAML does not allow. Remove it, or save the config as "
            "UTF-8."
        )
    loader = _Loader(_masked(text), name, bare)
    try:
        return loader.only_document()
    except yaml.MarkedYAMLError as error:
        loader.refuse(error)
    except UserError:
        raise
    except (ValueError, LookupError, AttributeError, OverflowError, TypeError) as error:
        raise UserError(f"{name}: not valid YAML ({error}). Remove the tag or escape that does not fit.") from None


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def check_limits(place: str, depth: float, values: int, chars: int = 0) -> None:
    if depth > MAX_DEPTH or values > MAX_VALUES or chars > MAX_CHARS:
        raise UserError(
            f"{place}: past the limit for a config of {MAX_DEPTH} levels, {MAX_VALUES:,} values and 1 MiB of text."
        )


class _Loader(Composer, yaml.CSafeLoader):
    """Nodes are composed in Python, so that parsing stops at the first one that is past a limit."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def __init__(self, text: str, name: str, bare: Any) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._name, self._bare, self._lines = name, bare, _LINE_END.split(text + "\n")
        self._depth = self._values = self._chars = 0

    def only_document(self) -> Any:
        """A stray `---` starts an empty document, which does no harm."""
        root = None
        while self.check_node():
            node: Any = self.get_node()
            if node.tag == _TAG + "null":
                continue
            if root is not None:
                raise UserError(f"{self._place(node.start_mark)}: found a second document. Remove the '---' above it.")
            root = node
        return None if root is None else self.construct_document(root)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        is_alias = isinstance(event, yaml.AliasEvent)
        self._depth += 1
        item = self.anchors.get(event.anchor, event) if is_alias else event
        self._count(item, self._depth, is_key, self._place(event.start_mark))
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.MappingStartEvent):
            self._check_keys(node)
        elif isinstance(event, yaml.ScalarEvent):
            node.value = _unmasked(node.value.removesuffix(_COLON) if is_key else node.value)
        if isinstance(index, yaml.ScalarNode) and index.value in _TEXT_KEYS:
            self._refuse_cut_text(index.value, node)
        return node

    def _count(self, item: Any, depth: int, is_key: bool, place: str) -> None:
        """The item is a new value's event, or the node that an alias repeats and that counts again in full."""
        content = getattr(item, "value", "")
        self._values += not is_key
        self._chars += len(content) if isinstance(content, str) else 0
        # A node that has not ended yet contains itself.
        check_limits(place, math.inf if item.end_mark is None else depth, self._values, self._chars)
        if isinstance(item, yaml.SequenceNode):
            for inner in item.value:
                self._count(inner, depth + 1, False, place)
        elif isinstance(item, yaml.MappingNode):
            for key, inner in item.value:
                self._count(key, depth + 1, True, place)
                self._count(inner, depth + 1, False, place)

    def _check_keys(self, mapping: yaml.MappingNode) -> None:
        """Keys become text, so a task may be called `true` or `3.10`."""
        seen = set()
        for key, _ in mapping.value:
            place = self._place(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{place}: found braces or brackets as a key. Put the text in quotes.")
            if key.value in seen:
                raise UserError(f"{place}: the key {key.value!r} appears twice. Keep one.")
            seen.add(key.value)
            if key.tag.removeprefix(_TAG) in ("bool", "int", "float", "null"):
                key.tag = _TAG + "str"

    def _refuse_cut_text(self, key: str, node: Any) -> None:
        """A true comment is "#", a space and words. It names no further column, unless two spaces set it apart."""
        end = node.end_mark
        if not isinstance(node, yaml.ScalarNode) or node.style:
            return
        if not (found := _COMMENT.match(self._lines[end.line], end.column)):
            return
        comment, columns = _unmasked(found[2].rstrip()), set(_COLUMN.findall(node.value))
        is_set_apart = found[1] != " " and bool(columns)
        if not (comment.startswith(("# ", "#\t")) and (is_set_apart or columns.issuperset(_COLUMN.findall(comment)))):
            raise UserError(
                f"{self._place(end)}: YAML takes {brief(comment)} for a comment, which leaves {brief(node.value)} as "
                f"the {key}. Put all of the text in quotes, and any comment after them."
            )

    def construct_null(self, node: yaml.ScalarNode) -> Any:
        return None if node.value else self._bare

    def construct_float(self, node: yaml.ScalarNode) -> float:
        return WrittenFloat(node.value) if math.isfinite(number := self.construct_yaml_float(node)) else number

    def refuse(self, error: yaml.MarkedYAMLError) -> NoReturn:
        stop: Any = error.problem_mark
        line = self._lines[stop.line]
        # libyaml reads ahead in a line, and so may meet its own limit on open brackets before ours.
        depth = sum((char in "[{") - (char in "]}") for char in line[: stop.column])
        check_limits(self._place(stop), depth, self._values)
        # In an alias or an escape, the parser stops up to two characters after its start.
        near = reversed(line[max(stop.column - 2, 0) : stop.column + 1])
        usual = "Indent with spaces, put one after a key's colon, and quote text with braces or colons."
        fix = next((_FIXES[char] for char in near if char in _FIXES), usual)
        char = line[stop.column : stop.column + 1]
        problem = "found a tab" if char == "\t" else f"{error.problem}, at {char!r}" if char else error.problem
        raise UserError(f"{self._place(stop)}: not valid YAML ({problem}). {fix}") from None

    def _place(self, mark: Any) -> str:
        return f"{self._name}, line {min(mark.line + 1, len(self._lines) - 1)}"  # libyaml ends the last line itself


class _Dumper(yaml.SafeDumper):
    # It quotes exactly the text that the loader would read as something else.
    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


_Loader.add_constructor(_TAG + "float", _Loader.construct_float)
_Loader.add_constructor(_TAG + "null", _Loader.construct_null)
_Dumper.add_representer(WrittenFloat, lambda dumper, number: dumper.represent_float(float(number)))


def _masked(text: str) -> str:
    """libyaml refuses two valid forms: a bare key in `{lora:}`, and an emoji that JSON has escaped in two halves."""
    text = text.replace("\ufdef", _LITERAL)
    text = re.sub(r"(?<=\w):(?=[,}])", _COLON, text)
    return re.sub(r"\\u(?=[dD][89a-fA-F][0-9a-fA-F]{2})", rf"\\ufdd0{_HALF}", text)


def _unmasked(scalar: str) -> str:
    if scalar.isascii():
        return scalar
    scalar = scalar.replace(_COLON, ":").replace(rf"\ufdd0{_HALF}", r"\u")  # where a backslash is no escape
    scalar = _MASKED_HALF.sub(lambda half: chr(int(half[1], 16)), scalar).replace(_LITERAL, "\ufdef")
    return scalar.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
