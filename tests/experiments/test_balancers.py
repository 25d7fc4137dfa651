import pytest

from experiments.balancers import BALANCERS, FOR_MEAN, FOR_WORST, LONGER, Run, main, print_table


def test_arms_are_paired_by_seed_with_the_sum_searched_for_that_measure(capsys):
    def runs(first, second, seconds=2):
        return [Run({"a": first + seed, "b": second + seed}, seconds) for seed in range(3)]

    longer = {FOR_MEAN + LONGER: runs(0, 2), FOR_WORST + LONGER: runs(1, 1)}
    print_table({FOR_MEAN: runs(1, 3), FOR_WORST: runs(2.5, 2.5), **longer, "other": runs(2, 4, seconds=5)})
    cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert cells[:5] == ["other", "2.5", "4.000 ± 2.484", "+1.000 ± 0.000", "+2.000 ± 0.000"]
    assert cells[5:] == ["5.000 ± 2.484", "+1.500 ± 0.000", "+3.000 ± 0.000"]


@pytest.mark.slow
def test_the_experiment_runs(capsys):
    main(["--steps", "2", "--seeds", "2", "--trials", "2"])
    printed = capsys.readouterr().out
    assert all(printed.count(f"| {arm} | ") == 2 for arm in BALANCERS)
