"""Generation in `train`, `eval` and `predict`."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import polymoe
from polymoe import UserError
from polymoe.config import load_config
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.evaluate.commands import evaluate_config, predict_file
from polymoe.run.evaluate.predictions import find_answer
from polymoe.run.placement import Placement
from tests.helpers.projects import SUMS, Project, stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import CHATML, TOKENIZER, byte_tokenizer, jsonl

GENERATE = "tasks.sums.generate={max_new_tokens: 6, batch_size: 2}"
WITH_METRIC = [GENERATE, "tasks.sums.generate.metric=metrics.py:score"]
METRIC = """
import pathlib, numpy
pathlib.Path(__file__).with_name("imported").touch()

def score(predictions, examples):
    print("scoring", *(example["q"] for example in examples))
    return {"[length]": numpy.mean([len(text) for text in predictions])}
"""
ENDS = list(range(0, 261, 5))  # so many that answers end after different numbers of tokens


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def predictions(path):
    return [line["prediction"] for line in lines(path)]


def set_ends(project, ends):
    settings = {"eos_token_id": ends, "do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0}
    (project.folder / "model/generation_config.json").write_text(json.dumps(settings))


def stock_answers(project, prompts, ends, tokenizer=TOKENIZER):
    model, answers = AutoModelForCausalLM.from_pretrained(project.folder / "model"), []
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 6, "eos_token_id": ends}
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, **options, pad_token_id=0)[0, inputs["input_ids"].shape[1] :].tolist()
        answers.append(tokenizer.decode([token for token in tokens if token not in ends], skip_special_tokens=True))
    return answers


def test_eval_and_predict_give_the_answers_of_stock_transformers(project, command):
    set_ends(project, ENDS)
    expected = stock_answers(project, [record["q"] for record in SUMS[:5]], ENDS)
    assert len({len(answer) for answer in expected}) > 1
    right = next(index for index, answer in enumerate(expected) if answer.strip())
    records = [{"q": SUMS[index]["q"], "a": expected[index] if index == right else "no"} for index in range(5)]
    (project.folder / "sums_eval.jsonl").write_text(jsonl(*records))

    status, output, _ = command("eval", project.config, GENERATE, "--json")
    scores = json.loads(output)["tasks"]
    assert (status, scores["sums"]["exact_match"], scores["sums"]["examples"]) == (0, 0.2, 5)
    assert list(scores["words"]) == ["loss", "examples", "tokens"]
    assert lines(project.folder / "run/evaluation/predictions.jsonl") == [
        {"task": "sums", "example": record, "prediction": answer, "reference": record["a"]}
        | {"answer": answer.strip(), "expected": record["a"].strip(), "correct": record is records[right]}
        for record, answer in zip(records, expected, strict=True)
    ]

    prompts, out = project.folder / "prompts.csv", project.folder / "new/out.jsonl"
    prompts.write_text("\n".join(["q", *(record["q"] for record in records)]))
    stop = max(expected, key=len)[1:3]
    status, output, _ = command(
        "predict", project.config, prompts, out, GENERATE, f"tasks.sums.generate.stop={json.dumps(stop)}"
    )
    assert (status, output) == (0, f"Wrote 5 predictions to {out}\n")
    assert predictions(out) == [answer.partition(stop)[0] for answer in expected]


@pytest.mark.parametrize("end_of_turn", ["</t>", "END"])
def test_a_trained_chat_model_answers_and_stops_at_the_end_of_its_turn(project, end_of_turn):
    template = CHATML.replace("</t>", end_of_turn).replace("m.role", "m.role[0]").replace("assistant", "a")
    byte_tokenizer(template).save_pretrained(project.folder / "model")
    (project.folder / "sums.jsonl").write_text(jsonl({"q": "1", "a": "is 7"}))
    (project.folder / "sums_eval.jsonl").write_text(jsonl({"q": "1", "a": "so it is 7"}, {"q": "1", "a": "8"}))
    generate = r"tasks.sums.generate={max_new_tokens: 12, answer_pattern: 'is (\d+)'}"
    summary = project.train(generate, "train.steps=30", "train.lr=0.03", "eval.every=0", "checkpoint.every=0")
    assert summary["tasks"]["sums"]["scores"] == {"exact_match": {"before": 0.0, "after": 0.5}}
    assert project.metrics()[-1]["eval/exact_match/sums"] == 0.5
    found = lines(project.folder / "run/predictions/step-00000030.jsonl")
    assert [(line["prediction"], line["expected"]) for line in found] == [("is 7", "7"), ("is 7", "8")]
    assert "step 30/30  exact_match: sums 0.5000" in (project.folder / "run/log.txt").read_text()


def test_a_metric_runs_only_when_a_given_config_is_scored(project, command):
    marker = project.folder / "imported"
    (project.folder / "metrics.py").write_text(METRIC)
    load_config(project.config, WITH_METRIC)
    assert not marker.exists()

    # A run may also gain the section when it resumes, and its weights do not depend on it.
    project.train("train.steps=2", "output=plain")
    project.train("train.steps=2", callbacks=stop_at(1))
    caches = set((load_config(project.config).cache / "tokens-v4").iterdir())
    summary = project.train("train.steps=2", *WITH_METRIC)
    assert set((load_config(project.config).cache / "tokens-v4").iterdir()) == caches
    torch.testing.assert_close(project.weights(), project.weights("plain"), rtol=0, atol=0)
    run, length = project.folder / "run", project.metrics()[-1]["eval/[length]/sums"]
    assert summary["tasks"]["sums"]["scores"] == {"[length]": {"before": None, "after": length}}
    assert length == sum(map(len, predictions(run / "predictions/step-00000002.jsonl"))) / 5

    status, output, errors = command("eval", project.config, *WITH_METRIC, "--checkpoint", run)
    assert (status, "[length]" in output, f"{length:.4f}" in output, "scoring" in output + errors) == (0, 1, 1, 0)
    for log in ("log.txt", "evaluation/log.txt"):
        assert "scoring 0+7= 0+8= 0+9= 0+10= 0+11=\n" in (run / log).read_text()

    marker.unlink()
    for arguments in (
        ("eval", project.config, "--checkpoint", run),
        ("predict", run / "config.yaml", project.folder / "sums_eval.jsonl", run / "out.jsonl", "--checkpoint", run),
        ("export", run, project.folder / "exported"),
    ):
        assert command(*arguments)[0] == 0
    shutil.copy(project.folder / "metrics.py", run)
    status, _, errors = command("eval", run / "config.yaml", *WITH_METRIC)
    assert (status, "runs no code from one" in errors) == (2, True)
    assert not list(project.folder.rglob("imported"))


@pytest.mark.parametrize(
    ("text", "pattern", "answer"),
    [
        (" 007\n", None, "007"),
        ("3 and 4 are 7.", r"\d+", "7"),
        ("#### 3\n#### 7 \nmore", "####(.+)", "7"),
        ("it is B", r"\((\w)\)|is (\w)", "B"),
        ("no idea", r"\d+", None),
    ],
)
def test_an_answer_is_the_last_match(text, pattern, answer):
    assert find_answer(text, pattern) == answer


def test_mistakes_are_found_before_weights_load(project, command, monkeypatch):
    monkeypatch.setattr(Placement, "build", lambda *_: pytest.fail("weights were loaded"))
    monkeypatch.chdir(project.folder)
    (project.folder / "metrics.py").write_text(METRIC)
    (project.folder / "empty.jsonl").write_text(jsonl({"q": ""}))
    for (name, *arguments), message in (
        (("train", GENERATE, "tasks.sums.generate.metric=os:system"), "Give a Python file and a function"),
        (("train", GENERATE, "tasks.sums.generate.metric=absent.py:score"), "absent.py does not exist"),
        (("eval", GENERATE, "tasks.sums.generate.metric=metrics.py:scores"), "Did you mean 'score'?"),
        (("eval", GENERATE, "tasks.sums.generate.answer_pattern=("), "answer_pattern: found '(', which is no regular"),
        (("eval", "tasks.words.generate={}"), "tasks.words.generate: the task has documents"),
        (("eval", "--predictions", "out.jsonl"), "no task generates"),
        (("predict", "absent.jsonl", "out.jsonl"), "absent.jsonl does not exist"),
        (("predict", "empty.jsonl", "out.jsonl"), "line 1: the prompt is empty"),
        (("predict", "sums_eval.jsonl", "sums.jsonl"), "is an input"),
        (("predict", "sums_eval.jsonl", "model"), "is a folder"),
    ):
        status, output, errors = command(name, project.config, *arguments)
        assert (status, output, message in errors, errors.count("\n")) == (2, "", True, 1), errors


@pytest.mark.parametrize(("result", "message"), [("1", "a dict"), ("{'loss': 1}", "none of"), ("{'a': 'b'}", "number")])
def test_a_metric_returns_named_numbers(project, result, message):
    (project.folder / "metrics.py").write_text(f"def score(*_): return {result}")
    with pytest.raises(UserError, match=rf"tasks\.sums\.generate\.metric: returned .*{message}"):
        evaluate_config(load_config(project.config, WITH_METRIC))
    assert len(lines(project.folder / "run/evaluation/predictions.jsonl")) == 5


OWN_LAYERS = [
    "model.upcycle={experts: 4, top_k: 2, shared_expert_size: 4, experts_by_task: {sums: [1, 2], aside: [0, 3]}}",
    "model.lora={rank: 2}",
    "tasks={aside: {train: words.txt}}",
    "tasks.sums={train: sums.jsonl, eval: sums_eval.jsonl, prompt: '{q}', response: '{a}'}",
    "train.lr=0.1",
]
LAYOUTS = [[f"parallel={{{axes}}}"] for axes in ("experts: 2", "shard: true", "experts: 2, shard: true", "tensor: 2")]


def _offline(config, overrides, run=None, layouts=((),)):
    """Each rank has an output folder of its own."""
    results = []
    for number, layout in enumerate(layouts):
        rank = dist.get_rank() if dist.is_initialized() else "alone"
        settings = load_config(config, [*overrides, GENERATE, *layout, f"output=host-{rank}-{number}"])
        scores, out = evaluate_config(settings, run), settings.output / "out.jsonl"
        predict_file(settings, config.parent / "one.jsonl", out, run=run)
        files = [settings.output / "evaluation/predictions.jsonl", out]
        results.append((scores, [lines(path) for path in files if path.exists()]))
    return results


def assert_same_on_ranks(size, project, overrides, run, layouts):
    (project.folder / "one.jsonl").write_text(jsonl({"q": "1+8="}))
    ((expected, files),) = _offline(project.config, overrides, run)
    assert len({len(line["prediction"]) for line in files[0]}) > 1
    for rank, results in enumerate(run_ranks(size, _offline, project.config, overrides, run, layouts)):
        for scores, own_files in results:
            assert scores == {task: pytest.approx(score, abs=1e-5) for task, score in expected.items()}
            assert own_files == ([] if rank else files)
    return [line["prediction"] for line in files[0]]


def test_ranks_with_answers_of_unequal_length_or_none_match_one_process(project):
    set_ends(project, ENDS)
    assert_same_on_ranks(2, project, [], None, LAYOUTS)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_own_layers_generate_with_the_experts_of_their_task(tmp_path, size):
    project = Project(tmp_path, "llama")
    set_ends(project, ENDS)
    project.train(*OWN_LAYERS, "train.steps=2")
    found = assert_same_on_ranks(size, project, OWN_LAYERS, tmp_path / "run", LAYOUTS[2:] if size == 2 else LAYOUTS)

    module = SavedModel.open(tmp_path / "run").load(torch.float32).eval()

    def without_cache(prompt, task):
        tokens = TOKENIZER(prompt)["input_ids"]
        with torch.no_grad(), polymoe.Routers(module).record(torch.tensor([task])):
            while (
                len(tokens) < len(prompt) + 6 and (token := module(torch.tensor([tokens])).logits[0, -1].argmax()) % 5
            ):
                tokens.append(int(token))
        return TOKENIZER.decode(tokens[len(prompt) :], skip_special_tokens=True)

    aside, sums = ([without_cache(record["q"], task) for record in SUMS[:5]] for task in (0, 1))
    assert aside != found == sums


def _train_twice(config):
    for every in (1, 0):
        changes = [f"output=every-{every}", f"eval.every={every}", *[GENERATE] * every]
        polymoe.train(load_config(config, [*LAYOUTS[2], "train.steps=3", *changes]), quiet=True)


@pytest.mark.slow
def test_evaluating_on_every_step_does_not_alter_sharded_training(project):
    run_ranks(2, _train_twice, project.config)
    assert len(list((project.folder / "every-1/predictions").iterdir())) == 4
    torch.testing.assert_close(project.weights("every-1"), project.weights("every-0"), rtol=0, atol=0)
