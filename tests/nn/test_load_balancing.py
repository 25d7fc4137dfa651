import pytest
import torch

from polymoe.nn.load_balancing import count_choices


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens", [0, 200])
def test_counts_equal_a_loops_and_leave_out_what_is_out_of_range(dtype, tokens):
    expert_ids, groups = torch.randint(-3, 8, (tokens, 3), dtype=dtype), torch.randint(-3, 7, (tokens,), dtype=dtype)
    given = expert_ids.clone()
    expected = [[int((expert_ids[groups == group] == expert).sum()) for expert in range(5)] for group in range(4)]
    assert count_choices(expert_ids, 5, groups, 4).tolist() == expected
    assert count_choices(expert_ids, 5).tolist() == [[int((expert_ids == expert).sum()) for expert in range(5)]]
    assert torch.equal(expert_ids, given)
