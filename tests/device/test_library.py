"""The library in a loop of the user's own, on a simulated device and on cuda."""

import pytest
import torch
from safetensors.torch import load_file

import polymoe
from polymoe.kernels.linear import linear
from tests.device.devices import cases_on_devices, on_devices
from tests.helpers.tiny import some_tokens, tiny_model
from tests.stages.cases import Training

LAYERS = {
    "grouped": {"scores": "sigmoid", "correction_bias": True, "groups": 2, "top_groups": 1, "shared_expert_size": 8},
    "capacity": {"capacity_factor": 1.0, "batch_priority": True, "expert_bias": True, "balance_scope": "example"},
    "by-task": {"experts_by_task": [range(3), range(2, 4)], "orthogonality_coefficient": 0.1, "z_coefficient": 0.1},
    "one-per-group": {"one_per_group": True, "recompute": True, "balance_scope": "microbatch", "activation": "gelu"},
}


def train_a_layer(device, options, exact):
    """Returns the gradients, the Gram matrices, the tasks' weights and the routers' statistics of the second step."""
    torch.manual_seed(0)
    layer = polymoe.MoE(hidden_size=16, expert_size=8, num_experts=4, top_k=2, **options)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), layer).to(device)
    routers, monitor = polymoe.Routers(model), polymoe.Monitor(model, ["a", "b"], exact=exact, watch=[""])
    balancer, optimizer = polymoe.Balancer(monitor, "pcgrad"), torch.optim.SGD(model.parameters(), 0.01)
    task_ids, mask = torch.tensor([0, 1, 1, 0], device=device), (torch.rand(4, 6) < 0.9).to(device)
    for x, target in zip(torch.randn(2, 4, 6, 8).to(device), torch.randn(2, 4, 6, 16).to(device), strict=True):
        optimizer.zero_grad()
        for weights in balancer.passes():
            with monitor.record(task_ids), routers.record(task_ids, mask=mask):
                losses = (model(x) - target).square().mean((1, 2))
                ((weights[task_ids] * losses).sum() + routers.loss()).backward()
        optimizer.step()
        result, statistics = monitor.finish(), routers.finish()
    return [weight.grad.cpu() for weight in model.parameters()], dict(result.gram), balancer.weights, statistics


@cases_on_devices("layer", LAYERS, ["without_fp64"], dict.fromkeys(LAYERS, "without_fp64"))
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "sketch"])
def test_a_layer_is_trained_monitored_and_balanced_as_on_the_cpu(layer, exact, device):
    found = device.call(train_a_layer, device.name, LAYERS[layer], exact)
    expected = train_a_layer("cpu", LAYERS[layer], exact)
    torch.testing.assert_close(found, expected, rtol=0.01 if device.name == "cuda" else 1e-4, atol=1e-4)


def scores_after_draws(device):
    module = torch.get_device_module(device)
    data = torch.arange(3, device=device)
    state = module.get_rng_state()
    found = polymoe.evaluate(
        lambda batch: torch.stack(batch) + torch.rand(1, device=device),
        list(data),
        lambda predictions, _: {"floors": [int(value) for value in predictions]},
    )
    assert torch.equal(state, module.get_rng_state())
    return found


@on_devices("plain")
def test_evaluation_leaves_the_devices_random_state_as_it_was(device):
    assert device.call(scores_after_draws, device.name) == {"floors": [0, 1, 2]}


def save_and_merge(device, folder):
    model = tiny_model("qwen2_moe").to(device)
    polymoe.add_lora(model, 4)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.detach().copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) / 10)
    polymoe.save_lora(model, folder / device)
    before = model(some_tokens().to(device)).logits
    polymoe.merge_lora(model)
    after = model(some_tokens().to(device)).logits
    return load_file(folder / device / "adapter_model.safetensors"), before.detach().cpu(), after.detach().cpu()


@on_devices("without_fp64")
def test_adapters_are_added_saved_and_merged_on_the_device(tmp_path, device):
    found = device.call(save_and_merge, device.name, tmp_path)
    torch.testing.assert_close(found, save_and_merge("cpu", tmp_path), rtol=1e-3, atol=1e-3)


def with_an_odd_number_of_outputs(device):
    """Returns the output and the gradients. So many rows get a padded weight, off the CPU."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape).to(device).requires_grad_() for shape in ((2, 130, 8), (11, 8), (11,))]
    result = linear(*leaves)
    assert result.is_contiguous() == (device == "cpu")
    return [
        x.cpu() for x in (result.detach(), *torch.autograd.grad(result, leaves, torch.randn(2, 130, 11).to(device)))
    ]


@on_devices("plain")
def test_a_linear_layer_that_is_padded_gives_what_it_does_on_the_cpu(device):
    found = device.call(with_an_odd_number_of_outputs, device.name)
    torch.testing.assert_close(found, with_an_odd_number_of_outputs("cpu"), rtol=1e-4, atol=1e-4)


def train_in_stages(device):
    training = Training("recomputed", device)
    training.optimizer.param_groups[0]["eps"] = 0.01  # Adam would blow up the rounding of tiny gradients
    grams = dict(training.run(range(5)).update(5).gram)
    return grams, {name: weight.cpu() for name, weight in training.stages.merge().state_dict().items()}


@on_devices("without_fp64")
def test_stages_train_are_monitored_and_merge_as_on_the_cpu(device):
    tolerance = 0.01 if device.name == "cuda" else 1e-3
    found = device.call(train_in_stages, device.name)
    torch.testing.assert_close(found, train_in_stages("cpu"), rtol=tolerance, atol=tolerance)
