import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy, wasserstein_distance

from polymoe.evidence.routing import WINDOWS, Routing, RoutingWindows
from tests.helpers.tiny import tiny_model
from tests.monitor.oracle import Text


def test_statistics_equal_those_of_scipy():
    halves = np.random.default_rng(0).integers(20, size=(3, 2, 6))
    halves[1], halves[..., 4] = 0, 0
    routing, (first, _, second), experts = Routing(halves), halves.sum(axis=1), np.arange(6)
    assert routing.frequency[0] == pytest.approx(first / first.sum())
    assert routing.entropy[2] == pytest.approx(entropy(second))
    assert routing.divergence[2, 0] == routing.divergence[0, 2] == pytest.approx(jensenshannon(first, second) ** 2)
    assert routing.wasserstein[0, 2] == pytest.approx(wasserstein_distance(experts, experts, first, second))
    assert routing.imbalance == pytest.approx((first + second).max() / (first + second).mean())
    assert routing.idle_experts == 1
    assert np.isnan([*routing.divergence[1], routing.entropy[1], *routing.noise_floor[1]]).all()


def test_the_noise_floor_is_the_divergence_between_equal_tasks():
    """Also with uneven sizes, and with tokens that are correlated within an example."""
    random = np.random.default_rng(0)

    def half(examples):
        return random.multinomial(30, random.dirichlet(np.ones(16), examples)).sum(axis=0)

    samples = [Routing(np.array([[half(10), half(30)], [half(100), half(100)]])) for _ in range(300)]
    divergence, floor = np.mean([(sample.divergence[0, 1], sample.noise_floor[0, 1]) for sample in samples], axis=0)
    assert floor == pytest.approx(divergence, rel=0.1)


def test_windows_hold_the_last_steps_in_bounded_memory():
    windows, most_kept = RoutingWindows(1, 2, 1), 0
    for step in range(1, 23_457):
        windows.add(np.full((1, 2, 1), step))
        if step % 997 == 0:
            arrays = windows.arrays()
            most_kept, windows = max(most_kept, len(arrays["totals"])), RoutingWindows(1, 2, 1)
            windows.restore(arrays)
            for size in (*WINDOWS, None):
                steps, counts = windows.window(size)
                assert 0.9 * min(size or step, step) < steps <= min(size or step, step)
                assert counts[0, 0, 0] == sum(range(step - steps + 1, step + 1))
    assert most_kept <= 11 * len(WINDOWS)


@pytest.mark.parametrize("every", [0, 1])
def test_counts_are_the_routers_choices_also_when_gradients_are_not_measured(every):
    model, text, chosen = tiny_model("olmoe", "eager"), Text(), []
    model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1].view(7, -1)))
    result = text.measure(model, every=every)
    expected = [chosen[0][text.task_ids == task].flatten().bincount(minlength=4).tolist() for task in range(3)]
    assert result.routing["model.layers.1.mlp.experts"].counts.tolist() == expected
    assert {"routing/imbalance", "routing/divergence", "routing/entropy/c"} < set(result.metrics())
