import threading
import time

import pytest
import torch

from polymoe.kernels import cpu, lanes, memory
from tests.kernels.cases import Case

pytestmark = pytest.mark.skipif(lanes._openmp_parallel() is None, reason="PyTorch has no GNU OpenMP here")


@pytest.fixture(autouse=True)
def _two_lanes_for_any_size(monkeypatch):
    monkeypatch.setattr(cpu, "_MIN_LANE_WORK", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


@pytest.mark.parametrize("activation", ["swiglu", "custom"])
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("choices", [2, 3])
def test_lanes_equal_the_oracle_and_repeat_exactly(activation, skewed, choices):
    case = Case(200, 40, 36, 8, choices, activation=activation, bias=True, rank=2)
    if skewed:
        case.index[:, 1:] = 5
    case.check(case.run("cpu"))
    first = case.results(case.run("cpu"))
    for _ in range(3):
        torch.testing.assert_close(case.results(case.run("cpu")), first, rtol=0, atol=0)


def test_lanes_under_inference_mode_and_autocast():
    case = Case(200, 40, 36, 8, 3)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        output = case.run("cpu")
    torch.testing.assert_close(output, case.oracle().float(), rtol=0.03, atol=0.03)


def test_buffers_on_huge_pages_equal_the_oracle(monkeypatch):
    monkeypatch.setattr(memory, "_NUMPY_HUGE_PAGE_THRESHOLD", 1)
    case = Case(50, 40, 36, bias=True, rank=2, transposed=True)
    case.check(case.run("cpu").mul_(1))


def test_only_an_expert_that_would_hold_up_the_others_is_split():
    assert lanes.plan_lanes({0: 10, 1: 12, 2: 11, 3: 10}) == ([], [1, 2, 0, 3])
    assert lanes.plan_lanes({0: 10, 1: 100, 2: 10}) == ([1], [0, 2])


def test_results_are_committed_in_order_however_they_finish():
    others_done, threads, committed = threading.Event(), set(), []

    def compute(expert):
        threads.add(threading.get_ident())
        if expert == 7:
            assert others_done.wait(30)
            time.sleep(0.01)
        elif expert == 1:
            others_done.set()
        return -expert

    lanes.run_lanes([7, 3, 5, 1], compute, lambda *result: committed.append(result))
    assert committed == [(7, -7), (3, -3), (5, -5), (1, -1)]
    assert len(threads) == 2


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_a_lane_reaches_the_caller(error):
    def compute(expert):
        if expert == 2:
            raise error

    with pytest.raises(error):
        lanes.run_lanes(range(4), compute, lambda *_: None)


def test_without_openmp_experts_run_one_by_one(monkeypatch):
    monkeypatch.setattr(lanes, "_openmp_parallel", lambda: None)
    case = Case(50, 40, 36)
    case.check(case.run("cpu"))
