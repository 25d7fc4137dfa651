"""Four small tasks and a tokenizer, made of text that ships with Python."""

import ast
import json
import sysconfig
import textwrap
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

VOCAB_SIZE = 1024

_EOS = "<|endoftext|>"
_TASK_CHARS = 300_000
# Short enough that a prompt and its response fit in 128 tokens.
_MAX_SIGNATURE_CHARS = 70
_MAX_SUMMARY_CHARS = 160
_MAX_FUNCTION_CHARS = 1200


def write_demo_corpus(folder: Path) -> dict[str, dict[str, Any]]:
    """Writes the task files and `tokenizer/`, and returns the `tasks:` section, with paths relative to `folder`.

    The same Python version gives the same files.
    """
    code, docstrings = _from_standard_library()
    corpus = {"code": code, "docs": _reference_paragraphs(), "docstrings": docstrings, "unicode": _character_names()}
    folder.mkdir(parents=True, exist_ok=True)
    texts: list[str] = []
    for name, records in corpus.items():
        kept = _spread(records)
        lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in kept)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8", newline="\n")
        texts += [text for record in kept for text in record.values()]
    _write_tokenizer(texts, folder / "tokenizer")
    return {
        "code": {"train": "code.jsonl", "text": "{code}"},
        "docs": {"train": "docs.jsonl", "text": "{text}"},
        "docstrings": {"train": "docstrings.jsonl", "prompt": "def {signature}:\n", "response": "{docstring}"},
        "unicode": {"train": "unicode.jsonl", "prompt": "{character} {code} is ", "response": "{name}"},
    }


def _from_standard_library() -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Functions without their docstrings, so that the two tasks do not share text, and signatures with them."""
    code, docstrings = [], []
    for function, lines in _functions():
        docstring = ast.get_docstring(function)
        source = lines[function.lineno - 1 : function.end_lineno]
        if docstring:
            first = function.body[0]
            source = lines[function.lineno - 1 : first.lineno - 1] + lines[first.end_lineno : function.end_lineno]
            signature = f"{function.name}({ast.unparse(function.args)})"
            summary = " ".join(docstring.split("\n\n")[0].split())
            if len(signature) <= _MAX_SIGNATURE_CHARS and len(summary) <= _MAX_SUMMARY_CHARS:
                docstrings.append({"signature": signature, "docstring": summary})
        if len(source) > 2 and sum(map(len, source)) <= _MAX_FUNCTION_CHARS:
            code.append({"code": textwrap.dedent("\n".join(source))})
    return code, docstrings


def _functions() -> Iterator[tuple[ast.FunctionDef, list[str]]]:
    # Parsed, not imported: importing some modules has effects.
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text(encoding="utf-8")
        lines = source.split("\n")
        for node in ast.parse(source).body:
            for member in node.body if isinstance(node, ast.ClassDef) else [node]:
                if isinstance(member, ast.FunctionDef):
                    yield member, lines


def _reference_paragraphs() -> list[dict[str, str]]:
    from pydoc_data.topics import topics

    paragraphs = (" ".join(text.split()) for name in sorted(topics) for text in topics[name].split("\n\n"))
    # Mostly letters: prose, rather than tables and grammar rules.
    return [{"text": text} for text in paragraphs if len(text) > 60 and sum(map(str.isalpha, text)) > 0.7 * len(text)]


def _character_names() -> list[dict[str, str]]:
    return [
        {"character": character, "code": f"U+{ord(character):04X}", "name": unicodedata.name(character)}
        for character in map(chr, range(0x21, 0x2C00))
        if unicodedata.category(character)[0] in "LNPS" and unicodedata.bidirectional(character) not in ("R", "AL")
    ]


def _spread(records: list[dict[str, str]]) -> list[dict[str, str]]:
    """Distinct records at even intervals, up to about the size of a task."""
    distinct = list({tuple(record.values()): record for record in records}.values())
    size = sum(len(text) for record in distinct for text in record.values())
    count = min(len(distinct), len(distinct) * _TASK_CHARS // max(size, 1))
    return [distinct[index * len(distinct) // count] for index in range(count)]


def _write_tokenizer(texts: list[str], folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=[_EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_EOS).save_pretrained(folder)
