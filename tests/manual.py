"""Reads README.md and the pages under docs/."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def all_blocks(name):
    """Each block's language and text. One without a language counts as shell, unless it is a formula."""
    text = page(name)
    fenced = [("sh" if language in ("", "bash") else language, body) for language, body in _FENCE.findall(text)]
    return fenced + [("sh", body) for body in _INDENTED.findall(_FENCE.sub("", text)) if " = " not in body]


def blocks(name, language):
    return [body for found, body in all_blocks(name) if found == language]


def prose(name):
    return _FENCE.sub("", page(name))


def inline_code(name):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(name))]


def commands(block):
    """The words of each one."""
    lines = block.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]
