"""A source's paths, patterns, folders and archives to its files, in an order that is the same on every host."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NoReturn

from polymoe.config import HubSource
from polymoe.data.readers.data_file import DataFile, zip_members
from polymoe.data.readers.splits import NAME_THEM, TEST, TRAIN, VALIDATION, Splits, is_about_the_data, without_leftovers
from polymoe.data.records import listing
from polymoe.errors import UserError, suggest
from polymoe.store.ownership import is_free, is_manifest

FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
    ".md": "text",
}
# These may well hold records, so a folder is refused for them and not read in part.
_UNREADABLE = {".7z", ".br", ".lz4", ".lzma", ".rar", ".tar", ".tgz", ".part", ".crdownload"}
_PATTERN = re.compile(r"[*?]|\[.+\]")
_MISSING_FIX = "Check the path, which is relative to the config file; for a hub data set, write {hub: NAME}."


def find_files(
    location: Path | Sequence[Path], key: str, has_format: bool = False, evaluated: Iterable[DataFile] = ()
) -> list[DataFile]:
    """`key` is the setting, such as "tasks.math.train". With `has_format`, extensions do not tell what is data.

    A folder or a pattern leaves out the `evaluated` files, unless it has no others.
    """
    finder, found = _Finder(key, has_format, evaluated), dict[tuple[Path, str], DataFile]()
    try:
        for path in _paths(location):
            for file in finder.files(path):
                found.setdefault(file.identity, file)
    except OSError as error:
        raise UserError(
            f"{key}: cannot read {error.filename} ({error.strerror}). Check the path and its permissions."
        ) from None
    return list(found.values())


def files_on_disk(location: Path | Sequence[Path] | HubSource | None) -> list[Path]:
    """Returns whatever files a source names, of any split or kind. What does not exist is left out."""
    files: list[Path] = []
    for path in _paths(location):
        with suppress(OSError):
            root, pattern = _root_and_pattern(path)
            for match in _matches(root, pattern) if pattern and root.is_dir() else [root]:
                files += _walk(match) if match.is_dir() else [match]
    return files


def is_read_from(location: Path | Sequence[Path] | HubSource | None, folder: Path) -> bool:
    """Says whether a source is this folder, or a pattern that begins there."""
    return any(_root_and_pattern(path)[0].resolve() == folder.resolve() for path in _paths(location))


def _paths(location: Path | Sequence[Path] | HubSource | None) -> Sequence[Path]:
    return [location] if isinstance(location, Path) else location if isinstance(location, Sequence) else []


class _Finder:
    def __init__(self, key: str, has_format: bool, evaluated: Iterable[DataFile]) -> None:
        self._key, self._has_format, self._evaluated = key, has_format, {file.identity for file in evaluated}
        self._wanted = [TRAIN] if key.endswith(".train") else [VALIDATION, TEST]

    def files(self, path: Path) -> list[DataFile]:
        root, pattern = _root_and_pattern(path)
        if root.is_dir() and not pattern:
            return self._of_folder(root, self._opened(_walk(root)))
        if _is_zip(root):
            return self._of_archive(root, pattern)
        if not pattern:
            return self._opened([root])
        if re.search(r"\{.*(,|\.\.).*\}", pattern):
            raise UserError(f"{self._key}: {path} has braces, which are no pattern here. Use * or [0-9], or a list.")
        if not _PATTERN.search(pattern):
            others = [other.name for other in root.iterdir()] if root.is_dir() else []
            raise UserError(
                f"{self._key}: {path} does not exist. {suggest(Path(pattern).parts[0], others, _MISSING_FIX)}"
            )
        files: list[DataFile] = []
        for match in _matches(root, pattern):
            is_whole = match.is_dir() or _is_zip(match)
            opened = self._opened(_walk(match) if match.is_dir() else [match])
            files += self._data_among(opened) if is_whole else opened
        return self._of_pattern(root, pattern, files, (other.name for other in root.glob("*")))

    def _opened(self, paths: Iterable[Path]) -> list[DataFile]:
        """A zip archive stands for its members."""
        files: list[DataFile] = []
        for path in paths:
            if _is_zip(path) and not is_about_the_data(DataFile(path)):
                files += _visible_members(path)
            else:
                files.append(DataFile(path))
        return files

    def _data_among(self, files: Sequence[DataFile]) -> list[DataFile]:
        files = [file for file in without_leftovers(files) if not is_about_the_data(file)]
        known = FORMATS.keys() | _UNREADABLE
        return [file for file in files if self._has_format or file.extension in known or file.plain_path != file.path]

    def _not_evaluated(self, files: list[DataFile]) -> list[DataFile]:
        return [file for file in files if file.identity not in self._evaluated] or files

    def _of_archive(self, root: Path, pattern: str) -> list[DataFile]:
        members = _visible_members(root)
        if not pattern:
            # Such an archive is a compressed file, whatever its member is called.
            others = [file for file in members if not is_about_the_data(file)]
            return others if len(others) == 1 else self._of_folder(root, members)
        if named := [file for file in members if file.path == root / pattern]:
            return named
        if below := [file for file in members if file.path.is_relative_to(root / pattern)]:
            return self._of_folder(root / pattern, below)
        names = [file.path.relative_to(root).as_posix() for file in members]
        matches = [file for file, name in zip(members, names, strict=True) if fnmatchcase(name, pattern)]
        return self._of_pattern(root, pattern, matches, names)

    def _of_folder(self, root: Path, everything: Sequence[DataFile]) -> list[DataFile]:
        files = self._not_evaluated(self._data_among(everything))
        if not (files := Splits(root, everything).choose(files, self._wanted, self._key)):
            raise UserError(
                f"{self._key}: {root} holds no data file; found {listing((f.path.name for f in everything), 5)}. "
                f"Check the path, or set 'format' if the files end in none of {', '.join(FORMATS)}."
            )
        kinds = {FORMATS.get(file.extension, file.extension): file for file in reversed(files)}
        if len(kinds) > 1:
            one, other, *_ = reversed(kinds.values())
            raise UserError(f"{self._key}: {root} holds several formats, such as {one} and {other}. {NAME_THEM}")
        return self._without_copies(files)

    def _of_pattern(self, root: Path, pattern: str, files: list[DataFile], names: Iterable[str]) -> list[DataFile]:
        if not (files := self._not_evaluated([file for file in files if not is_about_the_data(file)])):
            raise UserError(
                f"{self._key}: the pattern {root / pattern} matches no data file; {root} holds "
                f"{listing(sorted(names), 5)}. Correct the pattern, which is relative to the config file."
            )
        if TRAIN in self._wanted:
            splits = Splits(root, [])
            by_split = {splits.of(file): file for file in reversed(files)}
            if TRAIN in by_split and (held := by_split.get(TEST) or by_split.get(VALIDATION)):
                raise UserError(
                    f"{self._key}: the pattern {root / pattern} matches {held} as well as {by_split[TRAIN]}. Narrow "
                    "it to the train split, or give a list to train on both."
                )
        return self._without_copies(files)

    def _without_copies(self, files: list[DataFile]) -> list[DataFile]:
        """A file beside its compressed copy would be trained on twice."""
        seen: dict[Path, DataFile] = {}
        for file in files:
            unpacked = file.plain_path if file.archive is None else file.on_disk.parent / file.member
            first = seen.setdefault(unpacked, file)
            # Archives that are shards of one set may give their members one name.
            if first.path != file.path and None in (first.archive, file.archive):
                raise UserError(f"{self._key}: {first} and {file} seem to be copies of one file. {NAME_THEM}")
        return files


def _root_and_pattern(path: Path) -> tuple[Path, str]:
    """What exists is taken as it is written, so the name of a real file or folder is never read as a pattern."""
    root = next(part for part in (path, *path.parents) if os.path.lexists(part))
    return root, "" if root == path else path.relative_to(root).as_posix()


def _matches(root: Path, pattern: str) -> list[Path]:
    # Unlike Path.glob, this leaves out hidden files, as a shell does.
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    outside = (name for name in names if not any(_is_run(root / part) for part in Path(name, "_").parents[:-1]))
    return sorted((root / name for name in outside), key=_natural_order)


def _walk(folder: Path) -> list[Path]:
    def fail(error: OSError) -> NoReturn:
        raise error

    def paths() -> Iterator[Path]:
        for place, folders, names in os.walk(folder, onerror=fail, followlinks=True):
            here = Path(place)
            # A link to a folder above would lead round and round.
            above = {each.resolve() for each in (here, *here.parents)}
            visible = (name for name in folders if not (_is_hidden(name) or _is_run(here / name)))
            folders[:] = [name for name in visible if (here / name).resolve() not in above]
            yield from (here / name for name in names if not _is_hidden(name))

    return sorted(paths(), key=_natural_order)


def _visible_members(archive: Path) -> list[DataFile]:
    members = [file for file in zip_members(archive) if not any(map(_is_hidden, file.path.relative_to(archive).parts))]
    return sorted(members, key=lambda file: _natural_order(file.path))


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def _is_run(folder: Path) -> bool:
    """A run's own log and metrics would otherwise join its data, and it could not resume."""
    manifest = folder / "run.json"
    return not is_free(manifest) and is_free(manifest, is_manifest)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _natural_order(path: Path) -> list[tuple[list[str | int], str]]:
    """Part 2 comes before part 10."""
    return [
        ([int(run) if index % 2 else run for index, run in enumerate(re.split("([0-9]+)", part))], part)
        for part in path.parts
    ]
