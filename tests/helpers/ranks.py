"""Runs a plain function on several gloo ranks, with the launcher that `--nproc` uses."""

import os
import pickle
import warnings
from datetime import timedelta
from functools import partial

import torch

from polymoe import UserError
from polymoe.ranks.collectives import Ranks
from tests.helpers.processes import forked

TIMEOUT = timedelta(seconds=120)


def run_ranks(size, function, *args, **kwargs):
    """Returns each rank's result. `function` must be importable. If a rank fails, the others are ended."""
    call = pickle.dumps(partial(function, *args, **kwargs))
    return forked(partial(_run_rank, dict(os.environ), call), size, timeout=TIMEOUT)


def _run_rank(environment, call):
    os.environ.update(environment)  # a fork server's children have the server's
    function = pickle.loads(call)
    warnings.simplefilter("error")
    torch.manual_seed(0)
    try:
        result = function()
    except UserError as error:  # the launcher would show it without its traceback
        raise AssertionError(error) from error
    return Ranks.world().gather_on_first(result, "the ranks' results")
