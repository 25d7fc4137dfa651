"""YAML as people expect it: `1e-4` is a number, `no` is a word, and a repeated key is a mistake."""

import re
from functools import cached_property
from typing import Any, ClassVar

import yaml
from yaml.reader import ReaderError

from polymoe.errors import UserError, brief

# Settings whose text may well hold a "#": an order's number, a heading, GSM8K's "####".
TEXT_KEYS = frozenset({"prompt", "response", "text", "answer_pattern", "stop", "delimiter"})

_COMMENT = re.compile(r"([ \t]+)(#.*)")
_COLUMN = re.compile(r"\{[^{}]+\}")


def lost_text(value: str, rest_of_line: str) -> str | None:
    """What follows `value` as a comment, unless it clearly is one.

    A comment is "#", a space and words. It names no further column, unless two spaces set it apart from a template.
    """
    if not (found := _COMMENT.match(rest_of_line)):
        return None
    gap, comment = found[1], found[2].rstrip()
    columns = set(_COLUMN.findall(value))
    is_set_apart = gap != " " and bool(columns)
    is_comment = comment.startswith(("# ", "#\t")) and (is_set_apart or columns.issuperset(_COLUMN.findall(comment)))
    return None if is_comment else comment


MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARS = 1 << 20
_LONG = 1 << 16  # characters, which PyYAML's own parser needs up to half a second for

PAST_THE_LIMIT = f"past the limit for a config of {MAX_DEPTH} levels, {MAX_VALUES:,} values and 1 MiB of text."
_TAG = "tag:yaml.org,2002:"

# YAML 1.1 reads a task named `no` as false, `010` as 8 and `1e-4` as text. These patterns follow YAML 1.2.
_SCALARS = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
}
# By a word of the parser's complaint.
_FIXES = {
    "escape": "Between double quotes, a backslash starts an escape: use single quotes, or double it.",
    "a tab": "Replace the tab with spaces.",
    "alias": "Define the anchor first, or quote text that starts with '*'.",
    "tag": "Tags are not supported: quote text that starts with '!'.",
}
_LINE_END = re.compile("\r\n|[\r\n\x85\u2028\u2029]")
_ESCAPED_HALF = re.compile(r"\\u[dD][89a-fA-F]")
_USUAL_FIX = "Indent with spaces, and quote text with braces or colons."


class TypedFloat(float):
    """Remembers how it was typed, since in a setting that takes text, `3.10` is not `3.1`."""

    text: str


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }
    _depth = _values = 0

    def __init__(self, text: str, name: str, bare: Any) -> None:
        super().__init__(text)
        self.name, self._text, self._bare = name, text, bare

    @cached_property
    def lines(self) -> list[str]:
        return _LINE_END.split(self._text)

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stops at the limits, without parsing the rest."""
        self._depth += 1
        self._values += not (isinstance(parent, yaml.MappingNode) and index is None)  # keys do not count
        if self._depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise UserError(f"{self.name}, line {self.peek_event().start_mark.line + 1}: {PAST_THE_LIMIT}")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(index, yaml.ScalarNode) and index.value in TEXT_KEYS:
            self._refuse_cut_text(index.value, node)
        return node

    def _refuse_cut_text(self, key: str, node: Any) -> None:
        if not isinstance(node, yaml.ScalarNode) or node.style:
            return
        end: Any = node.end_mark
        if lost := lost_text(node.value, self.lines[end.line][end.column :]):
            raise UserError(
                f"{self.name}, line {end.line + 1}: YAML takes {brief(lost)} for a comment, which leaves "
                f"{brief(node.value)} as the {key}. Put all of the text in quotes, and any comment after them."
            )

    def construct_null(self, node: yaml.ScalarNode) -> Any:
        return None if node.value else self._bare

    def construct_scalar(self, node: Any) -> str:
        """JSON, which is YAML too, escapes a character such as an emoji in two halves."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_typed_float(self, node: yaml.ScalarNode) -> float:
        number = TypedFloat(self.construct_yaml_float(node))
        number.text = node.value
        return number


