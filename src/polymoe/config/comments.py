"""Tells a comment from the rest of an unquoted template, which YAML drops from its first " #" on."""

import re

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
