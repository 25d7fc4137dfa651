"""polymoe behind transformers' experts interface, and the private attributes that it reads."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, MixtralModel
from transformers.activations import ACT2FN

import polymoe
from polymoe.kernels.activations import NAMED
from polymoe.models.formats.export_check import load_stock
from polymoe.models.internals import build_options, build_skeleton, needs_fp32
from polymoe.nn.block import is_experts
from polymoe.nn.stacked_experts import activation_name
from tests.helpers.tiny import MOE_FAMILIES, gradients, some_tokens, tiny_config, tiny_model


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_logits_and_gradients_equal_the_eager_backend(family):
    results = []
    for implementation in ("polymoe", "eager"):
        model = tiny_model(family, implementation)
        output = model(input_ids=some_tokens(), labels=some_tokens(), use_cache=False)
        output.loss.backward()
        results.append({"logits": output.logits, **gradients(model)})
    assert any("experts.down_proj" in name for name in results[0])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_generation_equals_the_eager_backend():
    ours, eager = (
        tiny_model("mixtral", implementation).generate(some_tokens(1), max_new_tokens=6, do_sample=False)
        for implementation in ("polymoe", "eager")
    )
    assert torch.equal(ours, eager)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_whole_model_with_adapters_compiles_to_one_graph():
    model = polymoe.add_lora(tiny_model("mixtral", num_hidden_layers=1), rank=2)
    results = []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        model.zero_grad()
        run(input_ids=some_tokens(), labels=some_tokens(), use_cache=False).loss.backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results)


def experts_classes():
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"@use_experts_implementation.*\nclass (\w+)", file.read_text(encoding="utf-8")):
            yield pytest.param(f"transformers.models.{file.parent.name}.{file.stem}", name, id=name)


def small_experts(module_name, class_name):
    """Builds the class from whichever of its family's default configs it accepts, at small sizes."""
    experts_class = getattr(importlib.import_module(module_name), class_name)
    configs = importlib.import_module(module_name.replace("modeling_", "configuration_"))
    parameters, failures = inspect.signature(experts_class).parameters, []
    for name in configs.__all__:
        try:
            config = getattr(configs, name)()
            for key, value in list(vars(config).items()):
                if re.search("hidden_size|intermediate_size|latent|hidden_dim", key) and not isinstance(value, bool):
                    vars(config)[key] = 8
                elif re.fullmatch("(moe_)?(num|n)_(local_|routed_)?experts", key):
                    vars(config)[key] = 4
            return experts_class(config, **{"layer_idx": 0} if "layer_idx" in parameters else {})
        except Exception as error:
            failures.append(error)
    raise ExceptionGroup(class_name, failures)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("module_name", "class_name"), list(experts_classes()))
def test_every_experts_class_in_transformers_equals_its_own_forward(module_name, class_name):
    polymoe.register()
    module = small_experts(module_name, class_name)
    assert is_experts(module)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=1.5)  # large enough to reach the clamps of custom gates
    x, weight = torch.randn(9, 8, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    index, grad = torch.rand(9, 4).topk(2).indices, torch.randn(9, 8)
    results = []
    for implementation in ("polymoe", "eager"):
        module.config._experts_implementation = implementation
        output = module(x, index, weight)
        results.append([output, *torch.autograd.grad(output, [x, weight, *module.parameters()], grad)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("is_gated", [False, True])
def test_an_activation_that_gets_a_name_computes_the_same(is_gated):
    functions = {key: ACT2FN[key] for key in ACT2FN if key != "xielu"}  # that one looks for a CUDA kernel
    names = {key: name for key, function in functions.items() if (name := activation_name(function, is_gated))}
    assert {"silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"} <= names.keys()
    gate, up = torch.linspace(-12, 12, 97), torch.randn(97)
    for key, name in names.items():
        found = NAMED[name](torch.cat([gate, up]) if is_gated else gate)
        torch.testing.assert_close(found, functions[key](gate) * (up if is_gated else 1))


@pytest.mark.parametrize(("family", "attention"), [("mixtral", "sdpa"), ("gpt_oss", "eager")])
def test_the_attention_is_the_one_that_transformers_chooses(family, attention):
    chosen = AutoModelForCausalLM.from_config(tiny_config(family)).config._attn_implementation
    assert build_options(tiny_config(family))["attn_implementation"] == chosen == attention


@pytest.mark.parametrize("model_class", [None, MixtralModel])
def test_a_skeleton_has_the_shapes_of_its_class_and_ignores_a_kernel_that_the_config_names(model_class):
    skeleton = build_skeleton(tiny_config("mixtral", attn_implementation="no-such-kernel"), model_class)
    model = tiny_model("mixtral") if model_class is None else tiny_model("mixtral").model
    assert type(skeleton) is type(model)
    assert {name: (t.shape, t.is_meta) for name, t in skeleton.state_dict().items()} == {
        name: (t.shape, True) for name, t in model.state_dict().items()
    }


def test_the_tensors_that_need_fp32_are_those_that_transformers_loads_so(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    in_fp32 = [name for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32]
    assert [name for name in model.state_dict() if needs_fp32(model, name)] == in_fp32 != []


def test_a_loaded_model_takes_no_kernels_from_the_hub(tmp_path):
    """On a GPU they would be downloaded at the first `train()`, and replace the forward of norms and activations."""
    tiny_model("granitemoe").save_pretrained(tmp_path)
    assert not polymoe.load(tmp_path).use_kernels
    assert not load_stock(str(tmp_path)).use_kernels
