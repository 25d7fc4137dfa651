"""LoRA on a transformers MoE: where adapters go, adding and merging them, and the rows of tokens that train too."""

from polymoe.models.lora.adapters import (
    adapted_weights,
    add_lora,
    has_lora,
    layers_with_adapters,
    merge_lora,
    require_kernel,
)
from polymoe.models.lora.targets import adaptable_weights
from polymoe.models.lora.token_rows import (
    ROWS,
    add_token_rows,
    layers_with_rows,
    set_trained_rows,
    trained_rows,
    trained_tokens,
    untrained_tokens,
)

__all__ = [
    "ROWS",
    "adaptable_weights",
    "adapted_weights",
    "add_lora",
    "add_token_rows",
    "has_lora",
    "layers_with_adapters",
    "layers_with_rows",
    "merge_lora",
    "require_kernel",
    "set_trained_rows",
    "trained_rows",
    "trained_tokens",
    "untrained_tokens",
]
