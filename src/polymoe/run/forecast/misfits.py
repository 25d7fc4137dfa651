"""Finds sizes in a model's config that do not fit together."""

from collections.abc import Iterator
from typing import Any

from polymoe.parallel.mesh import divisors
from polymoe.run.forecast.passes import TOP_K_NAMES


def misfits(text_config: Any, experts: int) -> Iterator[str]:
    """Finds sizes that transformers accepts and then fails on. They only warn, since a family may ignore them."""
    sizes = {name: value for name, value in vars(text_config).items() if isinstance(value, int) and value > 0}
    for name in TOP_K_NAMES:
        if sizes.get(name, 0) > experts:
            yield _misfit(name, sizes[name], f"exceeds the {experts} experts", "Lower it")
    if (heads := sizes.get("num_attention_heads")) is None:
        return
    if heads % (groups := sizes.get("num_key_value_heads", heads)):
        fault = f"does not divide num_attention_heads, {heads}"
        yield _misfit("num_key_value_heads", groups, fault, f"Choose from {divisors(heads)}")
    # Rotary positions turn a head's values in pairs.
    step = heads * (2 if getattr(text_config, "rope_parameters", None) else 1)
    if "head_dim" not in sizes and (hidden := sizes.get("hidden_size", 0)) % step:
        fault = f"does not give {heads} heads {'one width' if hidden % heads else 'an even width'}"
        yield _misfit("hidden_size", hidden, fault, f"Make it a multiple of {step}, or change num_attention_heads")


def _misfit(name: str, value: int, fault: str, fix: str) -> str:
    return f"model.config.{name} is {value}, which {fault}. Most families fail on that. {fix}."
