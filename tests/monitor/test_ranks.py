"""On any number of ranks and in any layout, the monitor finds what one process does."""

from dataclasses import replace
from itertools import product

import pytest
from torch.nn.parallel import DistributedDataParallel

from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import MOE_FAMILIES
from tests.monitor.cases import Case, run_all


def check(size, jobs):
    outcomes = run_ranks(size, run_all, jobs)
    for (case, _), of_ranks in zip(jobs, zip(*outcomes, strict=True), strict=True):
        case.check(of_ranks)


def unwrapped(model):
    return model


def test_two_ranks():
    whole = Case(watch=("",), round_values=200)
    check(
        2,
        [
            (replace(whole, scheme="owned"), {"wrap": unwrapped}),
            (whole, {"wrap": DistributedDataParallel}),
            (replace(whole, scheme="idle", buckets=40), {"experts": 2}),
            (Case("granitemoe", watch=("",), recompute=True), {"experts": 1, "shard": True}),
            (Case("granitemoeshared", "lora", "idle"), {"experts": 2, "shard": True}),
            (Case("granitemoe", implementation="eager", scheme="owned"), {"experts": 2}),
        ],
    )


BIASED = Case("glm4_moe", watch=("",), changes=(("attention_bias", True), ("use_qk_norm", True)))


def test_two_tensor_ranks():
    check(2, [(BIASED, {"tensor": 2}), (replace(BIASED, weights="lora", buckets=40), {"tensor": 2, "experts": 2})])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "experts"), [(2, 1), (2, 2), (4, 2), (4, 4)])
def test_every_tensor_layout(size, experts):
    cases = [
        BIASED,
        replace(BIASED, weights="lora", scheme="idle", recompute=True),
        replace(BIASED, weights="frozen", scheme="owned", buckets=40),
        Case("olmoe" if experts == 2 else "deepseek_v3", watch=("",)),
    ]
    check(
        size, [(case, {"tensor": 2, "experts": experts, "shard": shard}) for case in cases for shard in (False, True)]
    )


def test_four_ranks():
    check(
        4,
        [
            (Case(scheme="idle"), {"experts": 4}),
            (Case(scheme="owned", buckets=40, round_values=100), {"experts": 2}),
            (Case(weights="frozen", watch=("",), recompute=True), {"experts": 2, "shard": True}),
        ],
    )


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(("size", "experts"), [(2, 1), (2, 2), (4, 2), (4, 4)])
def test_every_layout(size, experts, shard):
    schemes = ["mixed", "owned", "idle"]
    models = [("MoE", "full"), ("MoE", "frozen"), *product(["qwen2_moe"], ["full", "lora", "frozen"])]
    cases = [
        Case(family, weights, schemes[(number + turn) % 3], buckets, watch=("",), recompute=(number + turn) % 2 == 0)
        for number, (family, weights) in enumerate(models)
        for turn, buckets in enumerate([None, 40])
    ]
    check(size, [(case, {"experts": experts, "shard": shard}) for case in cases])


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_every_family(shard):
    check(2, [(Case(family, scheme="idle"), {"experts": 2, "shard": shard}) for family in MOE_FAMILIES])


@pytest.mark.slow
def test_lists_and_reentrant_recomputation():
    again = Case("qwen2_moe", watch=("",), recompute=True, is_reentrant=True)
    lists = [(Case("list", scheme="idle"), {"shard": True}), (Case("list", buckets=20), {"wrap": unwrapped})]
    check(2, [*lists, (again, {"experts": 2}), (again, {"experts": 2, "shard": True})])
