"""The training step against a plain loop: stock transformers, one unpadded example at a time."""

import sys

import pytest
import torch
import torch.nn.functional as F

import polymoe
from polymoe.config import TrainConfig
from polymoe.data import IGNORE, Batch
from polymoe.run.train import loss
from polymoe.run.train.optimizer import learning_rate
from tests.helpers.tiny import gradients, randomize, tiny_model
from tests.kernels.cases import needs_cuda
from tests.run.train.steps import SAMPLES, TASKS, batches_of, sample, trainer_for


def backward(module, batches, **settings):
    trainer = trainer_for(module, **settings)
    return trainer.passes(batches) | trainer.router_losses.finish(update=True), gradients(module)


def plain_backward(model, coefficient, shares=None):
    sums, counts, router_logits = torch.zeros(2), torch.zeros(2), []

    def note_logits(router, inputs):
        router_logits[-1].append(F.linear(inputs[0].flatten(0, -2), router.weight, getattr(router, "bias", None)))

    hooks = [m.register_forward_pre_hook(note_logits) for name, m in model.named_modules() if name.endswith("router")]
    for item in SAMPLES:
        tokens, is_target = torch.tensor(item.example.tokens), torch.tensor(item.example.is_target[1:])
        router_logits.append([])
        output = model(tokens[None], use_cache=False)
        sums[item.task] += F.cross_entropy(output.logits[0, :-1][is_target], tokens[1:][is_target], reduction="sum")
        counts[item.task] += is_target.sum()
    for hook in hooks:
        hook.remove()
    total = sums.sum() / counts.sum()
    metrics = {"train/loss": total.item(), "train/loss/a": sums[0].item() / 4, "train/loss/b": sums[1].item() / 39}
    own_shares = None
    if coefficient:
        by_layer = torch.cat([torch.stack(layers) for layers in router_logits], dim=1)
        own_shares = F.one_hot(by_layer.topk(2).indices, 4).float().mean(dim=(1, 2))
        probabilities = by_layer.softmax(-1).mean(dim=1)
        metrics["train/balance_loss"] = 4 * (own_shares * probabilities).sum(-1).mean().item()
        total = total + coefficient * 4 * ((own_shares if shares is None else shares) * probabilities).sum(-1).mean()
    total.backward()
    return metrics, own_shares


@pytest.mark.parametrize(("microbatch_tokens", "pack"), [(128, True), (32, True), (1, False), (256, False)])
@pytest.mark.parametrize(("family", "coefficient"), [("granitemoe", 0.5), ("gpt_oss", 0.5), ("nemotron_h", 0)])
def test_parity_over_three_sgd_steps_in_any_layout(family, coefficient, microbatch_tokens, pack, monkeypatch):
    monkeypatch.setattr(loss, "_CHUNK_TARGETS_CPU", 7)
    monkeypatch.setattr(loss, "_BLOCK_LOGITS_CPU", 1)
    ours, plain, shares = tiny_model(family), tiny_model(family, "eager"), None
    trainer = trainer_for(ours, balance_coefficient=coefficient)
    for _ in range(3):
        metrics = trainer.passes(batches_of(SAMPLES, microbatch_tokens, pack and trainer.model.can_pack))
        metrics |= trainer.router_losses.finish(update=True)
        expected, shares = plain_backward(plain, coefficient, shares)
        expected |= {"train/target_share/a": 4 / 43, "train/target_share/b": 39 / 43, "train/target_share/absent": 0}
        assert metrics == pytest.approx(expected | {"train/tokens": 63, "train/saved_share": 0}, abs=1e-5)
        torch.testing.assert_close(gradients(ours), gradients(plain), rtol=1e-5, atol=1e-5)
        for model in (ours, plain):
            torch.optim.SGD(model.parameters(), lr=0.02).step()
            model.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)


def test_steps_equal_clipping_and_stock_adamw():
    ours, plain = tiny_model("mixtral"), tiny_model("mixtral", "eager")
    settings = {"lr": 1e-3, "warmup_steps": 0, "decay": "constant", "weight_decay": 0.1, "max_grad_norm": 0.1}
    trainer = trainer_for(ours, balance_coefficient=0, **settings)
    groups = [
        {"params": [w for w in plain.parameters() if (w.ndim > 1) == on], "weight_decay": 0.1 * on}
        for on in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    for step in (1, 2, 3):
        metrics = trainer.step(step, batches_of(SAMPLES))
        plain_backward(plain, 0)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item()
        assert metrics["train/grad_norm"] == pytest.approx(norm, rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=5e-5)
    moments = [o.state[m.lm_head.weight]["exp_avg"] for o, m in ((trainer.optimizer, ours), (optimizer, plain))]
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-7)


def test_twenty_more_pads_change_nothing():
    (batch,) = batches_of(SAMPLES)
    pads = {"input_ids": 0, "position_ids": 0, "labels": IGNORE, "task_ids": -1, "example_ids": -1}
    padded = Batch(**vars(batch) | {key: F.pad(getattr(batch, key), (0, 20), value=pad) for key, pad in pads.items()})
    torch.testing.assert_close(
        backward(tiny_model("mixtral"), [padded]), backward(tiny_model("mixtral"), [batch]), rtol=1e-5, atol=1e-6
    )


