import numpy as np
import pytest

from polymoe.config import load_config
from polymoe.data import Sample
from polymoe.data.token_store import Example
from polymoe.run.model_spec import ModelSpec
from polymoe.run.prune.samples import draw_samples, token_weights
from tests.helpers.texts import jsonl


@pytest.mark.parametrize("seed", range(4))
def test_scored_checked_and_evaluated_prompts_differ_across_tasks(project, seed):
    records = [{"q": f"{number:02}=", "a": answer} for number in range(40) for answer in "xy"]
    (project.folder / "sums.jsonl").write_text(jsonl(*records))
    (project.folder / "sums_eval.jsonl").write_text(jsonl(*records[:20]))
    twin = "tasks.words={train: sums.jsonl, eval: sums_eval.jsonl, prompt: '{q}', response: '{a}!'}"
    config = load_config(project.config, [twin])
    tasks = ModelSpec.read(config.model, 0).tasks(config)

    def prompts(examples):
        return {example.tokens[: example.is_target.argmax()].tobytes() for example in examples}

    scored, checked = (prompts(s.example for own in side for s in own) for side in draw_samples(tasks, 300, seed))
    assert len(scored) > len(checked) > 4
    assert not checked & scored
    assert not (checked | scored) & prompts(tasks[0].eval)


def test_a_task_with_one_prompt_is_divided_by_its_records(project):
    (project.folder / "sums.jsonl").write_text(jsonl(*({"q": "Poem:", "a": f"{number:02}"} for number in range(40))))
    config = load_config(project.config)
    scored, checked = (
        {s.example_id for s in side[0]} for side in draw_samples(ModelSpec.read(config.model, 0).tasks(config), 4000, 0)
    )
    assert (len(scored), len(checked), scored & checked) == (30, 10, set())


def test_a_token_that_examples_share_counts_once():
    rows = [[1, 2, 3, 4], [1, 2, 5, 4], [1, 6, 3]]
    samples = [Sample(0, 7 * n, Example(np.array(row), np.ones(len(row), bool))) for n, row in enumerate(rows)]
    weights = {example_id: own.tolist() for example_id, own in token_weights(samples).items()}
    assert weights == {0: [1 / 3, 1 / 2, 1, 1], 7: [1 / 3, 1 / 2, 1, 1], 14: [1 / 3, 1, 1]}
