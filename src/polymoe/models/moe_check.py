"""Tells apart a model that polymoe can train, a dense one, and an MoE that it cannot reach."""

from torch import nn

from polymoe.errors import UserError
from polymoe.nn.block import Block, find_blocks


def require_blocks(model: nn.Module, place: str) -> list[Block]:
    if blocks := find_blocks(model):
        return blocks
    name = type(model).__name__
    if any("expert" in f"{path}{type(module).__name__}".lower() for path, module in model.named_modules()):
        raise UserError(
            f"{place}: {name} computes its experts itself instead of through transformers' experts interface, so "
            "polymoe cannot reach them. Choose another family, such as GraniteMoe, Mixtral, Qwen3-MoE or OLMoE."
        )
    raise UserError(
        f"{place}: {name} is a dense model, with no Mixture-of-Experts layers. Choose an MoE, such as "
        "ibm-granite/granite-3.1-1b-a400m-instruct, or make it one with model.upcycle: {} in a config."
    )
