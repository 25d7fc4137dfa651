import json

import pytest

from polymoe import UserError
from polymoe.store.checkpoints import Checkpoints, write_record


def add(checkpoints, step, eval_loss, state):
    with checkpoints.adding(step) as draft:
        draft.mkdir()
        write_record(draft, step, eval_loss, state, {}, {})


def test_the_best_checkpoint_is_chosen_among_those_with_the_last_ones_eval_examples(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step, loss, examples in ((1, 0.1, "old"), (2, 2.0, "new"), (3, 3.0, "new")):
        add(checkpoints, step, loss, {"data": {"task": {"eval": examples}}})
    assert checkpoints.best().step == 2


@pytest.mark.parametrize("lost", [["checksum"], ["checksums"], ["checksum", "checksums", "settings"]])
def test_a_record_without_its_checksums_is_refused(tmp_path, lost):
    checkpoints = Checkpoints(tmp_path)
    add(checkpoints, 1, None, {})
    record = checkpoints.path(1) / "checkpoint.json"
    values = json.loads(record.read_text())
    record.write_text(json.dumps({key: value for key, value in values.items() if key not in lost}))
    with pytest.raises(UserError, match=r"checkpoint\.json: has changed"):
        checkpoints.last()
