"""Turns a model with `polymoe.MoE` layers into a stock transformers class that computes the same function."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from polymoe.models.internals import build_options
from polymoe.models.upcycling import polymoe_layers
from polymoe.nn.moe import MoE
from polymoe.nn.moe.options import Options

_LLAMAS = ("llama", "mistral", "qwen2")
_NEVER = ("experts_by_task", "eval_capacity_factor", "one_per_group", "expert_bias")
# Dense settings that an MoE family may lack: they act only in training, or the weights and `_features` tell.
_DISPENSABLE = {
    *("pretraining_tp", "attention_dropout", "attention_bias", "mlp_bias", "head_dim"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
}


class NoStockClass(Exception):
    """The message names what is in the way."""


class _StockFamily(NamedTuple):
    bases: tuple[str, ...]  # dense families with the same attention
    features: set[str]  # what it can express, as named by `_features`
    shared: str | None = None  # its shared expert, relative to the decoder layer
    bias: str = ""  # its correction bias, relative to the router


# The first that fits is used.
_FAMILIES = {
    "mixtral": _StockFamily(("llama", "mistral"), {"sliding_window"}),
    "qwen3_moe": _StockFamily(("qwen3",), {"normalize", "layers"}),
    "granitemoe": _StockFamily(("granite",), set()),
    "granitemoeshared": _StockFamily(("granite",), {"shared_expert_size"}, "shared_mlp"),
    "qwen2_moe": _StockFamily(
        _LLAMAS, {"normalize", "layers", "shared_expert_size", "gate_shared_expert"}, "mlp.shared_expert"
    ),
    "glm4_moe": _StockFamily(
        (*_LLAMAS, "qwen3"),
        {"scores", "normalize", "layers", "correction_bias", "groups", "shared_expert_size"},
        "mlp.shared_experts",
        "e_score_correction_bias",
    ),
    "ernie4_5_moe": _StockFamily(
        ("llama", "mistral", "ernie4_5"),
        {"layers", "correction_bias", "shared_expert_size"},
        "mlp.shared_experts",
        "moe_statics.e_score_correction_bias",
    ),
}


def to_stock(model: Any) -> Any:
    """The result shares weights with `model`, which is in fp32 and without adapters."""
    layers, base = polymoe_layers(model), model.config
    options = next(iter(layers.values())).options
    features = _features(options, base, len(layers))
    candidates = {name: family for name, family in _FAMILIES.items() if base.model_type in family.bases}
    if not candidates:
        raise NoStockClass(f"the attention of {base.model_type!r}")
    # Sigmoid scores are not an extra of this class but its only kind.
    candidates = {name: family for name, family in candidates.items() if "scores" not in family.features - features}
    for name, family in candidates.items():
        is_fit = features <= family.features and not _lost_settings(base, name)
        if is_fit and (stock := _convert(model, layers, name, family)) is not None:
            return stock
    if fitting := [name for name, family in candidates.items() if features <= family.features]:
        if lost := _lost_settings(base, fitting[0]):
            raise NoStockClass(f"the setting {' and '.join(lost)} of {base.model_type!r}")
        raise NoStockClass("the choice of layers" if "layers" in features else "the settings of its attention")
    never = features.difference(*(family.features for family in candidates.values()))
    raise NoStockClass(f"{' with '.join(sorted(never or features))} on {base.model_type!r}")


def _features(options: Options, base: Any, num_layers: int) -> set[str]:
    """Options that act only in training are no part of the function, and `scale` folds into the weights."""
    present = {name: getattr(options, name) for name in (*_NEVER, "correction_bias", "groups", "shared_expert_size")}
    present |= {
        "gate_shared_expert": options.gate_shared_expert,
        "scores": options.scores != "softmax",
        "normalize": not options.normalizes,
        "layers": num_layers < base.num_hidden_layers,
        "sliding_window": _window(base),
    }
    return {name for name, value in present.items() if value}


def _lost_settings(base: Any, name: str) -> list[str]:
    """Finds those that the model has changed and the family lacks. A short text's logits need not show their loss."""
    known, defaults = {*vars(CONFIG_MAPPING[name]()), *_DISPENSABLE}, vars(type(base)())
    return [key for key, usual in defaults.items() if key not in known and getattr(base, key, usual) != usual]


def _window(base: Any) -> int | None:
    """Other families ignore the key."""
    return base.sliding_window if base.model_type in ("mistral", "qwen2", "qwen3") else None


