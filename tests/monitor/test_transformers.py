import gc
from contextlib import nullcontext
from unittest.mock import patch

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import polymoe
from polymoe.kernels import interface
from tests.helpers.tiny import MOE_FAMILIES, VOCAB, gradients, randomize, tiny_model
from tests.monitor.oracle import TASKS, Text, assert_grams, gram_of, measure, task_gradients

EVERYTHING = ["", "*"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


def with_lora(model):
    polymoe.add_lora(model, rank=2, alpha=3)
    randomize(model, ".b")
    return model


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_every_module_equals_a_backward_pass_per_task(family):
    model, text = tiny_model(family).train(), Text()
    result = text.measure(model, watch=EVERYTHING)
    assert set(result.gram) == {name for name, module in model.named_modules() if list(module.parameters())}
    assert_grams(model, result, text.gradients(model))


def test_an_interrupt_in_the_experts_leaves_no_labels_on_the_model():
    model, interrupted, text = tiny_model("granitemoe").train(), Text(), Text(width=5)
    with patch.object(interface, "_run", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        interrupted.measure(model)
    assert_grams(model, text.measure(model), text.gradients(model))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["granitemoe", "qwen2_moe", "gpt_oss"])
def test_lora_factors_and_frozen_modules(family, device):
    model, text = with_lora(tiny_model(family)).to(device), Text(device=device)
    trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}
    result = text.measure(model, watch=EVERYTHING)
    assert set(gradients(model)) == {n for n, weight in model.named_parameters() if weight.requires_grad} == trainable
    assert_grams(model, result, {weight: found.cpu() for weight, found in text.gradients(model).items()})


def test_default_groups():
    result = Text().measure(tiny_model("qwen2_moe"))
    parts = ["", ".experts", ".gate", ".shared_expert", ".shared_expert_gate"]
    assert set(result.gram) == {f"model.layers.{layer}.mlp{part}" for layer in (0, 1) for part in parts}
    assert set(result.input_gram) == {"model.layers.0.mlp", "model.layers.1.mlp"}
    assert result.gram["model.layers.1.mlp.experts"].shape == (4, 3, 3)


