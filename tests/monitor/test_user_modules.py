"""Models that are not from transformers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import polymoe
from polymoe.monitor.capture import audit
from polymoe.monitor.gram import exact
from tests.monitor.oracle import TASKS, assert_grams, measure, task_gradients

TASK_IDS = torch.tensor([0, 1, 2, 1, 0, 2])


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def listed_experts(net, x):
    rows = x.flatten(0, -2)
    scores, chosen = net.gate(rows).softmax(-1).topk(2)
    y = net.shared_expert(rows)
    for number, expert in enumerate(net.experts):
        choices, tokens = torch.where(number == chosen.T)
        y = y.index_add(0, tokens, expert(rows[tokens]) * scores[tokens, choices, None])
    return y.view_as(x)


def stacked_experts(net, x):
    rows = x.flatten(0, -2)
    scores, chosen = net.router(rows).softmax(-1).topk(2)
    return net.experts((rows, chosen, scores)).view_as(x)


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(5, 4))


def unrolled(net, x):
    state = None
    for step in x.unbind(1):
        state = net.cell(step, state)
    return state


def tied_by_attribute():
    net = nn.Sequential(nn.Embedding(7, 4, padding_idx=0), nn.Tanh(), nn.Linear(4, 7))
    net[2].weight = net[0].weight
    return net


def tokens(width=5):
    return torch.randint(7, (6, width))


def features(width=5):
    return torch.randn(6, width, 4)


def transformer_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1)


CASES = {
    # With two experts, each gets exactly as many rows as there are tokens, but in another order.
    "listed experts": lambda: (
        Net(listed_experts, gate=nn.Linear(4, 2), experts=nn.ModuleList([mlp(), mlp()]), shared_expert=mlp()),
        features(),
    ),
    "stacked experts": lambda: (
        Net(
            stacked_experts,
            router=nn.Linear(4, 3),
            experts=Net(
                lambda e, a: polymoe.experts(a[0], e.up, e.down, *a[1:]), up=weight(3, 6, 4), down=weight(3, 4, 3)
            ),
        ),
        features(),
    ),
    "an image encoder": lambda: (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(4, 4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(16, 2)),
        torch.randn(6, 3, 4, 4),
    ),
    "tied by attribute": lambda: (tied_by_attribute(), tokens()),
    "tied in the code": lambda: (
        Net(lambda n, x: n.embed(x).tanh() @ n.embed.weight.T, embed=nn.Embedding(7, 4)),
        tokens(),
    ),
    "a sparse embedding": lambda: (
        nn.Sequential(nn.Embedding(7, 4, sparse=True), nn.LayerNorm(4), nn.Linear(4, 1)),
        tokens(),
    ),
    "one module many times": lambda: (Net(unrolled, cell=nn.GRUCell(4, 3)), features()),
    "an LSTM": lambda: (Net(lambda n, x: n.lstm(x)[1][0][0], lstm=nn.LSTM(4, 3, batch_first=True)), features()),
    "a bare parameter": lambda: (
        Net(lambda n, x: n.mlp(x * n.gain + n.place), mlp=mlp(), place=weight(1, 5, 4), gain=weight()),
        features(),
    ),
    "as many positions as rows": lambda: (
        Net(lambda n, x: n.embed(x) * n.place(torch.arange(6)), embed=nn.Embedding(7, 4), place=nn.Embedding(6, 4)),
        tokens(6),
    ),
    "sequence first": lambda: (
        Net(lambda n, x: n.layer(x.transpose(0, 1)).transpose(0, 1), layer=transformer_layer()),
        features(),
    ),
    "sequence first and square": lambda: (
        Net(lambda n, x: n.layer(x.transpose(0, 1).contiguous()).transpose(0, 1), layer=transformer_layer()),
        features(6),
    ),
    "shuffled rows": lambda: (
        Net(lambda n, x: n.second(n.first(x)[[1, 0, 3, 2, 5, 4]])[[1, 0, 3, 2, 5, 4]], first=mlp(), second=mlp()),
        features(),
    ),
    "a parametrisation": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(4, 6)), features()),
}


def sample_losses(model, x):
    torch.manual_seed(1)
    return model(x).sin().flatten(1).sum(dim=1)


def per_task(model, x, task_ids=TASK_IDS):
    def losses():
        return torch.zeros(3).index_add(0, task_ids, sample_losses(model, x))

    return task_gradients(model, losses)


@pytest.mark.parametrize("case", CASES)
def test_any_module_equals_a_backward_pass_per_task(case):
    model, x = CASES[case]()
    result = measure(model, lambda: sample_losses(model, x).sum(), TASK_IDS, watch=["*"])
    expected = per_task(model, x)
    assert_grams(model, result, expected)
    for parameter in model.parameters():
        torch.testing.assert_close(
            parameter.grad.to_dense(), expected[parameter].sum(dim=0).float(), rtol=1e-4, atol=1e-5
        )


@pytest.mark.parametrize(("case", "num_experts"), [("listed experts", 2), ("stacked experts", 3)])
def test_the_users_own_experts_are_found_by_name(case, num_experts):
    model, x = CASES[case]()
    result = measure(model, lambda: sample_losses(model, x).sum(), TASK_IDS)
    assert result.gram["experts"].shape == (num_experts, 3, 3)
    assert {"", "experts"} < set(result.gram)


@given(st.data(), st.integers(1, 9), st.integers(1, 9), st.integers(1, 4))
def test_any_split_into_microbatches_and_any_way_of_keeping_gives_the_same(data, num_out, num_in, num_microbatches):
    """Sizes fall on both sides of the limits between factors and sums, and between pairs and tiles."""
    task_ids = torch.tensor(data.draw(st.lists(st.integers(0, 2), min_size=num_microbatches, max_size=40)))
    model, x = nn.Linear(3 * num_in, 3 * num_out), torch.randn(len(task_ids), 3 * num_in)
    monitor = polymoe.Monitor(model, TASKS, exact=True, watch=[""])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "_STRIP_ROWS", data.draw(st.sampled_from([3, 400])))
        patch.setattr(exact, "_TILE_VALUES", 200)
        for rows, ids in zip(x.tensor_split(num_microbatches), task_ids.tensor_split(num_microbatches), strict=True):
            with monitor.record(ids):
                sample_losses(model, rows).sum().backward()
        result = monitor.finish()
    assert_grams(model, result, per_task(model, x, task_ids))
    assert result.present.tolist() == [task in task_ids for task in range(3)]


def test_an_absent_task_keeps_its_place_and_has_no_cosine():
    model, x = nn.Linear(2, 1, bias=False), torch.tensor([[1.0, 0], [-1, 1]])
    result = measure(model, lambda: model(x).sum(), [0, 2], watch=[""])
    assert result.gram[""].tolist() == [[1, 0, -1], [0, 0, 0], [-1, 0, 2]]
    assert result.present.tolist() == [True, False, True]
    matrix, mean, most = result.conflict("")
    assert matrix[1].isnan().all()
    assert [matrix[0, 2], mean, most] == pytest.approx([0.5**0.5] * 3)
    assert result.norms("").tolist() == pytest.approx([1, 0, 2**0.5])
    assert set(result.metrics()) == {
        f"monitor/{key}" for key in ("conflict_mean", "conflict_max", "grad_norm/a", "grad_norm/c")
    }


def test_a_record_inside_another_labels_a_part_that_runs_on_other_rows():
    model, x, chosen = Net(None, body=mlp().eval(), head=nn.Linear(4, 2)), features(), torch.tensor([5, 0, 1])
    monitor = polymoe.Monitor(model, TASKS, exact=True, watch=[""])
    with monitor.record(TASK_IDS):
        hidden = model.body(x)
        with monitor.record(TASK_IDS[chosen]):
            y = model.head(hidden[chosen])
        y.sum().backward()
    assert_grams(
        model, monitor.finish(), task_gradients(model, lambda: model.head(model.body(x))[[0, 1, 5]].sum((1, 2)))
    )
    assert monitor.diagnosis().examples == [2, 2, 2]


def batch_norm_net():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), torch.randn(6, 4)


def test_batch_norm_is_refused_only_for_what_comes_before_it():
    model, x = batch_norm_net()
    with pytest.raises(polymoe.UserError, match=r"1 normalises over the batch.* 0\.bias .*record_losses"):
        measure(model, lambda: sample_losses(model, x).sum(), TASK_IDS, watch=[""])
    assert_grams(
        model, measure(model, lambda: sample_losses(model, x).sum(), TASK_IDS, watch=["1", "2"]), per_task(model, x)
    )
    assert model[1].num_batches_tracked == 3
    model.eval()
    assert_grams(model, measure(model, lambda: sample_losses(model, x).sum(), TASK_IDS, watch=[""]), per_task(model, x))


@pytest.mark.parametrize("per_example", [True, False])
def test_a_pass_per_loss_handles_shared_samples_and_batch_norm(per_example):
    model, x = batch_norm_net()

    def losses():
        y = model(x)
        each = [y[:, 0].sin(), y[:, 1].cos(), y.prod(dim=1)]
        return each if per_example else [loss.sum() for loss in each]

    monitor = polymoe.Monitor(model, TASKS, exact=True, watch=["", "2"])
    monitor.record_losses(dict(zip(TASKS, losses(), strict=True)))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_grams(model, monitor.finish(), task_gradients(model, lambda: [loss.sum() for loss in losses()]))


def test_a_gradient_from_outside_the_forward_pass_is_refused_and_the_next_step_works():
    model, x = mlp(), features()
    monitor = polymoe.Monitor(model, TASKS, watch=[""])
    with monitor.record(TASK_IDS):
        (sample_losses(model, x).sum() + 10 * model[3].weight.square().sum()).backward()
    with pytest.raises(polymoe.UserError, match=r"gradient of 3\.weight is not the sum"):
        monitor.finish()
    with monitor.record(TASK_IDS):
        sample_losses(model, x).sum().backward()
    model[3].weight.square().sum().backward()
    assert_grams(model, monitor.finish(), per_task(model, x))


def test_a_module_that_does_not_repeat_is_refused():
    signs = iter([1, -1])
    model = Net(lambda n, x: x * n.gain * next(signs), gain=weight(4))
    with pytest.raises(polymoe.UserError, match="gradient of gain is not the sum"):
        measure(model, lambda: model(features()).sum(), TASK_IDS, watch=[""])


def test_a_backward_pass_outside_record_is_refused():
    model = mlp()
    monitor = polymoe.Monitor(model, TASKS, watch=[""])
    with monitor.record(TASK_IDS):
        loss = model(features()).sum()
    loss.backward()
    with pytest.raises(polymoe.UserError, match="backward pass inside `record`"):
        monitor.finish()


def test_an_error_inside_record_leaves_the_model_as_it_was():
    model = mlp().requires_grad_(False)
    with pytest.raises(RuntimeError, match="shapes"), polymoe.Monitor(model, TASKS, watch=[""]).record(TASK_IDS):
        model(torch.randn(6, 9))
    assert not any(parameter.requires_grad or parameter._backward_hooks for parameter in model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_model_that_is_already_compiled():
    model, x = mlp().eval(), features()
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x)
    assert_grams(
        model, measure(model, lambda: sample_losses(compiled, x).sum(), TASK_IDS, watch=[""]), per_task(model, x)
    )


def test_only_every_so_many_steps_are_measured():
    model = mlp()
    monitor, measured = polymoe.Monitor(model, TASKS, watch=[""], every=3), []
    for _ in range(6):
        with monitor.record(TASK_IDS):
            F.mse_loss(model(features()), features()).backward()
        measured.append(bool(monitor.finish().gram))
    assert measured == [False, False, True] * 2


@pytest.mark.parametrize(
    ("options", "ids", "message"),
    [
        ({"tasks": "ab"}, [0], "list of different names"),
        ({"tasks": ["a", "a"]}, [0], "list of different names"),
        ({"watch": []}, [0], "found no experts in Sequential"),
        ({"watch": ["9"]}, [0], "no module is called '9'"),
        ({"watch": ["1"]}, [0], "'1' has no weights"),
        ({"buckets": 0}, [0], "buckets=0"),
        ({}, [3], "found 3. Give 0 to 2"),
        ({}, [-100], "found -100"),
        ({}, torch.zeros(1), "Give integers"),
        ({}, ["a"], "Give integers"),
        ({}, [[[0]]], r"shape \[1, 1, 1\]"),
        ({}, [0, 1, 2, 0], "not the sum of the tasks' shares"),
    ],
)
def test_mistakes_are_named(options, ids, message):
    model = mlp()
    with pytest.raises(polymoe.UserError, match=message):
        measure(model, lambda: model(features()).sum(), ids, **{"watch": [""]} | options)


def test_a_step_of_padding_alone_has_no_gradient():
    model = nn.Linear(30, 40)
    result = measure(model, lambda: model(torch.randn(2, 30)).sum(), [-1, -1], watch=[""])
    assert result.gram[""].tolist() == torch.zeros(3, 3).tolist()


def test_rounding_is_not_refused_where_the_audits_signs_cancel_on_every_row():
    """A model's rows often point the same way, and an adapter's few columns may then cancel by chance."""
    model, signs = nn.Linear(8, 64, bias=False), audit._probe(8, torch.device("cpu"), torch.float32)
    x = (signs * torch.tensor([7.0, 3, 5, 6, -9, -1, -4, -7])).expand(6, -1)
    with torch.autocast("cpu", torch.bfloat16):
        result = measure(model, lambda: (model(x) * torch.randn(6, 64)).sum(), TASK_IDS, watch=[""])
    assert (result.norms("") > 0).all()
