"""`polymoe eval` and `polymoe predict`: the config's model or a run's checkpoint, on any number of ranks.

No rank reads what another writes, so hosts need no shared folder.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from polymoe.config import Config, GenerateConfig
from polymoe.data.chat import Reply
from polymoe.data.prompts import Prompt, read_prompts
from polymoe.errors import UserError
from polymoe.models.language_model import LanguageModel
from polymoe.models.upcycling import layer_settings
from polymoe.ranks.failures import failing_together
from polymoe.run.checkpoint.resume import require_same_on_all_ranks
from polymoe.run.checkpoint.settings import Settings
from polymoe.run.evaluate.predictions import Exam, Questions, find_answer, require_writable, write_predictions
from polymoe.run.evaluate.tasks import Scores, evaluate_tasks
from polymoe.run.output.console import Display, open_display
from polymoe.run.session import ModelSource, joined
from polymoe.store.files import naming_full_disk
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_predictions, require_free


def evaluate_config(
    config: Config, run: Path | None = None, best: bool = False, predictions: Path | None = None
) -> Scores:
    """Scores the config's tasks on its own model, or on a checkpoint of `run`."""
    with (
        joined(config) as world,
        naming_full_disk(predictions or config.output),
        open_display(None, quiet=False) as display,
    ):
        with failing_together(world, "checking the config and tokenising"):
            source = ModelSource(config, run, best)
            config = with_kept_defaults(config, source)
            with display.waiting("Reading and tokenising the tasks"):
                tasks = source.spec.tasks(config, eval_only=True)
            exam = Exam(config, source.spec, tasks)
            if predictions is not None and not exam.parts:
                raise UserError("--predictions: no task generates any. Give one a 'generate' section and eval data.")
            predictions = predictions or RunFolder(config.output).evaluation / "predictions.jsonl"
            if exam.parts and world.rank == 0:
                _require_own_file(predictions, config)
        require_same_on_all_ranks(config, tasks, world)
        model = _place(source, config, list(config.tasks), display)
        return evaluate_tasks(model, tasks, config.train, exam, predictions)


def predict_file(
    config: Config, prompts: Path, out: Path, task: str | None = None, run: Path | None = None, best: bool = False
) -> int:
    """Returns the number of predictions."""
    with joined(config) as world, naming_full_disk(out), open_display(None, quiet=False) as display:
        with failing_together(world, "checking the config and the prompts"):
            source = ModelSource(config, run, best)
            config = with_kept_defaults(config, source)
            sets = (layer_settings(source.spec.architecture) or {}).get("experts_by_task")
            tokenizer, stop_tokens = source.spec.tokenizer, source.spec.stop_tokens
            found = read_prompts(prompts, config.tasks, task, tokenizer, bool(sets), stop_tokens)
            source.spec.check_task_names([found.task])
            settings = config.tasks[found.task].generate or GenerateConfig()
            questions = Questions(found, settings, source.spec)
            if world.rank == 0:
                _require_own_file(out, config, prompts)
        require_same_on_all_ranks(config, [], world)

        def line(prompt: Prompt, reply: Reply) -> dict[str, Any]:
            pattern = settings.answer_pattern
            return questions.line(prompt, reply) | ({"answer": find_answer(reply.answer, pattern)} if pattern else {})

        replies = questions.ask(_place(source, config, [found.task], display), task_id=0)
        with failing_together(world, "writing the predictions"):
            if world.rank == 0:
                write_predictions(out, map(line, questions.prompts, replies))
        return len(replies)


def with_kept_defaults(config: Config, source: ModelSource) -> Config:
    """So that the tasks are read as the checkpoint's run read them."""
    if (saved := source.saved) is None:
        return config
    return Settings.read(saved.folder, saved.checkpoint, config).of_examples().keep(config)


def _place(source: ModelSource, config: Config, tasks: Sequence[str], display: Display) -> LanguageModel:
    with suppress(OSError):  # a run on a read-only disk can still be scored
        display.log.move_to(RunFolder(config.output).evaluation / "log.txt")
    source.require_same_on_all_ranks()
    with display.waiting():
        return source.place(tasks)


def _require_own_file(out: Path, config: Config, *inputs: Path) -> None:
    data = [source for task in config.tasks.values() for source in (task.train, task.eval) if isinstance(source, Path)]
    if out.resolve() in {path.resolve() for path in (*inputs, *data)}:
        raise UserError(f"{out}: is an input, which the predictions would overwrite. Choose another file.")
    require_writable(out)
    require_free(out, is_predictions)
