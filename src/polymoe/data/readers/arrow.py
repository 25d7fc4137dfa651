"""Parquet files and hub data sets, which both arrive as Arrow batches."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polymoe.config import HubSource
from polymoe.data.records import Record, as_json, decode, listing, not_json, repeated
from polymoe.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset

_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without a buffer size, a whole row group is read at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if names := repeated(file.schema_arrow.names):
                raise UserError(f"{path}: the column {names[0]!r} appears twice. Rename one.")
            yield from _records(file.iter_batches(_BATCH_ROWS), str(path))
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise UserError(f"{path}: not a readable Parquet file ({_one_line(error)}). Export it again.") from None


def load_hub(source: HubSource, key: str, splits: Sequence[str]) -> "Dataset":
    """Loads the split that the source names, or else the first of `splits` that exists."""
    import datasets

    try:
        loaded = datasets.load_dataset(source.hub, source.subset, split=source.split, revision=source.revision)
    except Exception as error:  # The hub, the network and each file format raise types of their own.
        raise UserError(
            f"{key}: {source.hub!r} is neither a file nor a data set that loads from the hub ({_one_line(error)}). "
            "Check the name, 'subset' and 'split', and your connection."
        ) from None
    if source.split is not None:
        return loaded
    for split in splits:
        if split in loaded:
            return loaded[split]
    raise UserError(
        f"{key}: {source.hub!r} has no split {' or '.join(map(repr, splits))}; found {listing(loaded)}. "
        f"Name one: {{hub: {source.hub}, split: NAME}}."
    )


def read_hub(dataset: "Dataset", name: str) -> Iterator[Record]:
    """Class labels become their names, since the number means nothing to a language model."""
    import datasets

    labels = {column: kind.names for column, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)}
    for record in _records(dataset.with_format("arrow").iter(_BATCH_ROWS), name):
        for column, names in labels.items():
            number = record.values[column]
            record.values[column] = None if number is None or number < 0 else names[number]
        yield record


def hub_digest(dataset: "Dataset") -> str:
    digest = hashlib.sha256(repr(dataset.features).encode())
    for table in dataset.with_format("arrow").iter(16 * _BATCH_ROWS):
        for batch in table.to_batches():
            digest.update(batch.serialize())
    return f"hub:{digest.hexdigest()}"


def _records(batches: Iterable[Any], name: str) -> Iterator[Record]:
    number = 0
    for batch in batches:
        converters = {field.name: _converter(field.type, is_nested=False) for field in batch.schema}
        for row in batch.to_pylist():
            number += 1
            place = f"{name}, row {number}"
            for column, value in row.items():
                try:
                    row[column] = None if value is None else converters[column](value)
                except ValueError as error:
                    raise UserError(f"{place}: the column {column!r} is {not_json(error)} Repair that cell.") from None
            yield Record(place, row)


def _converter(kind: Any, is_nested: bool = True) -> Callable[[Any], Any]:
    """From what Arrow gives for a value of this type, if not null, to what a JSON file would have given."""
    import pyarrow as pa

    if isinstance(kind, pa.JsonType):
        return decode
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type, is_nested)
    if pa.types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        # Arrow gives each nested object the keys of all the others, as nulls.
        return lambda value: {key: fields[key](item) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        of_item = _converter(kind.item_type)
        return lambda value: [(key, None if item is None else of_item(item)) for key, item in value]
    if pa.types.is_nested(kind) and not pa.types.is_union(kind):
        of_item = _converter(kind.value_type)
        return lambda value: [None if item is None else of_item(item) for item in value]
    if pa.types.is_float32(kind) or pa.types.is_float16(kind):
        # NumPy prints the shortest number that reads back as the same value of that width.
        narrow = np.float32 if pa.types.is_float32(kind) else np.float16
        return lambda value: float(str(narrow(value)))
    if pa.types.is_decimal(kind) and is_nested:  # a chat template could not write a Decimal as JSON
        return lambda value: decode(as_json(value))
    return lambda value: value


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
