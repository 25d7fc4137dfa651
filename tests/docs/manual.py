"""Reads the manual's pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "CHANGELOG.md", "docs/**/*.md", "examples/*.md", "experiments/*.md")
    for path in ROOT.glob(pattern)
)

_FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def sections(name):
    """The text under each second-level heading. What precedes the first is under the empty heading."""
    first, *rest = re.split(r"^## (.*)\n", page(name), flags=re.MULTILINE)
    return {"": first, **dict(zip(rest[::2], rest[1::2], strict=True))}


def blocks(name, language, heading=None):
    """The code blocks of a page or a section. A block without a language counts as shell, unless it is a formula."""
    text = page(name) if heading is None else sections(name)[heading]
    found = [(kind or "sh", body) for kind, body in _FENCE.findall(text)]
    found += [("sh", body) for body in _INDENTED.findall(_FENCE.sub("", text)) if " = " not in body]
    return [body for kind, body in found if kind == language]


def prose(name):
    return _FENCE.sub("", page(name))


def inline_code(name):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(name))]


def commands(name):
    """The words of each command in a page's shell blocks. A command goes on after a backslash, or inside quotes."""
    text = "".join(blocks(name, "sh")).replace("\\\n", " ")
    text = re.sub(r" < \S+$", "", text, flags=re.MULTILINE)  # its input is no argument
    lines = re.findall(r"(?:#.*|'[^']*'|.)+", text)
    return [words for line in lines if (words := shlex.split(line, comments=True))]
