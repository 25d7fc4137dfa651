import pytest
import torch

from polymoe.config import TrainConfig
from polymoe.data import Batch
from polymoe.data.batch import IGNORE
from polymoe.models.language_model import LanguageModel
from polymoe.run.train.step import ForwardBackward
from tests.helpers.tiny import gradients, some_tokens, tiny_model


@pytest.mark.parametrize(("family", "choices"), [("mixtral", 2), ("qwen3_moe", 3), ("granitemoe", 3)])
def test_the_default_balance_loss_has_the_value_and_the_gradient_of_transformers_own(family, choices):
    """With one layer, since transformers pools the layers' counts, where polymoe balances each."""
    settings = {"num_hidden_layers": 1, "num_experts_per_tok": choices, "router_aux_loss_coef": 0.03}
    ours, stock, tokens = tiny_model(family, **settings), tiny_model(family, "eager", **settings), some_tokens(1, 24)
    expected = 0.03 * stock(tokens, output_router_logits=True, use_cache=False).aux_loss
    if family == "granitemoe" and isinstance(expected, float):
        pytest.skip("in transformers 5.17, Granite records no router logits, so its own loss is always 0")
    expected.backward()

    passes, zeros = ForwardBackward(LanguageModel(ours), TrainConfig(), ["task"]), torch.zeros_like(tokens)
    no_targets = {"labels": torch.full_like(tokens, IGNORE), "task_ids": zeros, "example_ids": zeros}
    no_targets |= {"num_tokens": 24, "num_targets": 0}
    passes([Batch(input_ids=tokens, position_ids=torch.arange(24)[None], **no_targets)])
    found = passes.router_losses.coefficient * passes.router_losses.finish(update=True)["train/balance_loss"]
    assert found == pytest.approx(expected.item(), rel=1e-5)
    wanted = gradients(stock)
    assert max(gradient.abs().max() for gradient in wanted.values()) > 1e-3
    torch.testing.assert_close({name: gradients(ours)[name] for name in wanted}, wanted, rtol=1e-4, atol=1e-7)
