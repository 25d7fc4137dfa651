"""TRL's `SFTTrainer` drops the task column as it packs. This packs the same rows again, with each token's task."""

from collections.abc import Callable
from copy import copy
from itertools import islice, zip_longest
from typing import Any

from polymoe.errors import UserError
from polymoe.integrations.task_ids import KEY

_PACKED = ["input_ids", "labels"]
_COMPARED_ROWS = 1000  # at a time


def has_packed(trainer: Any) -> bool:
    return getattr(trainer.args, "packing", False) and not getattr(trainer, "_skip_prepare_dataset", True)


def check_packing(trainer: Any, dataset: Any, column: str) -> None:
    if trainer.args.packing_strategy == "wrapped":
        raise UserError(
            "MonitorCallback: with packing_strategy='wrapped', the examples in a row attend to each other, so a "
            "token's gradient belongs to no one task. Use 'bfd', or 'bfd_split' to keep every token."
        )
    if dataset is None:
        raise UserError(
            f"MonitorCallback: with packing=True, SFTTrainer has dropped every column but the tokens, {column!r} too. "
            "Pass the data that you gave it as well, as in MonitorCallback(trainer, dataset=dataset)."
        )


def packed_with_tasks(trainer: Any, dataset: Any, column: str, number_of: Callable[[Any], int]) -> Any:
    """Returns the trainer's own rows, in their order, with one more column."""
    from trl import pack_dataset

    args, uncut = trainer.args, copy(trainer.args)
    uncut.max_length, uncut.shuffle_dataset = None, False
    # Nothing public tokenises as the trainer does.
    tokenised = trainer._prepare_dataset(
        dataset, trainer.processing_class, uncut, False, trainer._formatting_func, "train"
    )
    options = {"num_proc": args.dataset_num_proc} if hasattr(dataset, "__len__") else {}

    def shuffled(data: Any) -> Any:
        return data.shuffle(seed=args.seed) if args.shuffle_dataset else data

    with args.main_process_first():
        labelled = tokenised.map(lambda row: {KEY: [number_of(row[column])] * len(row["input_ids"])}, **options)
        labelled = shuffled(labelled.select_columns([*_PACKED, KEY]))
        packed = shuffled(pack_dataset(labelled, args.max_length, args.packing_strategy, options))
    if not _are_same(packed, trainer.train_dataset):
        raise UserError(
            "MonitorCallback: packing `dataset` gives other rows than the trainer has. Pass the very train_dataset "
            "that SFTTrainer got, and leave trainer.train_dataset as it is."
        )
    return packed


def _are_same(first: Any, second: Any) -> bool:
    """Of streams, only the first rows are compared."""
    batches = (data.select_columns(_PACKED).with_format("arrow").iter(_COMPARED_ROWS) for data in (first, second))
    pairs = islice(zip_longest(*batches), None if hasattr(second, "__len__") else 1)
    return all(one is not None and other is not None and one.equals(other) for one, other in pairs)
