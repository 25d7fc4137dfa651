import pytest
import torch
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeRMSNorm

from polymoe.models.norms import fuse_norms
from tests.helpers.tiny import gradients, randomize, some_tokens, tiny_model
from tests.kernels.cases import needs_cuda


def is_fused(module):
    return "forward" in vars(module)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_fused_norms_change_no_logit_and_no_gradient(family):
    results = []
    for fused in (False, True):
        model = tiny_model(family)
        randomize(model, "norm.weight")
        if fused:
            fuse_norms(model)
            assert all(is_fused(part) == type(part).__name__.endswith("RMSNorm") for part in model.modules())
        output = model(input_ids=some_tokens(), labels=some_tokens())
        output.loss.backward()
        results.append((output.logits, gradients(model)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_under_autocast_a_fused_norm_keeps_its_dtype_and_is_as_near_to_fp32(device, weight_dtype):
    x, grad = torch.randn(2, 3, 50, 64, device=device).bfloat16()
    weight = torch.randn(64, device=device).bfloat16()

    def run(x_dtype, weight_dtype, fused):
        norm, leaf = GraniteMoeRMSNorm(64), x.to(x_dtype, copy=True).requires_grad_()
        norm.weight = torch.nn.Parameter(weight.to(weight_dtype))
        if fused:
            fuse_norms(norm)
        with torch.autocast(device, torch.bfloat16):
            y = norm(leaf)
        return y, *torch.autograd.grad(y, [leaf, norm.weight], grad.to(y.dtype))

    stock, fused = (run(torch.bfloat16, weight_dtype, fused) for fused in (False, True))
    for exact, theirs, ours in zip(run(torch.float32, torch.float32, False), stock, fused, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, hidden_states: torch.rms_norm(hidden_states, [8], 1 + self.weight, self.variance_epsilon),
        lambda self, hidden_states: torch.rms_norm(hidden_states, [8], self.weight, 2 * self.variance_epsilon),
        lambda self, hidden_states, gate=None: GraniteMoeRMSNorm.forward(self, hidden_states),
    ],
)
def test_a_norm_that_computes_something_else_is_left_alone(forward):
    norm = type("OtherRMSNorm", (GraniteMoeRMSNorm,), {"forward": forward})(8)
    fuse_norms(norm)
    assert not is_fused(norm)
