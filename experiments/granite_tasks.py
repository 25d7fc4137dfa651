"""Granite and eight public tasks, as sections of a config. experiments/README.md says which files they read."""

from pathlib import Path
from typing import Any

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Each task's file extension, and how its records become examples.
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "gsm8k": ("jsonl", {"prompt": "{question}", "response": "{answer}"}),
    "svamp": ("json", {"prompt": "{Body} {Question}", "response": "{Equation} = {Answer}"}),
    "mbpp": ("jsonl", {"prompt": "{text}", "response": "{code}"}),
    "banking77": ("csv", {"prompt": "What is the intent of this message to a bank?\n{text}", "response": "{category}"}),
    "tatoeba_en_zh": (
        "tsv",
        {"columns": ["en", "zh", "credit"], "prompt": "Translate into Chinese: {en}", "response": "{zh}"},
    ),
    "shakespeare": ("txt", {}),
    "taskmaster4_coffee": ("json", {"messages": "utterances", "role_key": "speaker", "content_key": "text"}),
    "mts_dialog": ("csv", {"prompt": "Write a clinical note on this visit.\n{dialogue}", "response": "{section_text}"}),
}


def task_sections(data: Path) -> dict[str, dict[str, Any]]:
    """Returns a config's `tasks`. `data` has a folder for each, with a train and an eval file."""
    return {
        name: {side: str(data.resolve() / name / f"{side}.{suffix}") for side in ("train", "eval")} | examples
        for name, (suffix, examples) in TASKS.items()
    }
