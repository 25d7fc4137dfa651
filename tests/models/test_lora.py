import copy

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import polymoe
from tests.helpers.tiny import MOE_FAMILIES, gradients, randomize, some_tokens, tiny_model


def logits(model):
    return model(input_ids=some_tokens(), use_cache=False).logits


def adapted(family, **options):
    model = polymoe.add_lora(tiny_model(family), rank=3, alpha=5, **options)
    randomize(model, ".b")
    return model


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_ours_merged_and_peft_agree_in_logits_and_gradients(family, tmp_path):
    model = adapted(family)
    ours = logits(model)
    assert not torch.allclose(ours, logits(tiny_model(family)), atol=1e-2)

    polymoe.save_lora(model, tmp_path / "adapter")
    peft = PeftModel.from_pretrained(tiny_model(family, "eager"), tmp_path / "adapter", is_trainable=True).eval()
    torch.testing.assert_close(logits(peft), ours, rtol=1e-4, atol=1e-4)

    # Equal logits after a step of gradient descent show that every adapter's gradient is equal.
    for stepped in (model, peft):
        logits(stepped).square().mean().backward()
        torch.optim.SGD([weight for weight in stepped.parameters() if weight.requires_grad], lr=0.1).step()
    assert not torch.allclose(logits(model), ours, atol=1e-3)
    torch.testing.assert_close(logits(peft), logits(model), rtol=1e-4, atol=1e-4)

    polymoe.merge_lora(model).save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", experts_implementation="eager")
    torch.testing.assert_close(logits(merged), logits(peft), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", ["attention", "experts"])
def test_one_kind_of_target_loads_in_peft(target, tmp_path):
    model = adapted("mixtral", targets=[target])
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert len(trained) == {"attention": 16, "experts": 8}[target]
    polymoe.save_lora(model, tmp_path)
    peft = PeftModel.from_pretrained(tiny_model("mixtral", "eager"), tmp_path)
    torch.testing.assert_close(logits(peft), logits(model), rtol=1e-4, atol=1e-4)


def test_new_adapters_change_nothing_and_every_routed_experts_adapter_learns():
    model = tiny_model("granitemoe", "eager")
    before = logits(model)
    after = logits(polymoe.add_lora(model, rank=2))
    torch.testing.assert_close(after, before, rtol=1e-4, atol=1e-5)
    after.square().sum().backward()
    assert all(".lora." in name for name in gradients(model))
    of_experts = [grad for name, grad in gradients(model).items() if ".experts." in name and name.endswith(".b")]
    assert len(of_experts) == 4
    assert all(grad.flatten(1).any(dim=1).all() for grad in of_experts)


@pytest.mark.parametrize("autocast", [False, True])
def test_adapters_stay_fp32_on_a_bf16_base(autocast):
    model = polymoe.add_lora(tiny_model("mixtral").bfloat16(), rank=2)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits(model).float().sum().backward()
    assert {grad.dtype for grad in gradients(model).values()} == {torch.float32}


def test_a_copy_is_independent_and_merging_restores_the_stock_names():
    model = adapted("mixtral")
    merged = polymoe.merge_lora(copy.deepcopy(model))
    assert merged.state_dict().keys() == tiny_model("mixtral").state_dict().keys()
    merged.set_experts_implementation("eager")
    torch.testing.assert_close(logits(merged), logits(model), rtol=1e-4, atol=1e-4)


def test_adapters_load_back_from_save_pretrained_as_trainer_does_it(tmp_path):
    model, fresh = adapted("mixtral"), polymoe.add_lora(tiny_model("mixtral"), rank=3, alpha=5)
    model.save_pretrained(tmp_path)
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(logits(fresh), logits(model))


def test_a_backend_that_would_ignore_the_adapters_is_refused():
    model = adapted("mixtral")
    model.set_experts_implementation("eager")
    with pytest.raises(polymoe.UserError, match="ignore the adapters"):
        logits(model)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: tiny_model("llama"), {}, "dense model"),
        (lambda: tiny_model("jetmoe"), {}, "computes its experts itself"),
        (lambda: adapted("mixtral"), {}, "already has adapters"),
        (lambda: tiny_model("mixtral"), {"rank": 0}, "rank=0"),
        (lambda: tiny_model("mixtral"), {"targets": ["head"]}, "targets="),
    ],
)
def test_mistakes_are_named(build, options, message):
    with pytest.raises(polymoe.UserError, match=message):
        polymoe.add_lora(build(), **options)
