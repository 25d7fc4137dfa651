"""`polymoe eval` and `polymoe predict`: the config's model or a run's checkpoint, on any number of ranks.

No rank reads what another writes, so hosts need no shared folder.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from polymoe.config import Config, GenerateConfig
from polymoe.data.chat import Reply
from polymoe.data.prompts import Prompt, read_prompts
from polymoe.data.readers import files_on_disk
from polymoe.errors import UserError
from polymoe.models.language_model import LanguageModel
from polymoe.run.evaluate.predictions import Predictor, find_answer, write_predictions
from polymoe.run.evaluate.tasks import Scores, TaskEvaluator
from polymoe.run.forecast.fixed_weights import fitted_passes, load_within_memory
from polymoe.run.session import Session, open_session
from polymoe.store.files import make_folder, naming_full_disk
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_predictions, require_free


def evaluate_config(
    config: Config, run: Path | None = None, best: bool = False, predictions: Path | None = None
) -> Scores:
    """Scores the config's tasks on its own model, or on a checkpoint of `run`."""
    with open_session(config, run, best) as session, naming_full_disk(predictions or config.output):
        tasks = session.read_tasks(eval_only=True)
        with session.together("checking the tasks"):
            evaluator = TaskEvaluator(session.config, session.spec, tasks)
            if predictions is not None and not evaluator.generates:
                raise UserError("--predictions: no task generates any. Give one a 'generate' section and eval data.")
        predictions = predictions or RunFolder(config.output).evaluation / "predictions.jsonl"
        if evaluator.generates:
            session.on_first_rank("checking the predictions' file", partial(_require_writable, predictions, config))
        model = _load_model(session, list(config.tasks))
        # There are no steps here, so each rank may take what one device would in training.
        tokens = session.config.train.tokens_per_step * session.placement.data_ranks
        with fitted_passes(session, "evaluating", [task.eval for task in tasks], tokens) as settings:
            session.console.print_to_log(f"A microbatch has up to {settings.microbatch_tokens:,} tokens.")
            return evaluator.evaluate(model, settings, predictions).scores


def predict_file(
    config: Config, prompts: Path, out: Path, task: str | None = None, run: Path | None = None, best: bool = False
) -> int:
    """Returns the number of predictions."""
    with open_session(config, run, best) as session, naming_full_disk(out):
        spec, tasks = session.spec, session.config.tasks
        with session.together("reading the prompts"):
            found = read_prompts(prompts, tasks, task, spec.tokenizer, bool(spec.experts_by_task), spec.stop_tokens)
            spec.check_task_names([found.task])
            settings = tasks[found.task].generate or GenerateConfig()
            predictor = Predictor(found, settings, spec)
        session.on_first_rank("checking the predictions' file", partial(_require_writable, out, config, prompts))

        def line(prompt: Prompt, reply: Reply) -> dict[str, Any]:
            pattern = settings.answer_pattern
            return predictor.line(prompt, reply) | ({"answer": find_answer(reply.answer, pattern)} if pattern else {})

        replies = predictor.generate(_load_model(session, [found.task]), task_id=0)
        lines = map(line, predictor.prompts, replies)
        session.on_first_rank("writing the predictions", partial(write_predictions, out, lines))
        return len(replies)


def _load_model(session: Session, tasks: Sequence[str]) -> LanguageModel:
    with suppress(OSError):  # a run on a read-only disk can still be scored
        session.console.log.move_to(RunFolder(session.config.output).evaluation / "log.txt")
    return load_within_memory(session, tasks)


def _require_writable(out: Path, config: Config, *inputs: Path) -> None:
    """This comes first, so that hours of generation are not lost to a typing mistake."""
    sources = [*inputs, *(source for task in config.tasks.values() for source in (task.train, task.eval))]
    if out.resolve() in {path.resolve() for source in sources for path in files_on_disk(source)}:
        raise UserError(f"{out}: is an input, which the predictions would overwrite. Choose another file.")
    make_folder(out.parent)
    if out.exists() and not out.is_file():
        raise UserError(f"{out}: is a folder or a device. Give the name of a file for the predictions.")
    try:
        TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise UserError(f"{out}: cannot be written ({error.strerror}). Choose another place.") from None
    require_free(out, is_predictions)