def _aligned(width: int | None) -> int:
    """The default experts of transformers need rows that are a multiple of 16 bytes."""
    return -(-(width or 0) // 8) * 8


@torch.no_grad()
def _convert(model: Any, layers: dict[str, MoE], name: str, family: _StockFamily) -> Any:
    config = _config(model, layers, name)
    with no_init_weights():
        stock = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager", **build_options(config)
        )
    wanted = stock.state_dict()
    state = {
        key: value for key, value in model.state_dict().items() if key.partition(".mlp.")[0] + ".mlp" not in layers
    }
    for path, layer in layers.items():
        state |= _layer_weights(layer, path.removesuffix("mlp"), name, family, wanted)
    if name == "ernie4_5_moe" and model.config.model_type != "ernie4_5":
        state |= {key: _interleaved(state[key], config.head_dim) for key in state if "q_proj" in key or "k_proj" in key}
    if {key: value.shape for key, value in state.items()} != {key: value.shape for key, value in wanted.items()}:
        return None
    stock.load_state_dict(state, assign=True)
    stock.tie_weights()
    tokens = torch.randint(config.vocab_size, (1, 16), generator=torch.Generator().manual_seed(0))
    expected, found = (module.eval()(input_ids=tokens, use_cache=False).logits for module in (model, stock))
    # By the median, since rounding may tip a token over to another expert.
    error = (found - expected).norm(dim=-1).median()
    return stock if error <= 1e-4 * expected.norm(dim=-1).median() else None


def _config(model: Any, layers: dict[str, MoE], name: str) -> Any:
    base, options = model.config, next(iter(layers.values())).options
    numbers = [int(path.split(".")[-2]) for path in layers]
    size, shared = _aligned(options.expert_size), options.shared_expert_size or 0
    attention = model.base_model.layers[0].self_attn
    num_shared = -(-shared // size)
    values: dict[str, Any] = {
        "num_experts_per_tok": options.top_k,
        "moe_k": options.top_k,
        **dict.fromkeys(
            ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), options.num_experts
        ),
        "moe_intermediate_size": size,
        "norm_topk_prob": options.normalizes,
        "mlp_only_layers": sorted(set(range(base.num_hidden_layers)) - set(numbers)),
        "first_k_dense_replace": numbers[0],
        "moe_layer_start_index": numbers[0],
        "moe_layer_end_index": numbers[-1],
        "shared_intermediate_size": shared,
        "shared_expert_intermediate_size": shared or 1,
        "n_shared_experts": num_shared or 1,
        "moe_num_shared_experts": num_shared,
        "n_group": options.groups or 1,
        "topk_group": options.top_groups or 1,
        "routed_scaling_factor": 1.0,
        "router_aux_loss_coef": options.balance_coefficient,
        "qkv_bias": attention.q_proj.bias is not None,
        "attention_bias": attention.q_proj.bias is not None,
        "use_qk_norm": hasattr(attention, "q_norm"),
        "sliding_window": _window(base),
    }
    known = vars(CONFIG_MAPPING[name]())
    if "moe_intermediate_size" not in known:
        values["intermediate_size"] = size
    kept = known.keys() - {"model_type", "architectures"}
    values = {key: value for key, value in (base.to_dict() | values).items() if key in kept}
    values["head_dim"] = attention.head_dim
    if name == "glm4_moe":
        values["rope_parameters"] = base.rope_parameters | {"partial_rotary_factor": 1.0}
        values["partial_rotary_factor"] = 1.0
    return CONFIG_MAPPING[name](**values)


def _layer_weights(
    layer: MoE, prefix: str, name: str, family: _StockFamily, wanted: dict[str, Tensor]
) -> dict[str, Tensor]:
    """What the class has and the layer lacks is zero, as is the padding of a narrower shared expert."""
    block, router = ("block_sparse_moe", "router") if name.startswith("granite") else ("mlp", "gate")
    ours = layer.state_dict()
    gate_up_E2IH = ours["experts.gate_up_proj"].unflatten(1, (2, -1))
    extra = _aligned(gate_up_E2IH.shape[2]) - gate_up_E2IH.shape[2]
    weights = {
        f"{block}.{router}.weight": ours["router.weight"],
        f"{block}.experts.gate_up_proj": F.pad(gate_up_E2IH, (0, 0, 0, extra)).flatten(1, 2),
        f"{block}.experts.down_proj": F.pad(ours["experts.down_proj"], (0, extra)).mul_(layer.options.scale),
    }
    if layer.options.correction_bias:
        weights[f"{block}.{router}.{family.bias}"] = ours["router.correction_bias"]
    if layer.shared_expert is not None:
        gate, up, down = (ours[f"shared_expert.{part}_proj.weight"] for part in ("gate", "up", "down"))
        if layer.shared_expert_gate is not None:
            weights["mlp.shared_expert_gate.weight"] = ours["shared_expert_gate.weight"]
        elif "gate_shared_expert" in family.features:  # a zero gate lets one half through
            down = 2 * down
        parts = {"gate_proj": gate, "up_proj": up, "down_proj": down}
        if name == "granitemoeshared":
            parts = {"input_linear": torch.cat([gate, up]), "output_linear": down}
        weights |= {f"{family.shared}.{part}.weight": weight for part, weight in parts.items()}

    state = {prefix + key: weight for key, weight in weights.items()}
    for key, like in wanted.items():
        if key.startswith(f"{prefix}{block}.") and ("shared_expert" in key or key.endswith("correction_bias")):
            padded: Any = torch.zeros_like(like)
            if key in state:
                padded[..., *map(slice, state[key].shape)] = state[key]
            state[key] = padded
    return state


def _interleaved(weight: Tensor, head_size: int) -> Tensor:
    """Llama rotates feature i with i + half a head, and ERNIE with its neighbour."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(weight.shape)