_Loader.add_constructor(_TAG + "float", _Loader.construct_typed_float)
_Loader.add_constructor(_TAG + "null", _Loader.construct_null)


class _QuickLoader(_Loader):
    """Takes its events from libyaml, where PyYAML has it. Nodes are still composed here, to keep the limits."""

    def __init__(self, text: str, name: str, bare: Any) -> None:
        super().__init__(text, name, bare)
        if yaml.__with_libyaml__:
            parser = yaml.CBaseLoader(text)
            for method in ("check_event", "peek_event", "get_event"):
                setattr(self, method, getattr(parser, method))


class _Dumper(yaml.SafeDumper):
    # Quotes exactly the text that the loader would read as something else.
    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


_Dumper.add_representer(TypedFloat, _Dumper.represent_float)


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_yaml(text: str, name: str, bare: Any = None) -> Any:
    """`bare` stands for the value of a key that has nothing after it, not even `null`."""
    # PyYAML's own parser explains mistakes better, and only it reads the escaped halves of a character.
    is_quick = len(text) > _LONG and not _ESCAPED_HALF.search(text)
    try:
        return _load((_QuickLoader if is_quick else _Loader)(text, name, bare))
    except yaml.MarkedYAMLError as error:
        raise UserError(name + _explained(error, _LINE_END.split(text))) from None
    except ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise UserError(
            f"{name}, line {line_number}: found {text[error.position]!r}, which YAML does not allow. Remove it, or "
            "save the config as UTF-8."
        ) from None
    except UserError:
        raise
    except (ValueError, LookupError, AttributeError, OverflowError, TypeError) as error:
        raise UserError(f"{name}: not valid YAML ({error}). Remove the tag or escape that does not fit.") from None


def _explained(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    place, problem = "", str(error.problem)
    if mark := error.problem_mark:
        number = min(mark.line + 1, len(lines))  # libyaml ends the last line itself
        place = f", line {number}"
        if lines[number - 1].startswith("\t", mark.column):
            problem = "found a tab"
    fix = next((fix for word, fix in _FIXES.items() if word in problem), _USUAL_FIX)
    return f"{place}: not valid YAML ({problem}). {fix}"


def _load(loader: _Loader) -> Any:
    root = _only_document(loader)
    if root is None:
        return None
    _check_tree(root, loader.name)
    return loader.construct_document(root)


def _only_document(loader: _Loader) -> yaml.Node | None:
    """A stray `---` starts an empty one, which does no harm."""
    root = None
    while loader.check_node():
        node: Any = loader.get_node()
        if node.tag == _TAG + "null":
            continue
        if root is not None:
            raise UserError(
                f"{loader.name}, line {node.start_mark.line + 1}: found a second document. Remove the '---' above it."
            )
        root = node
    return root


def _check_tree(root: yaml.Node, name: str) -> None:
    """Walks aliases as often as they are used, so that the limits hold for the expanded config."""
    pending, values, chars = [(root, 1)], 0, 0
    while pending:
        node, depth = pending.pop()
        values += 1
        if isinstance(node, yaml.ScalarNode):
            chars += len(node.value)
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        else:
            _settle_keys(node, name)
            chars += sum(len(key.value) for key, _ in node.value)
            pending += [(value, depth + 1) for _, value in node.value]
        if depth > MAX_DEPTH or values > MAX_VALUES or chars > MAX_CHARS:
            raise UserError(f"{name}: {PAST_THE_LIMIT}")


def _settle_keys(mapping: yaml.Node, name: str) -> None:
    """Keys are names, so a task may be called `true` or `3.10`."""
    seen = set()
    for key, _ in mapping.value:
        place = f"{name}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{place}: found braces or brackets as a key. Put the text in quotes.")
        if key.value in seen:
            raise UserError(f"{place}: the key {key.value!r} appears twice. Keep one.")
        seen.add(key.value)
        if key.tag.removeprefix(_TAG) in ("bool", "int", "float", "null"):
            key.tag = _TAG + "str"
