"""Opens the model that a job begins with."""

import pytest
import torch

from polymoe.config import load_config
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.placement import Placement
from polymoe.run.session import open_session
from tests.helpers import bases
from tests.helpers.tiny import some_tokens

QUICK = *bases.QUICK, "checkpoint.every=0", "train.lr=0.03", "train.warmup_steps=0"
EVERYWHERE = "[attention, experts, mlp, router, embeddings]"


def at_start(project, *overrides):
    """Returns the `model` section that the run would store, and the model before its first step."""
    with open_session(load_config(project.config, overrides), gradients=True, quiet=True) as session:
        return session.config.model, session.load_model(list(session.config.tasks)).module


def trained(project, run="run"):
    return SavedModel.open(project.folder / run).load(torch.float32)


@torch.no_grad()
def assert_same_logits(found, expected):
    """The input has the last tokens of the vocabulary, which may be new. `found` may have still more."""
    tokens, size = some_tokens(), expected.config.get_text_config().vocab_size
    tokens %= size
    tokens[0, :4] = torch.tensor([size - 1, size - 2, 5, 9])
    ours, theirs = (model.eval()(input_ids=tokens, use_cache=False).logits for model in (found, expected))
    torch.testing.assert_close(ours[..., :size], theirs, rtol=1e-4, atol=1e-4)


def refusal(command, project, *overrides):
    """Returns the one message of `train`, which comes before any weights load."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Placement, "build")
        status, _, errors = command("train", project.config, *QUICK, "output=refused", *overrides)
    assert status == 2, errors
    assert "Traceback" not in errors
    return " ".join(errors.split())
