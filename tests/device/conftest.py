import operator
from functools import partial

import pytest

from polymoe.kernels import interface
from tests.device.devices import SIMULATED, Device
from tests.helpers.simulated import DEVICE, on_simulated_device


@pytest.fixture
def device(request, monkeypatch):
    kind, _, variant = request.param.partition("-")
    if kind == "simulated":
        return Device(DEVICE, partial(on_simulated_device, **SIMULATED[variant]))
    choose = interface.choose_backend
    monkeypatch.setattr(
        interface, "choose_backend", lambda asked, on, dtype: choose(variant if on.type == kind else asked, on, dtype)
    )
    return Device(kind, operator.call)
