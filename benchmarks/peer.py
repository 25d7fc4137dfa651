"""A real model on stock transformers, and the short trials that find its fastest dtype and experts backend."""

import multiprocessing
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from timing import DTYPES
from transformers import AutoConfig, AutoModelForCausalLM

from polymoe.kernels.devices import has_fast_bf16

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The third, batched_mm, copies an expert's weights for every choice: 48 GiB for 1,024 tokens in a layer of Granite.
BACKENDS = ("grouped_mm", "eager")
PATIENCE = 2  # times the best trial so far


class Setting(NamedTuple):
    dtype: str
    backend: str

    def __str__(self):
        return f"{self.dtype}, {self.backend}"


def text_of(tokenizer, tokens):
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def passages(tokenizer, length, count):
    """Pieces of Python's documentation, as tokens. No two start alike, so they share no prefix."""
    text = "\n".join(topics[key] for key in sorted(topics))
    tokens, found = tokenizer(text, add_special_tokens=False, verbose=False).input_ids, {}
    for start in range(0, len(tokens) - length, length):
        piece = tokens[start : start + length]
        if tokenizer(text_of(tokenizer, piece), add_special_tokens=False).input_ids == piece:
            found.setdefault(piece[0], piece)
    assert len(found) >= count, f"the text has only {len(found)} such pieces"
    return list(found.values())[:count]


def load_peer(name, setting, layers=None):
    """With `layers`, the model is cut to so many."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = AutoConfig.from_pretrained(name)
    config.num_hidden_layers = min(layers or config.num_hidden_layers, config.num_hidden_layers)
    options = {"dtype": DTYPES[setting.dtype], "experts_implementation": setting.backend}
    if hasattr(config, "quantization_config"):  # transformers trains MXFP4 in no other way
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(name, config=config, **options)


def fastest_setting(build, backends=BACKENDS):
    """`build(setting)` returns the work to time, which a process of its own runs once untimed and once timed."""
    # The likely winner goes first, since its time limits the others'.
    dtypes = ["bf16", "fp32"] if has_fast_bf16(torch.device("cpu")) else ["fp32", "bf16"]
    context, seconds = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["peer", "peft"])
    for setting in (Setting(dtype, backend) for dtype in dtypes for backend in backends):
        limit = PATIENCE * min(seconds.values(), default=0)
        with ProcessPoolExecutor(1, context) as pool:
            try:
                seconds[setting] = pool.submit(_trial, build, setting, limit, torch.get_num_threads()).result()
                outcome = f"{seconds[setting]:.2f} s"
            except BrokenProcessPool:
                if not seconds:
                    raise
                outcome = f"did not finish in {limit:.2f} s"
        print(f"Trial of transformers in {setting}: {outcome}", file=sys.stderr)
    return min(seconds, key=seconds.get)


def _trial(build, setting, limit, threads):
    torch.set_num_threads(threads)
    work = build(setting)
    # The alarm ends the process even inside one long product. The first run has more time, since it may compile.
    for allowed in (limit and limit + 2, limit):
        signal.setitimer(signal.ITIMER_REAL, allowed)
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    signal.setitimer(signal.ITIMER_REAL, 0)
    return seconds
