"""Each private attribute of transformers is compared with what its public functions do."""

import pytest
import torch
from transformers import AutoModelForCausalLM, MixtralModel

from polymoe.models.internals import build_options, build_skeleton, needs_fp32
from tests.helpers.tiny import tiny_config, tiny_model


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
