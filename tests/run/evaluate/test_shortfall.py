"""What `train.seq_len` cuts or drops is counted beside every score."""

import json

from tests.helpers.projects import SUMS
from tests.helpers.texts import jsonl


def test_cut_and_dropped_examples_are_counted_beside_the_scores(project, command):
    long = [{"q": "1+", "a": "1" * 40}, {"q": "1+" * 20, "a": "20"}, {"q": "2+" * 20, "a": "40"}]
    (project.folder / "sums_eval.jsonl").write_text(jsonl(*SUMS[:2], *long))

    def counts(score):
        return score.get("examples_truncated"), score.get("examples_dropped")

    cut, whole = (
        json.loads(command("eval", project.config, f"train.seq_len={limit}", "--json")[1])["tasks"]["sums"]
        for limit in (32, "null")
    )
    assert (cut["examples"], counts(cut), whole["examples"], counts(whole)) == (3, (1, 2), 5, (None, None))
    table = command("eval", project.config)[1]
    assert next(line for line in table.splitlines() if "sums" in line).split()[-2:] == ["1", "2"]
    assert counts(project.train("train.steps=1")["tasks"]["sums"]) == (1, 2)
    assert not [key for key in project.metrics()[0] if "dropped" in key]