def test_the_balance_gradient_does_not_grow_with_accumulation():
    batches = batches_of([sample(0, 20, 0)])  # no targets, so only the balance loss is left
    once, four_times = (backward(tiny_model("mixtral"), batches * count)[1] for count in (1, 4))
    assert once["model.layers.1.mlp.gate.weight"].abs().max() > 1e-3
    torch.testing.assert_close(four_times, once)


def test_the_balance_loss_evens_out_a_lopsided_router():
    module = tiny_model("gpt_oss")
    with torch.no_grad():
        for layer in module.model.layers:
            layer.mlp.router.bias[:2] = 3
    trainer = trainer_for(module, lr=0.005, steps=80)
    history = [trainer.step(n, batches_of([sample(0, 32 - (n + i) % 9, 0) for i in range(4)])) for n in range(1, 81)]
    assert history[0]["train/balance_loss"] > 1.8
    assert history[-1]["train/balance_loss"] < 1.05
    assert min(map(min, trainer.router_losses.state_dict()["expert_shares"])) > 0.15


def test_the_default_coefficient_is_the_models_own():
    module = tiny_model("mixtral", router_aux_loss_coef=0.03, output_router_logits=True)
    assert trainer_for(module, balance_coefficient=None).router_losses.coefficient == 0.06
    assert (
        "train/balance_loss"
        not in backward(tiny_model("deepseek_v3"), batches_of(SAMPLES), balance_coefficient=None)[0]
    )


@pytest.mark.parametrize("variant", ["dropout", "tied logits", "lora"])
def test_recomputation_is_identical(variant):
    results, calls = [], []
    for recompute in (False, True):
        module = tiny_model("mixtral", attention_dropout=0.2, router_jitter_noise=0.1)
        if variant == "tied logits":
            torch.nn.init.zeros_(module.model.layers[0].mlp.gate.weight)
        if variant == "lora":
            randomize(polymoe.add_lora(module, rank=2), ".b")
        trainer = trainer_for(module, recompute=recompute)
        module.model.layers[0].mlp.experts.register_forward_pre_hook(lambda *_, on=recompute: calls.append(on))
        results.append(
            (
                trainer.passes(batches_of(SAMPLES, 32)) | trainer.router_losses.finish(update=True),
                gradients(module),
                trainer.router_losses.state_dict()["expert_shares"],
            )
        )
    assert calls.count(True) == calls.count(False) + 2
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_bf16_stays_near_fp32(device):
    exact, exact_gradients = backward(tiny_model("granitemoe"), batches_of(SAMPLES))
    rounded, rounded_gradients = backward(tiny_model("granitemoe").to(device), batches_of(SAMPLES), autocast=True)
    assert 0 < abs(rounded["train/loss"] - exact["train/loss"]) < 0.02
    flat = [
        torch.cat([grad.flatten().cpu() for grad in grads.values()]) for grads in (exact_gradients, rounded_gradients)
    ]
    assert F.cosine_similarity(*flat, dim=0) > 0.98


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_a_step_that_is_not_finite_reaches_neither_weights_nor_moments(where):
    module, twin = tiny_model("mixtral"), tiny_model("mixtral")
    trainer, twin_trainer = trainer_for(module), trainer_for(twin)
    if where == "loss":
        poison = module.model.embed_tokens.register_forward_hook(lambda _, __, output: output * torch.nan)
    else:
        poison = module.model.norm.weight.register_hook(lambda grad: grad * torch.inf)
    with poison:
        assert trainer.step(1, batches_of(SAMPLES))["train/skipped"] == 1
    assert trainer.step(2, batches_of(SAMPLES)) == twin_trainer.step(2, batches_of(SAMPLES))
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("linear", [0.5, 1, 0.8, 0.6, 0.4]), ("cosine", [0.5, 1, 0.85, 0.55, 0.4]), ("constant", [0.5, 1, 1, 1, 1])],
)
def test_warm_up_and_decay(decay, rates):
    settings = TrainConfig(steps=5, lr=1, warmup_steps=2, final_lr_ratio=0.4, decay=decay)
    assert [learning_rate(settings, step) for step in range(1, 6)] == pytest.approx(rates)


class HostReads(torch.overrides.TorchFunctionMode):
    """Notes where polymoe's own code makes a call that waits for a GPU. The microbatches' ids stay on the host."""

    WAITING = frozenset(
        {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "nonzero", "unique", "bincount"}
    )

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.WAITING:
            module = sys._getframe(1).f_globals["__name__"]
            if module.startswith("polymoe.") and module not in ("polymoe.run.train.batches", "polymoe.monitor.labels"):
                self.places.append(module)
        return function(*args, **kwargs or {})


def test_the_host_prepares_the_next_step_before_it_reads_anything_from_the_device(monkeypatch):
    monkeypatch.setattr("polymoe.kernels.interface.choose_backend", lambda *_: "grouped_mm")
    module, batches = tiny_model("deepseek_v3"), batches_of(SAMPLES, 32)
    trainer = trainer_for(module, monitor=polymoe.Monitor(module, TASKS, every=0), correction_rate=0.01)
    with HostReads() as reads:
        trainer.step(1, batches, meanwhile=lambda: reads.places.append("next step"))
    assert reads.places[:2] == ["next step", "polymoe.run.train.loss"]
