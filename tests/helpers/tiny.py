"""Tiny random models of real families."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import polymoe

VOCAB = 261
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 0,
}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_NUMBERED = {"num_experts": 4, "num_experts_per_tok": 2}
_GROUPED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 12}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 4}
SETTINGS = {
    "granitemoe": _LOCAL | {"logits_scaling": 3.0, "tie_word_embeddings": True},
    "granitemoeshared": _LOCAL | {"shared_intermediate_size": 8},
    "mixtral": _LOCAL,
    "qwen2_moe": _NUMBERED | {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 8},
    "qwen3_moe": _NUMBERED | {"moe_intermediate_size": 12},
    "olmoe": _NUMBERED,
    "deepseek_v3": _GROUPED
    | {
        "first_k_dense_replace": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 12, "moe_layer_start_index": 0},
    "gpt_oss": _LOCAL | {"head_dim": 8, "sliding_window": 4, "swiglu_limit": 0.5},
    # Ungated experts, and a recurrent layer.
    "nemotron_h": _GROUPED
    | _MAMBA
    | {
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "num_hidden_layers": 4,
        "head_dim": 8,
        "moe_shared_expert_intermediate_size": 8,
    },
    "glm4_moe": _GROUPED | {"head_dim": 8},
    "llama": {},
    "jetmoe": {"num_local_experts": 2, "kv_channels": 4},
}
_WITH_STACKS = [family for family in SETTINGS if family not in ("llama", "jetmoe")]
MOE_FAMILIES = [family for family in _WITH_STACKS if family != "glm4_moe"]  # whose experts are DeepSeek's


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **_COMMON | SETTINGS[family] | changes)


def tiny_model(family, implementation="polymoe", **changes):
    """The same weights for the same arguments, whatever the implementation."""
    polymoe.register()
    torch.manual_seed(0)
    options = {"experts_implementation": implementation} if family in _WITH_STACKS else {}
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes), **options)
    randomize(model, ("proj_bias", "correction_bias"))
    return model.eval()


@torch.no_grad()
def randomize(model, suffix):
    """For weights that start at zero, and would hide mistakes."""
    for name, weight in model.state_dict().items():
        if name.endswith(suffix):
            weight.normal_(std=0.2)


def some_tokens(rows=2, width=11):
    return torch.randint(VOCAB, (rows, width), generator=torch.Generator().manual_seed(1))


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
