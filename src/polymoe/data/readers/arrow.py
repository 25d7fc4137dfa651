"""Parquet files, Arrow files and hub data sets, which all arrive as Arrow batches."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from polymoe.config import HubSource
from polymoe.data.readers.data_file import DataFile
from polymoe.data.records import Record, as_json, decode, listing, not_json, repeated
from polymoe.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset

_BATCH_ROWS = 256
_ARROW_MARK = b"ARROW1"


def read_parquet(file: DataFile) -> Generator[Record]:
    import pyarrow.parquet as pq

    # Without a buffer size, a whole row group is read at once.
    with _opened(file, "Parquet") as stream, pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as table:
        _refuse_repeated(file, table.schema_arrow.names)
        yield from _records(table.iter_batches(_BATCH_ROWS), str(file))


def read_arrow(file: DataFile) -> Generator[Record]:
    """Reads a shard of `save_to_disk` as the hub's data set would be read, or an Arrow file of random access."""
    import pyarrow as pa

    with _opened(file, "Arrow") as stream:
        is_random_access = stream.read(len(_ARROW_MARK)) == _ARROW_MARK
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if is_random_access else pa.ipc.open_stream(stream)
        _refuse_repeated(file, reader.schema.names)

        def batches() -> Iterator[Any]:
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_random_access else reader:
                batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on a wrong one
                yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))

        yield from _with_label_names(_records(batches(), str(file)), _class_labels(reader.schema))


@contextmanager
def _opened(file: DataFile, kind: str) -> Iterator[IO[bytes]]:
    import pyarrow as pa

    with file.open(seekable=True) as stream:
        try:
            yield stream
        except (pa.ArrowException, OSError, UnicodeError, OverflowError, MemoryError) as error:
            raise UserError(f"{file}: not a readable {kind} file ({_one_line(error)}). Export it again.") from None


def _refuse_repeated(file: DataFile, columns: Sequence[str]) -> None:
    if names := repeated(columns):
        raise UserError(f"{file}: the column {names[0]!r} appears twice. Rename one.")


def _class_labels(schema: Any) -> dict[str, list[str]]:
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # only `datasets` writes this metadata
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        kinds = {column: kind for column in schema.names if isinstance(kind := features.get(column), dict)}
        return {column: kind["names"] for column, kind in kinds.items() if kind.get("_type") == "ClassLabel"}
    return {}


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
    import datasets

    labels = {column: kind.names for column, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)}
    yield from _with_label_names(_records(dataset.with_format("arrow").iter(_BATCH_ROWS), name), labels)


def _with_label_names(records: Iterable[Record], labels: Mapping[str, Sequence[str]]) -> Iterator[Record]:
    """The number of a class means nothing to a language model."""
    for record in records:
        for column, names in labels.items():
            if (number := record.values[column]) is not None and number >= len(names):
                raise UserError(f"{record.place}: found {number} in column {column!r}, which is no label. Repair it.")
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
