"""A device cannot be unregistered, and it becomes PyTorch's accelerator. So it exists only in child processes."""

import io
import multiprocessing
import os
import pickle
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from tests.helpers.ranks import run_ranks
from tests.helpers.simulated.backend import register
from tests.helpers.simulated.memory import is_on_device
from tests.helpers.simulated.operators import Features


def on_simulated_device(function, *args, grouped_products=False, flash_attention=False, fp64=True, **kwargs):
    """Calls an importable function in a child that has the device. Tensors in the result come back on the CPU."""
    features, call = Features(grouped_products, flash_attention, fp64), partial(function, *args, **kwargs)
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as child:
        return pickle.loads(child.submit(_in_child, dict(os.environ), features, pickle.dumps(call)).result())


def on_simulated_ranks(size, function, *args, grouped_products=False, flash_attention=False, fp64=True, **kwargs):
    """Returns each rank's result. Each has a device of its own, and collectives go through gloo."""
    features, call = Features(grouped_products, flash_attention, fp64), partial(function, *args, **kwargs)
    return [pickle.loads(result) for result in run_ranks(size, _with_device, features, call)]


def _in_child(environment, features, pickled_call):
    os.environ.update(environment)  # a fork server's children have the server's
    call = pickle.loads(pickled_call)
    warnings.simplefilter("error")
    try:
        return _with_device(features, call)
    except BaseException as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:  # such as the failure of `pytest.raises`
            raise AssertionError(traceback.format_exc()) from None
        raise


def _with_device(features, call):
    register(features)
    torch.manual_seed(0)
    _ToHost(buffer := io.BytesIO()).dump(call())
    return buffer.getvalue()


class _ToHost(pickle.Pickler):
    def reducer_override(self, value):
        return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL) if is_on_device(value) else NotImplemented
