"""docs/balancing.md."""

import re
from pathlib import Path

import pytest
import torch

from tests.balance.oracle import balanced_step, examples, net, split

PAGE = Path(__file__).parents[2] / "docs/balancing.md"


def test_its_code_runs():
    model, microbatches = net(), split(examples(), 4)
    names = {"model": model, "steps": [microbatches] * 3, "optimizer": torch.optim.SGD(model.parameters(), lr=0.001)}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), flags=re.DOTALL)), names)
    balanced_step(model, names["monitor"], names["balancer"], microbatches)
    assert sum(1 / weight for weight in names["balancer"].weights.values()) == pytest.approx(3)
    assert len(set(names["balancer"].weights.values())) == 3
