"""Which files of a folder or an archive hold the data, and which split each belongs to.

The names are those of the Hugging Face hub, whose library would load far too slowly for the first check of a config.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from polymoe.data.readers.data_file import DataFile
from polymoe.errors import UserError

TRAIN, VALIDATION, TEST = "train", "validation", "test"
NAME_THEM = "Name the files that you mean, with a list or a pattern."

_SPLIT_WORDS = {
    TRAIN: re.compile(r"train(ing)?(set|data)?"),
    VALIDATION: re.compile(r"(validation|valid|val|dev)(set|data)?"),
    TEST: re.compile(r"(test|testing|eval|evaluation|holdout|heldout)(set|data)?"),
}
_WORD = re.compile(r"[Hh](?:old|eld)[-_ ]?[Oo]ut|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HUB_SHARD = re.compile(r"(.+?)-\d{5}-of-\d{5}.*")
_ABOUT_THE_DATA = re.compile(
    r"(readme([-_.][a-z]+)?|licen[cs]e|copying|notice|changelog|citation|data(set)?_?card)\.(md|txt|rst|cff)"
    r"|readme|licen[cs]e|copying|notice|dummy_data\.zip|_success|_(common_)?metadata"
    r"|(dataset[-_]?)?(meta(data)?|manifest)\.\w+"
    r"|(dataset_infos?|dataset_dict|datapackage|croissant|config|info|schema|stats|statistics)\.json",
    re.IGNORECASE,
)
_CARD = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)


def is_about_the_data(file: DataFile) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(file.path.name))


def without_leftovers(files: Sequence[DataFile]) -> list[DataFile]:
    """A folder of `save_to_disk` lists its shards. Other Arrow files there are cached results of `map` and `filter`."""
    by_path, listed = {file.path: file for file in files}, dict[Path, set[Path]]()
    for state in (file for file in files if file.path.name == "state.json"):
        with state.open() as stream, suppress(ValueError, LookupError, TypeError):
            listed[state.path.parent] = {state.path.with_name(f["filename"]) for f in json.load(stream)["_data_files"]}
    for folder, paths in listed.items():
        if absent := paths - by_path.keys():
            raise UserError(f"{min(absent)}: does not exist, but {folder / 'state.json'} lists it. Copy it again.")
    return [file for file in files if file.path in listed.get(file.path.parent, (file.path,))]


class Splits:
    """Goes by what the data set in `root` declares, and otherwise by the names below `root`."""

    def __init__(self, root: Path, files: Sequence[DataFile]) -> None:
        self._root = root
        self._declared = [pair for file in files if file.path.parent == root for pair in _declarations(file)]

    def of(self, file: DataFile) -> str | None:
        return self._place(file)[0]

    def choose(self, files: Sequence[DataFile], wanted: Sequence[str], key: str) -> list[DataFile]:
        """Returns the files of the first of the `wanted` splits that has some, or all if there are no splits."""
        by_split: dict[str | None, list[DataFile]] = defaultdict(list)
        for file in files:
            by_split[self.of(file)].append(file)
        unnamed = by_split.pop(None, [])
        if not by_split:
            return unnamed
        if not (chosen := next((by_split[split] for split in wanted if split in by_split), None)):
            found = ", ".join(f"{split} ({self._short(each[0])})" for split, each in by_split.items())
            raise UserError(f"{key}: {self._root} has no {' or '.join(wanted)} split; found {found}. {NAME_THEM}")
        # One of another format is no shard, but something like a list of labels.
        if stray := next((file for file in unnamed if file.extension == chosen[0].extension), None):
            raise UserError(
                f"{key}: in {self._root}, {self._short(chosen[0])} is named for a split, but {self._short(stray)} is "
                f"not. {NAME_THEM}"
            )
        if other := next((file for file in chosen if self._place(file) != self._place(chosen[0])), None):
            raise UserError(
                f"{key}: {self._root} holds several subsets, such as {self._short(chosen[0])} and "
                f"{self._short(other)}. Name the folder of one, or the files with a list or a pattern."
            )
        return chosen

    def _short(self, file: DataFile) -> str:
        return file.path.relative_to(self._root).as_posix()

    def _place(self, file: DataFile) -> tuple[str | None, Any]:
        """Returns the file's split, and what tells its subset from others."""
        path = self._short(file)
        for pattern, subset, name in self._declared:
            if fnmatchcase(path, pattern):
                return _split_named(name) or name, (subset, name)
        parts = path.split("/")
        for depth, part in enumerate(parts):
            if split := _split_named(part):
                shard = _HUB_SHARD.fullmatch(part)
                return split, (parts[:depth], shard[1] if shard and shard[1] != split else None)
        return None, None


def _split_named(name: str) -> str | None:
    """A name such as train_test_split tells nothing."""
    words = [re.sub("[-_ ]", "", word).lower() for word in _WORD.findall(name)]
    found = [split for split, pattern in _SPLIT_WORDS.items() if any(map(pattern.fullmatch, words))]
    return None if not found or (TRAIN in found and len(found) > 1) else found[0]


def _declarations(file: DataFile) -> Iterator[tuple[str, str, str]]:
    """Yields a pattern, its subset and its split. A file that is not laid out as the hub's declares nothing."""
    if file.path.name not in ("dataset_dict.json", "README.md"):
        return
    with file.open() as stream, suppress(ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        text = stream.read().decode("utf-8-sig")
        if file.path.name == "dataset_dict.json":
            yield from ((f"{name}/*", "", str(name)) for name in json.loads(text)["splits"])
        elif card := _CARD.match(text):
            for subset in yaml.safe_load(card[1])["configs"]:
                for entry in subset.get("data_files", ()):
                    if isinstance(entry, dict):
                        for pattern in entry["path"] if isinstance(entry["path"], list) else [entry["path"]]:
                            yield pattern.removeprefix("./"), str(subset.get("config_name")), str(entry["split"])
