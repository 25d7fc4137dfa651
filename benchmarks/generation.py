"""Greedy generation on a real MoE: polymoe with default settings, beside transformers in its fastest setting.

Both continue the same prompts by the same number of tokens, and take turns in one process. Reading the prompts is part
of the time.
"""

import argparse
import statistics
from functools import partial

import torch
from peer import BACKENDS, GRANITE, fastest_setting, load_peer, passages
from timing import describe_machine, median_ratio, take_turns
from transformers import GenerationConfig

from polymoe.config import load_config
from polymoe.models.generation import generate
from polymoe.run.session import open_session

PROMPT_TOKENS, TRIAL_LAYERS, TRIAL_TOKENS = 16, 4, 8


def with_transformers(name, prompts, new_tokens, setting, layers=None):
    model, tokens = load_peer(name, setting, layers), torch.tensor(prompts)
    model.generation_config = GenerationConfig(do_sample=False, max_new_tokens=new_tokens)  # without an end token
    return lambda: model.generate(tokens, attention_mask=torch.ones_like(tokens))[:, PROMPT_TOKENS:].tolist()


def measure(session, model, batch_size, options):
    prompts, new_tokens = passages(session.spec.tokenizer, PROMPT_TOKENS, batch_size), options.new_tokens
    trial = partial(with_transformers, options.model, prompts, TRIAL_TOKENS, layers=TRIAL_LAYERS)
    setting = fastest_setting(trial, (*BACKENDS, "batched_mm") if batch_size == 1 else BACKENDS)
    sizes = {"max_new_tokens": new_tokens, "batch_size": batch_size}
    ours = partial(generate, model, prompts, task=0, is_finished=lambda _: False, **sizes)
    theirs, written = with_transformers(options.model, prompts, new_tokens, setting), {}
    candidates = {"ours": lambda: written.update(ours=ours()), "theirs": lambda: written.update(theirs=theirs())}
    seconds = take_turns(candidates, options.rounds, min_seconds=0)
    assert {len(answer) for answers in written.values() for answer in answers} == {new_tokens}
    cells = [str(batch_size), *(f"{batch_size * new_tokens / statistics.median(s):.1f}" for s in seconds.values())]
    cells += [str(setting), f"{median_ratio(seconds['theirs'], seconds['ours']):.2f}×"]
    cells.append(f"{sum(a == b for a, b in zip(*written.values(), strict=True))} of {batch_size}")
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    # The model is loaded as `polymoe predict` loads it, which reads no training data.
    config = {"model": {"path": options.model}, "tasks": {"text": {"train": "unread.txt"}}, "train": {"device": "cpu"}}
    with open_session(load_config(config), quiet=True) as session:
        model = session.load_model(["text"])
        rows = [measure(session, model, batch_size, options) for batch_size in options.batch_sizes]
    print(f"{describe_machine()}. polymoe runs on {session.placement}.\n")
    print("| Prompts | polymoe, tokens/s | transformers, tokens/s | Its setting | Speed-up | Equal answers |")
    print("|---" * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
