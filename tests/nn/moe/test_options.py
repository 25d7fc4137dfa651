import re

import pytest
import torch
from torch import nn

from polymoe import UserError
from polymoe.nn.moe import MoE, Routers

OWN = {"expert_size": None, "experts": [nn.Identity()] * 8}
REFUSED = [
    ({"capacity": 1}, "unknown option 'capacity'. Did you mean 'capacity_factor'?"),
    ({"num_experts": 0}, "num_experts=0. Give a positive integer"),
    ({"top_k": 2.0}, "top_k=2.0. Give a positive integer"),
    ({"top_k": 9}, "top_k=9 with 8 experts"),
    ({"capacity_factor": 0}, "Give a positive number"),
    ({"z_coefficient": float("nan")}, "at least 0"),
    ({"balance_coefficient": None}, "at least 0"),
    ({"correction_bias": 0.001}, "True or False"),
    ({"scores": "sigmod"}, "Did you mean 'sigmoid'?"),
    ({"activation": nn.PReLU()}, "a name or a plain function"),
    ({"activation": lambda pre: pre[:, :1]}, "keep or halve"),
    ({"gate_shared_expert": True}, "Set shared_expert_size too"),
    ({"correction_rate": 0.1}, "Set correction_bias too"),
    ({"batch_priority": True}, "Set capacity_factor or eval_capacity_factor too"),
    ({"groups": 2}, "Set top_groups too"),
    ({"top_groups": 2}, "Set groups too"),
    ({"groups": 3, "top_groups": 1}, "8 experts make no 3 equal groups"),
    ({"groups": 4, "top_groups": 5}, "give 1 to 4"),
    ({"groups": 4, "top_groups": 1, "top_k": 3}, "give 2 to 4"),
    ({"groups": 2, "top_groups": 1, "one_per_group": True}, "Choose one"),
    ({"one_per_group": True, "top_k": 8}, "nothing to choose"),
    ({"orthogonality_per_group": True, "orthogonality_coefficient": 1}, "Set groups or one_per_group too"),
    ({"orthogonality_per_group": True, "one_per_group": True}, "Set orthogonality_coefficient too"),
    ({"experts_by_type": [4, 4]}, "a list of different expert ids below 8"),
    ({"experts_by_type": [range(9)]}, "a list of different expert ids below 8"),
    ({"experts_by_task": [[0, 0, 1]]}, "a list of different expert ids below 8"),
    ({"experts_by_task": [range(7), [7]]}, "task1 has 1 experts"),
    ({"experts_by_task": [range(6)]}, "may use experts [6, 7]"),
    ({"experts_by_task": [range(4), range(4, 8)], "experts_by_type": [range(4)]}, "task1/type0 has 0 experts"),
    ({"experts_by_type": [range(2), range(2, 8)], "one_per_group": True}, "sets of [2, 6] experts"),
    ({"expert_size": None}, "exactly one of expert_size and experts"),
    (OWN | {"expert_size": 4}, "exactly one of expert_size and experts"),
    (OWN | {"num_experts": 4}, "num_experts=4 and 8 modules"),
    (OWN | {"activation": "gelu"}, "an option of the built-in experts"),
    (OWN | {"experts": [torch.tanh] * 8}, "Give a list of modules"),
    ({"router": torch.tanh}, "Give an nn.Module"),
    ({"router": nn.Identity(), "correction_bias": True}, "an option of the built-in router"),
    ({"router": nn.Identity(), "orthogonality_coefficient": 1}, "no matrix `weight`"),
]
BAD_CALLS = [
    ({}, {"x": torch.ones(2, 5)}, "shape [2, 5]. Give [..., 4]"),
    ({}, {"mask": torch.ones(3, 2)}, "mask of shape [3, 2] for an input of shape [2, 3, 4]"),
    ({}, {"task_ids": torch.ones(2)}, "task_ids of dtype torch.float32"),
    ({"experts_by_type": [range(8)]}, {}, "no token_types, which experts_by_type needs"),
    ({"experts_by_task": [range(8)] * 2}, {"task_ids": torch.tensor([0, 2])}, "up to 2, but experts_by_task has 2"),
    ({"balance_scope": "example"}, {"x": torch.ones(6, 4)}, "no example_ids"),
]


@pytest.mark.parametrize(("options", "message"), REFUSED)
def test_options_that_make_no_sense_are_refused_when_the_layer_is_built(options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        MoE(**{"hidden_size": 4, "expert_size": 4} | options)


@pytest.mark.parametrize(("options", "call", "message"), BAD_CALLS)
def test_inputs_that_do_not_fit_are_refused(options, call, message):
    layer = MoE(4, 4, **options)
    with Routers(layer).record(), pytest.raises(UserError, match=re.escape(message)):
        layer(**{"x": torch.ones(2, 3, 4)} | call)