def test_a_wholly_frozen_model_gets_no_gradient_but_a_diagnosis():
    model, text = tiny_model("qwen2_moe").requires_grad_(False), Text()
    assert_grams(model, text.measure(model), text.gradients(model))
    assert not gradients(model)
    assert not any(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_a_model_on_another_backend_is_monitored_and_left_on_it(implementation):
    model, text = tiny_model("mixtral", implementation), Text()
    result = text.measure(model)
    assert not any(
        "forward" in vars(m) or m._forward_hooks or m._forward_pre_hooks
        for m in model.model.layers[0].mlp.experts.modules()
    )
    assert_grams(model, result, text.gradients(model))


@pytest.mark.parametrize("backend", ["reference", "grouped_mm"])
def test_the_kernels_other_backends(backend, monkeypatch):
    monkeypatch.setattr(interface, "choose_backend", lambda *_: backend)
    text = Text()
    for model in (tiny_model("gpt_oss"), with_lora(tiny_model("mixtral"))):
        assert_grams(model, text.measure(model), text.gradients(model))


def test_adapters_of_peft():
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model, text = peft.get_peft_model(tiny_model("mixtral"), settings), Text()
    assert_grams(model, text.measure(model, watch=["", "*.lora_?.default"]), text.gradients(model))


def test_nested_adapters_of_peft_on_the_experts():
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    settings = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model, text = peft.get_peft_model(tiny_model("olmoe", "eager"), settings), Text()
    result, expected = text.measure(model), text.gradients(model)
    name = "base_model.model.model.layers.0.mlp"
    torch.testing.assert_close(result.gram[name], gram_of(model.get_submodule(name), expected).float())


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_with_the_models_own_loss(side):
    model, text = tiny_model("granitemoe"), Text()
    is_real = torch.arange(9) < torch.tensor([9, 4, 6, 3, 9, 5, 7])[:, None]
    is_real = is_real.flip(1) if side == "left" else is_real
    task_ids = torch.where(is_real, text.task_ids[:, None], -1)

    def loss(is_target):
        labels = text.tokens.masked_fill(~is_target, -100)
        return model(text.tokens, attention_mask=is_real.long(), labels=labels, num_items_in_batch=50).loss

    result = measure(model, lambda: loss(is_real), task_ids, watch=[""])
    assert_grams(model, result, task_gradients(model, lambda: [loss(task_ids == task) for task in range(3)]))
    assert result.routing["model.layers.0.block_sparse_moe.experts"].counts.sum() == 2 * is_real.sum()


def test_a_reference_pass_and_an_empty_microbatch_count_nothing():
    model, text = tiny_model("mixtral"), Text()
    monitor = polymoe.Monitor(model, TASKS, exact=True)
    with monitor.record(text.task_ids), torch.no_grad():
        text.token_losses(model)
        with torch.enable_grad():
            text.token_losses(model).sum().backward()
    with monitor.record([]):
        model.model.layers[0].mlp(torch.zeros(0, 9, 16)).sum().backward()
    assert_same_results(monitor.finish(), text.measure(model))


@pytest.mark.parametrize("every", [0, 1])
@pytest.mark.parametrize("num_ids", [2, 3, 8])
def test_ids_that_do_not_match_the_batch_are_refused_on_any_step(num_ids, every):
    model, text = tiny_model("mixtral"), Text(task_ids=[0] * 4, width=6)
    with pytest.raises(polymoe.UserError, match=r"layers.0.mlp gets an input of shape \[4, 6, 16\]"):
        measure(model, lambda: text.token_losses(model).sum(), [0] * num_ids, every=every)


def test_a_dense_model_with_a_table_of_positions():
    config = AutoConfig.for_model(
        "gpt2", n_embd=8, n_layer=1, n_head=2, vocab_size=VOCAB, bos_token_id=0, eos_token_id=0
    )
    model, text = AutoModelForCausalLM.from_config(config).eval(), Text()
    assert_grams(model, text.measure(model, watch=EVERYTHING), text.gradients(model))


def test_the_gradient_at_the_input_is_summed_over_each_tasks_tokens():
    model, text = tiny_model("mixtral"), Text()
    result = text.measure(model, watch_inputs=["lm_head"])
    assert set(result.input_gram) == {"model.layers.0.mlp", "model.layers.1.mlp", "lm_head"}
    for name, gram in result.input_gram.items():
        seen = []
        with model.get_submodule(name).register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0])):
            losses = text.token_losses(model)
        parts = [torch.autograd.grad(losses[text.task_ids == t].sum(), seen, retain_graph=True)[0] for t in range(3)]
        sums = torch.stack(parts).sum(dim=(1, 2))
        torch.testing.assert_close(gram, sums @ sums.T, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("exact", [True, False])
def test_microbatches_are_summed_before_the_inner_products(exact):
    model, text = tiny_model("granitemoe"), Text()
    options = {"exact": exact, "buckets": 64, "watch": [""]}
    monitor = polymoe.Monitor(model, TASKS, **options)
    for rows in (slice(0, 2), slice(2, 3), slice(3, 7)):
        with monitor.record(text.task_ids[rows]):
            text.token_losses(model, rows).sum().backward()
    torch.testing.assert_close(monitor.finish().gram, text.measure(model, **options).gram, rtol=1e-4, atol=1e-7)


class Packed:
    """Two rows of documents from different tasks, and trailing padding."""

    def __init__(self, padding=0):
        self.example_ids = F.pad(
            torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2], [3, 3, 4, 4, 4, 4, 5, 5]]), (0, padding), value=-1
        )
        self.task_ids = torch.tensor([0, 1, 2, 1, 0, 0, -1])[self.example_ids]
        positions = torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2], [0, 1, 0, 1, 2, 3, 0, 1]])
        self.positions = torch.cat([positions, torch.arange(padding).expand(2, -1)], dim=1)
        drawn = torch.randint(VOCAB, (2, 2, 8), generator=torch.Generator().manual_seed(0))
        self.tokens, self.targets = F.pad(drawn, (0, padding))

    def measure(self, model, **changes):
        def loss():
            logits = model(
                input_ids=self.tokens, **{"position_ids": self.positions, "use_cache": False} | changes
            ).logits
            return F.cross_entropy(logits.mT, self.targets, reduction="none")[self.task_ids >= 0].sum()

        return measure(model, loss, self.task_ids, example_ids=self.example_ids, watch=[""])


def test_packed_rows_equal_their_documents_alone():
    model, packed = tiny_model("qwen3_moe"), Packed(padding=2)

    def losses():
        totals = [0, 0, 0]
        for is_example in (packed.example_ids == example for example in range(6)):
            logits = model(input_ids=packed.tokens[is_example][None]).logits[0]
            totals[packed.task_ids[is_example][0]] += F.cross_entropy(
                logits, packed.targets[is_example], reduction="sum"
            )
        return totals

    assert_grams(model, packed.measure(model), task_gradients(model, losses))


@pytest.mark.parametrize(
    "change",
    [
        {"use_cache": True},
        {"position_ids": None},
        {"attention_mask": torch.ones(2, 8)},
        {"position_ids": torch.arange(8)[None]},
    ],
)
def test_packed_rows_that_see_each_other_are_refused(change):
    with pytest.raises(polymoe.UserError, match="model lets them attend to each other"):
        Packed().measure(tiny_model("qwen3_moe"), **change)


