"""Two small tasks, and their losses as stock transformers alone computes them."""

import torch
from huggingface_hub import snapshot_download

from tests.helpers.texts import jsonl

_WORDS = ("apple", "river", "stone", "cloud", "tiger", "piano", "lemon", "chair", "ocean", "bread", "mouse", "train")
_PAIRS = {
    "sums": [(f"What is {a} plus {2 * a + 3}?", f"Sum: {3 * a + 3}") for a in range(12)],
    "shouting": [(f"Shout the word {word}.", f"{word.upper()}!") for word in _WORDS],
}
_NUM_EVAL = 3


def download(name):
    """Returns the model's folder, since new processes would look for its name in the tests' private cache."""
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def write_tasks(folder, as_record, **settings):
    """Returns a config's `tasks`. `as_record` makes a record of a question and its answer."""
    tasks = {}
    for name, pairs in _PAIRS.items():
        tasks[name] = dict(settings)
        for side, part in (("eval", pairs[:_NUM_EVAL]), ("train", pairs[_NUM_EVAL:])):
            (path := folder / f"{name}_{side}.jsonl").write_text(jsonl(*(as_record(*pair) for pair in part)))
            tasks[name][side] = str(path)
    return tasks


@torch.no_grad()
def stock_losses(model, tokenizer, as_prompt):
    """Returns each task's mean loss on its answers and their end tokens. `as_prompt` gives a question's text."""
    losses = {}
    for name, pairs in _PAIRS.items():
        total, count = 0.0, 0
        for question, answer in pairs[:_NUM_EVAL]:
            prompt = tokenizer.encode(as_prompt(question), add_special_tokens=False)
            targets = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
            logits = model(torch.tensor([prompt + targets])).logits[0, len(prompt) - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum").item()
            count += len(targets)
        losses[name] = total / count
    return losses
