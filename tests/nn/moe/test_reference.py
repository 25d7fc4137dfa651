"""Any mixture of options against the naive layer, in fp64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polymoe.nn.moe import MoE, Routers
from tests.nn.moe.naive import ACTIVATIONS, Naive

SELECTIONS = ["plain", "best_groups", "one_per_group"]
POOLS = ["none", "by_type", "by_task", "both"]


@st.composite
def routing_options(draw, selection, pools):
    groups, per_group = draw(st.integers(1, 3)), draw(st.integers(2, 3))
    size = groups * per_group
    if selection == "one_per_group":
        options = {"one_per_group": True, "top_k": groups}
    elif selection == "best_groups":
        top = draw(st.integers(1, groups))
        options = {"groups": groups, "top_groups": top, "top_k": draw(st.integers(1, min(3, top * per_group)))}
    else:
        options = {"top_k": draw(st.integers(1, min(3, size)))}

    # Pools are scattered over the experts. They may overlap, and without groups differ in size.
    if pools == "both":
        order = draw(st.permutations(range(4 * size)))
        a, b, c, d = (order[start::4] for start in range(4))
        options |= {"experts_by_task": [a + b, c + d], "experts_by_type": [a + c, b + d]}
    elif pools != "none":
        second = size + (draw(st.integers(0, 2)) if selection == "plain" else 0)
        order = draw(st.permutations(range(size + second - draw(st.sampled_from([0, 0, 1, size])))))
        options[f"experts_{pools}"] = [order[:size], order[-second:]]
    return options | {"num_experts": size if pools == "none" else len(order)}


@st.composite
def layer_options(draw, selection, pools):
    options = draw(routing_options(selection, pools))
    options |= {"hidden_size": draw(st.integers(2, 6)), "expert_size": draw(st.integers(1, 4))}

    def maybe(name, *values):
        if (value := draw(st.sampled_from([None, *values]))) is not None:
            options[name] = value
        return value

    maybe("activation", *ACTIVATIONS)
    maybe("expert_bias", True)
    maybe("recompute", True)
    maybe("backend", "reference")
    maybe("scores", "sigmoid")
    maybe("normalize", False)
    maybe("scale", 2.5)
    maybe("balance_scope", "microbatch", "example")
    maybe("balance_coefficient", 0.7, 0)
    maybe("z_coefficient", 0.3)
    if maybe("shared_expert_size", 3):
        maybe("gate_shared_expert", True)
    if maybe("correction_bias", True):
        maybe("correction_rate", 0.05)
    maybe("eval_capacity_factor", 0.7)
    if maybe("capacity_factor", 0.4, 1.0, 1.1):
        maybe("batch_priority", True)
    if maybe("orthogonality_coefficient", 0.9) and selection != "plain":
        maybe("orthogonality_per_group", True)
    return options


class Batch:
    def __init__(self, rows, width, hidden, padding, packed):
        self.x = torch.randn(rows, width, hidden, dtype=torch.float64, requires_grad=True)
        self.labels = {"task_ids": torch.randint(2, (rows,)), "token_types": torch.randint(2, (rows, width))}
        real, examples = torch.rand(rows, width) >= padding, torch.arange(rows)[:, None].expand(rows, width)
        if padding:
            self.labels["mask"] = real
        if packed:
            self.labels["example_ids"] = examples = torch.randint(3, (rows, width)) * 10**15 - 7
        flat = (real, self.labels["task_ids"][:, None].expand(rows, width), self.labels["token_types"], examples)
        self.for_naive = [self.x.flatten(0, 1), *(label.flatten().tolist() for label in flat)]


def gradients(loss, inputs):
    loss = loss + 0 * inputs["x"].sum()
    found = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True, retain_graph=True)
    return dict(zip(inputs, found, strict=True))


def expected_statistics(naive, tokens, pools):
    expected = naive.statistics(tokens)
    for name in {naive.pool(task, kind)[0] for task in (0, 1) for kind in (0, 1)} if pools != "none" else ():
        expected |= {f"{key}/{name}": v for key, v in naive.statistics([t for t in tokens if t.pool == name]).items()}
    if tokens and naive.o.get("orthogonality_coefficient"):
        expected["orthogonality_loss"] = naive.orthogonality().item()
    return expected


@pytest.mark.parametrize("pools", POOLS)
@pytest.mark.parametrize("selection", SELECTIONS)
@settings(max_examples=10)
@given(data=st.data(), seed=st.integers(0, 2**31))
def test_outputs_gradients_statistics_and_updates_over_two_steps(selection, pools, data, seed):
    options = data.draw(layer_options(selection, pools))
    torch.manual_seed(seed)
    layer = MoE(**options).double()
    if options.get("correction_bias"):
        layer.router.correction_bias.normal_(std=0.1)
    routers, naive, previous = Routers(layer), Naive(layer.state_dict(keep_vars=True), **options), []

    for _ in range(2):
        shape = data.draw(st.tuples(st.sampled_from([3, 2, 1]), st.sampled_from([4, 5, 1])))
        padding, packed = data.draw(st.sampled_from([0.3, 0, 0.5, 0, 1])), data.draw(st.booleans())
        batch = Batch(*shape, options["hidden_size"], padding, packed)
        with routers.record(**batch.labels):
            y, loss = layer(batch.x).flatten(0, 1), routers.loss()
        expected_y, tokens = naive(*batch.for_naive)
        expected_loss = naive.loss(tokens, previous)
        torch.testing.assert_close(y, expected_y)
        assert loss.item() == pytest.approx(torch.as_tensor(expected_loss).item(), abs=1e-9)

        inputs, grad_y = {"x": batch.x, **dict(layer.named_parameters())}, torch.randn_like(y)
        for ours, theirs in (((y * grad_y).sum(), (expected_y * grad_y).sum()), (loss, expected_loss)):
            torch.testing.assert_close(gradients(ours, inputs), gradients(theirs, inputs))

        bias = layer.router.correction_bias
        expected_bias = None if bias is None else bias + naive.bias_step(tokens)
        assert routers.finish() == {"": pytest.approx(expected_statistics(naive, tokens, pools), abs=1e-9)}
        torch.testing.assert_close(bias, expected_bias)
        previous = tokens

    with torch.no_grad():
        expected_y, _ = naive(*batch.for_naive, training=False)
        torch.testing.assert_close(layer.eval()(batch.x, **batch.labels).flatten(0, 1), expected_y)