def test_packing_is_refused_for_a_recurrent_family():
    with pytest.raises(polymoe.UserError, match="reach each other whatever the positions are"):
        Packed().measure(tiny_model("nemotron_h"))


def assert_same_results(first, second):
    torch.testing.assert_close((first.gram, first.input_gram), (second.gram, second.input_gram), rtol=1e-4, atol=1e-6)
    assert first.routing.keys() == second.routing.keys()
    for name, routing in first.routing.items():
        assert (routing.half_counts == second.routing[name].half_counts).all()


def test_padding_changes_no_count_or_gradient():
    model = tiny_model("qwen2_moe")
    plain, padded = Packed().measure(model), Packed(padding=20).measure(model)
    assert_same_results(plain, padded)
    assert plain.routing["model.layers.0.mlp.experts"].counts.sum(axis=1).tolist() == [18, 8, 6]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("tied_logits", [False, True])
def test_recomputation_counts_nothing_twice(reentrant, tied_logits):
    model, text = tiny_model("qwen2_moe", attention_dropout=0.2, use_cache=False).train(), Text()
    if tied_logits:
        model.model.layers[0].mlp.gate.weight.data.zero_()
    torch.manual_seed(1)
    plain = text.measure(model, watch=[""])
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_same_results(text.measure(model, watch=[""]), plain)


def test_a_scaled_loss_scales_the_gram_but_not_the_norms_or_the_evidence():
    model, text, name = tiny_model("mixtral"), Text(), "model.layers.0.mlp"
    outcomes = []
    for scale in (1.0, 1024.0):
        monitor = polymoe.Monitor(model, TASKS, exact=True)
        for factor in (scale, float("inf")):
            with monitor.record(text.task_ids):
                (factor * text.token_losses(model).sum()).backward()
            outcomes.append(monitor.finish(loss_scale=scale))
        assert monitor.diagnosis().steps == 1  # the overflow is left out
        torch.testing.assert_close(torch.tensor(monitor.diagnosis()[name].norm).float(), outcomes[0].norms(name))
    torch.testing.assert_close(outcomes[2].gram[name], 1024**2 * outcomes[0].gram[name])
    torch.testing.assert_close(outcomes[2].norms(name), outcomes[0].norms(name))


@pytest.mark.parametrize("bf16_weights", [False, True])
def test_half_precision(bf16_weights):
    model, text = tiny_model("qwen2_moe"), Text()
    model = model.bfloat16() if bf16_weights else model
    with nullcontext() if bf16_weights else torch.autocast("cpu", torch.bfloat16):
        result, expected = text.measure(model, watch=[""]), text.gradients(model)
    torch.testing.assert_close(
        result.gram[""].double(), gram_of(model, expected), rtol=0.02, atol=0.01 * result.gram[""].max()
    )


@pytest.mark.parametrize("exact", [True, False])
def test_training_is_the_same_with_the_monitor(exact):
    """The balance loss of transformers counts padding, so the monitor must not skip it."""

    def train(monitored):
        model = tiny_model(
            "mixtral", "eager", attention_dropout=0.1, router_jitter_noise=0.1, output_router_logits=True
        )
        optimizer, text = torch.optim.SGD(model.train().parameters(), lr=0.1), Text()
        task_ids = text.task_ids[:, None].repeat(1, 9).index_fill(1, torch.tensor([7, 8]), -1)
        monitor = polymoe.Monitor(model, TASKS, exact, watch=[""], buckets=64)
        for _ in range(3):
            with monitor.record(task_ids) if monitored else nullcontext():
                model(input_ids=text.tokens, labels=text.targets).loss.backward()
            if monitored:
                assert monitor.finish().gram[""].trace() > 0
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(train(monitored=True), train(monitored=False), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("exact", [pytest.param(True, marks=pytest.mark.slow), False])
def test_live_tensors_stay_flat_over_fifty_steps(exact):
    def live_bytes():
        tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor.ndim)

    model, text = tiny_model("qwen2_moe", num_hidden_layers=1), Text()
    monitor, sizes, losses = polymoe.Monitor(model, TASKS, exact, watch=[""], buckets=64), [], []
    gc.collect()
    gc.disable()  # a step's activations must not wait for the collector
    try:
        for step in range(50):
            with monitor.record(text.task_ids):
                losses.append(text.token_losses(model).sum())  # kept with its graph, as loops often do
                losses[-1].backward()
            monitor.finish()
            if step in (4, 49):
                sizes.append(live_bytes())
    finally:
        gc.enable()
    assert sizes[1] <= sizes[0]
