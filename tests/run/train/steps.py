"""A few examples of two tasks, and a trainer for them."""

import numpy as np

from polymoe.config import TrainConfig
from polymoe.data import Example, Sample, microbatches
from polymoe.models.language_model import LanguageModel
from polymoe.run.train.step import Trainer
from tests.helpers.tiny import VOCAB

TASKS = ["a", "b", "absent"]


def sample(task, length, targets):
    tokens = np.random.default_rng(length).integers(VOCAB, size=length)
    return Sample(task, length, Example(tokens, np.arange(length) >= length - targets))


SAMPLES = [sample(0, 4, 1), sample(1, 12, 9), sample(0, 7, 0), sample(1, 31, 30), sample(0, 9, 3)]


def batches_of(samples, microbatch_tokens=128, pack=True):
    return microbatches(samples, microbatch_tokens=microbatch_tokens, pack=pack)


def trainer_for(module, autocast=False, monitor=None, **settings):
    settings = TrainConfig(**{"balance_coefficient": 0.5} | settings)
    return Trainer(LanguageModel(module, autocast=autocast), settings, TASKS, monitor)
