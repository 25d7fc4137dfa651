import pytest
import torch

from polymoe.models.generation import generate
from polymoe.models.language_model import LanguageModel
from tests.helpers.simulated import DEVICE, on_simulated_device
from tests.helpers.tiny import MOE_FAMILIES, some_tokens, tiny_model


def second_document_is_isolated(model):
    tokens, positions = some_tokens(1, 12), torch.cat([torch.arange(5), torch.arange(7)])[None]
    packed = model.logits(model.hidden(tokens, positions)[0, 5:])
    return torch.allclose(packed, model.module(input_ids=tokens[:, 5:]).logits[0], atol=1e-4)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_family_is_packed_exactly_when_its_documents_stay_apart(family):
    model = LanguageModel(tiny_model(family))
    assert model.can_pack == second_document_is_isolated(model)
    assert all(weight.grad is None for weight in model.module.parameters())


def test_attention_families_pack_and_recurrent_ones_do_not():
    assert LanguageModel(tiny_model("granitemoe")).can_pack
    assert not LanguageModel(tiny_model("nemotron_h")).can_pack


def test_a_model_that_ignores_positions_in_its_mask_is_not_packed():
    module = tiny_model("mixtral")
    module.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": torch.ones_like(kwargs["input_ids"])}),
        with_kwargs=True,
    )
    assert not LanguageModel(module).can_pack


def findings(model):
    functions = [getattr(function, "__name__", None) for function in model.score_functions.values()]
    return model.can_pack, model.choices_per_token, functions, model.obstacles_to_sharing, model.fingerprint


def probed_from_the_host(family, changes):
    module, seen = tiny_model(family, **changes), set()
    weights, layers = dict(module.named_parameters(remove_duplicate=False)), module.base_model.layers

    def note(_layer, args):
        seen.add((args[0].device.type, sum(not next(layer.parameters()).is_cpu for layer in layers)))

    for layer in layers:
        layer.register_forward_pre_hook(note)
    model = LanguageModel(module, autocast=True, device=torch.device(DEVICE, 0), shard=True)
    assert all(weight is weights[name] for name, weight in module.named_parameters(remove_duplicate=False))
    return seen, findings(model), module.state_dict()


@pytest.mark.parametrize(
    ("family", "changes"),
    [("granitemoe", {"attention_dropout": 0.1}), ("gpt_oss", {}), ("deepseek_v3", {}), ("nemotron_h", {})],
)
def test_a_model_on_the_host_is_probed_on_its_device_one_layer_at_a_time(family, changes):
    seen, found, weights = on_simulated_device(probed_from_the_host, family, changes)
    expected = LanguageModel(tiny_model(family, **changes), autocast=True)
    assert (seen, found) == ({(DEVICE, 1)}, findings(expected))
    torch.testing.assert_close(weights, expected.module.state_dict(), rtol=0, atol=0)


def test_cudnn_attention_is_off_in_probes_training_recomputation_and_generation_and_on_again_after():
    module, enabled = tiny_model("granitemoe", num_hidden_layers=1), []
    attention = module.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    model = LanguageModel(module)
    probes = len(enabled)
    generate(model, [[3, 4]], task=0, max_new_tokens=1, batch_size=1, is_finished=bool)
    model.enable_recomputation()
    module.train()
    total = model.hidden(some_tokens(1), torch.arange(11)[None]).sum()
    total.backward(retain_graph=True)
    total.backward()
    assert enabled == [False] * (probes + 4)
    assert torch.backends.cuda.cudnn_sdp_enabled()
