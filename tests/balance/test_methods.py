"""Worked examples, the interface, and what is refused."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import polymoe
from polymoe import errors
from polymoe.balance.sampling import AdaptiveShares, with_floor
from polymoe.evidence.sums import debiased_gram
from tests.balance.oracle import AGGREGATORS, balanced_step, examples, gradients, net
from tests.monitor.oracle import TASKS


def balancer_for(method, model=None, exact=True, **options):
    monitor = polymoe.Monitor(model or net(), TASKS, exact=exact, every=0)
    return monitor, polymoe.Balancer(monitor, method, **options)


@pytest.mark.parametrize(
    ("method", "expected"),
    [("sum", [-2, 4]), ("pcgrad", [0.64, 4.48]), ("mgda", [1, 1]), ("upgrad", [0.64, 4.48]), ("imtl", [2 / 3, 4 / 3])],
)
def test_two_gradients_in_the_plane(method, expected):
    """g = (1, 0) and h = (−3, 4). Their projections are (0.64, 0.48) and (0, 4); the shortest point between them is
    (0.5, 0.5); and (1/3, 2/3) is equally far along both."""
    model = nn.Linear(2, 1, bias=False)
    monitor = polymoe.Monitor(model, ["g", "h"], exact=True, watch=[""])
    for _ in polymoe.Balancer(monitor, method).passes():
        with monitor.record([0, 1]):
            model(torch.tensor([[1.0, 0], [-3, 4]])).sum().backward()
    # UPGrad's solver adds 1e-4 of the trace to the diagonal.
    assert model.weight.grad[0].tolist() == pytest.approx(expected, rel=2e-2 if method == "upgrad" else 1e-5)


@pytest.mark.parametrize(("anneal", "temperatures"), [("linear", [9, 5, 1, 1]), ("exponential", [9, 3, 1, 1])])
def test_scores_with_a_falling_temperature(anneal, temperatures):
    _, balancer = balancer_for("score", steps=3, temperature=(9, 1), anneal=anneal)
    balancer.observe({"a": torch.tensor(0.0), "b": math.log(8), "c": math.nan})
    for temperature in temperatures:
        (weights,), odds = balancer.passes(), 8 ** (1 / temperature)
        assert weights.tolist() == pytest.approx([2 * odds / (1 + odds), 2 / (1 + odds), 1])


def test_scores_of_absent_tasks_take_no_weight():
    _, balancer = balancer_for("score", steps=1, temperature=(1, 1))
    balancer.observe({"a": 0.0, "b": -1000.0, "c": math.log(3)})
    balancer.observe({"a": math.inf})
    list(balancer.passes(present=["c", "a"]))
    assert balancer.weights == pytest.approx({"a": 1.5, "c": 0.5})


class Drifting(polymoe.BalanceMethod):
    def __init__(self):
        self.total, self.seen = 0.0, []

    def weights(self, situation):
        self.seen.append((situation.tasks, situation.step, situation.expert))
        self.total += torch.rand(1, generator=situation.generator).item()
        return (situation.gram.diagonal() + self.total).rsqrt()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize("name", [*AGGREGATORS, "score", "own"])
def test_a_saved_state_continues_exactly_and_the_global_generator_is_left_alone(name):
    def run(steps, state=None):
        model, options = net(), {"steps": 4} if name == "score" else {}
        monitor, balancer = balancer_for(Drifting() if name == "own" else name, model, seed=3, **options)
        if state is not None:
            balancer.load_state_dict(json.loads(state))
        torch.manual_seed(len(steps))
        before = torch.get_rng_state()
        for step in steps:
            model.zero_grad()
            balanced_step(model, monitor, balancer, [examples(seed=step)])
            balancer.observe({TASKS[step]: step + 1.0})
            monitor.finish()
        assert torch.equal(before, torch.get_rng_state())
        return gradients(model), json.dumps(balancer.state_dict())

    (expected, last_state), (found, state) = run([0, 1, 2]), run([2], run([0, 1])[1])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert state == last_state


def test_a_model_in_fp64_is_balanced_as_in_fp32():
    models = [net(expert_size=64).to(dtype) for dtype in (torch.float32, torch.float64)]
    for model in models:
        balanced_step(model, *balancer_for("pcgrad", model, per_expert=True), [examples()])
    torch.testing.assert_close(*map(gradients, models), rtol=1e-3, atol=1e-3, check_dtype=False)


def test_a_method_of_ones_own_is_told_where_it_is():
    model, method = net(), Drifting()
    balanced_step(model, *balancer_for(method, model, per_expert=True), [examples((0, 2) * 30)])
    assert method.seen[:2] == [(["a", "c"], 1, ("layers.0.experts", expert)) for expert in (0, 1)]


@pytest.mark.parametrize("exact", [True, False])
def test_an_empty_or_overflowing_step_is_left_to_the_loop(exact):
    model = net()
    monitor, balancer = balancer_for("cagrad", model, exact)
    tokens, targets, task_ids = examples()
    for microbatches in ([], [(tokens, targets * math.inf, task_ids)]):
        assert balanced_step(model, monitor, balancer, microbatches) == 2 - exact
        monitor.finish()
        assert balancer.weights == {}
    assert not model.head.weight.grad.isfinite().any()


def test_weights_that_start_to_train_later_are_balanced_too():
    late, always = net(), net()
    late.embed.requires_grad_(False)
    pair = balancer_for("mgda", late)
    late.embed.requires_grad_()
    balanced_step(late, *pair, [examples()])
    balanced_step(always, *balancer_for("mgda", always), [examples()])
    torch.testing.assert_close(gradients(late), gradients(always))


@pytest.mark.parametrize(
    ("method", "options"),
    [("mgda", {"max_iters": 1}), ("mgda", {"epsilon": 0.9}), ("cagrad", {"c": 0.1}), ("upgrad", {"reg_eps": 0.5})],
)
def test_each_option_reaches_the_method(method, options):
    def weights(**options):
        monitor, balancer = balancer_for(method, model := net(), **options)
        balanced_step(model, monitor, balancer, [examples()])
        return balancer.weights

    assert weights(**options) != pytest.approx(weights(), rel=1e-3)


class Returning(polymoe.BalanceMethod):
    def __init__(self, value):
        self.weights = lambda _: value


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("pcgard", {}, "Did you mean 'pcgrad'"),
        ("cagrad", {"c": -1}, "found c=-1 for cagrad"),
        ("mgda", {"max_iters": 2.5}, "found max_iters=2.5"),
        ("mgda", {"max_iter": 2}, "Did you mean 'max_iters'"),
        ("pcgrad", {"name": 1}, "does not take 'name'. It has no options"),
        ("score", {"steps": 5, "temperature": ["a", "b"]}, "valid number"),
        ("score", {}, "steps"),
        ("score", {"steps": 5, "temperature": (1, 0)}, "greater than 0"),
        ("score", {"steps": 5, "anneal": "fast"}, "'linear' or 'exponential'"),
        ("score", {"steps": 5, "per_expert": True}, "per_expert needs a method that uses gradients"),
        ("mgda", {"per_expert": True, "exact": False}, "exact=True"),
        (Drifting, {}, "an instance"),
        (Returning([1, 1]), {}, "Return a finite number for each"),
        (Returning([1, math.nan, 1]), {}, "Return a finite number for each"),
        (Returning(None), {}, "Return a finite number for each"),
    ],
)
def test_mistakes(method, options, message):
    model = net()
    with pytest.raises(polymoe.UserError, match=message):
        balanced_step(model, *balancer_for(method, model, **options), [examples()])


def test_a_missing_extra_and_a_forgotten_finish_are_named(monkeypatch):
    model = net()
    pair = balancer_for("pcgrad", model)
    balanced_step(model, *pair, [examples()])
    with pytest.raises(polymoe.UserError, match=r"End each step with monitor\.finish"):
        balanced_step(model, *pair, [examples()])
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(polymoe.UserError, match=r"\[balance\] extra, run: .* -m pip install 'torchjd\["):
        balancer_for("pcgrad")


def test_gradients_that_mix_the_tasks_are_refused_rather_than_summed():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), polymoe.MoE(2, 2))
    monitor, balancer = balancer_for("pcgrad", model)
    passes = balancer.passes()
    next(passes)
    with monitor.record([0, 1, 2, 0]):
        model(torch.randn(4, 2)).square().sum().backward()
    with pytest.raises(polymoe.UserError, match="Balancing needs each task's gradient"):
        next(passes)


def test_the_debiased_gram_matrix_has_no_noise_on_its_diagonal():
    halves = np.array([[1, 0], [3, 5], [2, 2], [0, 0], [0, 0], [0, 0]], float)
    found = debiased_gram(halves @ halves.T, np.array([[1, 3], [2, 0], [0, 0]]))
    np.testing.assert_allclose(found, [[3 * 16 / 3, 18, np.nan], [18, np.nan, np.nan], [np.nan] * 3])


def test_shares_move_toward_the_tasks_that_help():
    shares = AdaptiveShares(np.array([1.0, 1, 2]), rate=0.5, sharpness=5 * math.log(3))
    shares.update(np.array([[5, -1, np.nan], [-1, 4, np.nan], [np.nan] * 3]), np.ones(3, bool))
    # Gp is along (4, 3), so the two known tasks head for 3 to 1 of their half.
    np.testing.assert_allclose(shares.shares_T, [(0.25 + 0.375) / 2, (0.25 + 0.125) / 2, 0.5])


@pytest.mark.parametrize("seed", range(5))
def test_the_floor_holds_and_changes_no_more_than_it_must(seed):
    np.testing.assert_allclose(with_floor(np.array([78, 21, 1, 0.0]), 0.2), [0.6, 0.2, 0.2, 0])
    random = np.random.default_rng(seed)
    shares, floor = random.dirichlet([0.3] * 6) * [1, 1, 1, 1, 1, 0], random.uniform(0, 0.2) if seed else 0.2
    found = with_floor(shares, floor)
    assert (found.sum(), found[5]) == (pytest.approx(1), 0)
    assert found[:5].min() >= floor - 1e-12
    ratios = (found[:5] / shares[:5])[found[:5] > floor + 1e-9]
    np.testing.assert_allclose(ratios, ratios[:1].repeat(len(ratios)))
