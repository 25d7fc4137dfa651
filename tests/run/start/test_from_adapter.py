"""A job may start from a PEFT adapter. Stock PEFT is the reference, before and after."""

import shutil
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

from polymoe.run.export import export
from tests.helpers.bases import edit_json, edit_weights, make_multimodal, read_json, stock
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import CHATML, byte_tokenizer
from tests.helpers.tiny import VOCAB, tiny_model
from tests.run.jobs import assert_close_runs, steady_project
from tests.run.start.starting import EVERYWHERE, QUICK, assert_same_logits, at_start, refusal, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
slow = partial(pytest.param, marks=pytest.mark.slow)

FROM = "model.path=adapter"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def write_adapter(project, size=None, **settings):
    """Saves a stock PEFT model in which all that trains is random, and returns it."""
    base = stock(project.folder / "model")
    if size:
        base.resize_token_embeddings(size, mean_resizing=False)
    model = get_peft_model(base, LoraConfig(**{"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | settings))
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data.normal_(std=0.2)
    model.save_pretrained(project.folder / "adapter")
    return model


def write_experts_one_by_one(project, block, gate, up, down):
    """As PEFT wrote them while each expert was a module. Returns the stock model with the updates added by hand."""
    model, tensors = stock(project.folder / "model"), {}
    experts = model.model.layers[1].mlp.experts
    for number in (0, 1, 3):
        halves = experts.gate_up_proj.data[number].chunk(2)
        for name, weight in zip((gate, up, down), (*halves, experts.down_proj.data[number]), strict=True):
            a, b = 0.2 * torch.randn(2, weight.shape[1]), 0.2 * torch.randn(len(weight), 2)
            weight += 3 * b @ a
            key = f"base_model.model.model.layers.1.{block}.experts.{number}.{name}"
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    settings = {"target_modules": [gate, up, down], "base_model_name_or_path": "model", "peft_version": "0.17.0"}
    LoraConfig(r=2, lora_alpha=6, **settings).save_pretrained(project.folder / "adapter")
    save_file(tensors, project.folder / "adapter/adapter_model.safetensors")
    return model


def in_peft(project, name):
    base, tokens = stock(project.folder / "model"), len(byte_tokenizer().from_pretrained(project.folder / name))
    if tokens > VOCAB:
        base.resize_token_embeddings(tokens, mean_resizing=False)
    assert read_json(project.folder / name / "adapter_config.json")["base_model_name_or_path"] == base.name_or_path
    return PeftModel.from_pretrained(base, project.folder / name)


def assert_goes_on(project, source, *overrides):
    assert_same_logits(at_start(project, FROM, *overrides)[1], source)
    project.train(*QUICK, FROM, "output=next", *overrides)
    export(project.folder / "next", project.folder / "out", adapter=True)
    assert_same_logits(in_peft(project, "out"), trained(project, "next"))


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        (
            "granitemoe",
            ATTENTION | {"layers_to_transform": [1], "lora_dropout": 0.1},
            {"rank": 2, "alpha": 6, "targets": ["attention"], "layers": [1], "dropout": 0.1},
        ),
        ("gpt_oss", {"target_modules": [], "target_parameters": STACKS}, {"targets": ["experts"], "layers": None}),
        ("mixtral", ATTENTION | {"target_parameters": [STACKS[0], "gate.weight"]}, {"rank": 2}),
        (
            "qwen3_moe",
            ATTENTION
            | {"target_parameters": STACKS, "use_rslora": True}
            | {"rank_pattern": {"v_proj": 3, "down_proj": 1}, "alpha_pattern": {"layers.0.self_attn.q_proj": 1}},
            {"rank": 3},
        ),
        ("olmoe", {"target_modules": ["embed_tokens", "lm_head"]}, {"targets": ["embeddings"]}),
        ("granitemoe", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, {}),
        ("granitemoe", ATTENTION | {"trainable_token_indices": [9, 5]}, {"targets": ["attention"]}),
        slow("olmoe", ATTENTION | {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9]}}, {}),
        slow("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}, {"rank": 4}),
        slow("qwen2_moe", {"target_modules": "all-linear"}, {}),
    ],
)
def test_an_adapter_of_stock_peft_keeps_its_logits(tmp_path, family, settings, expected):
    source = write_adapter(project := steady_project(tmp_path, family), **settings)
    section, model = at_start(project, FROM)
    assert_same_logits(model, source)
    assert section.lora.model_dump().items() >= expected.items()


@pytest.mark.slow
def test_it_trains_on_in_wider_settings_and_stays_an_adapter_for_the_base(tmp_path):
    source = write_adapter(project := steady_project(tmp_path, "qwen2_moe"), **ATTENTION, target_parameters=STACKS)
    assert_goes_on(project, source, f"model.lora={{rank: 3, alpha: 1, targets: {EVERYWHERE}}}")
    assert all(weight.ne(0).all() for name, weight in project.weights("next").items() if name.endswith("proj.lora.b"))


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("mixtral", ("block_sparse_moe", "w1", "w3", "w2")),
        slow("qwen3_moe", ("mlp", "gate_proj", "up_proj", "down_proj")),
    ],
)
def test_experts_that_were_modules_take_twice_the_rank(tmp_path, family, names):
    source = write_experts_one_by_one(project := steady_project(tmp_path, family), *names)
    section, model = at_start(project, FROM)
    assert_same_logits(model, source)
    assert (section.lora.rank, section.lora.layers) == (4, [1])
    # Where the source has no factors, an A of zeros would never train.
    assert all(weight.ne(0).all() for name, weight in model.named_parameters() if name.endswith(".a"))


@pytest.mark.parametrize(
    ("version", "modules"),
    [(None, ("input_linear", "output_linear")), ("0.18.1", ("experts.base_layer", "experts"))],
)
def test_the_transposed_factors_of_an_older_peft_are_turned(tmp_path, version, modules):
    """Granite's first stack is square, so its factors would fit either way."""
    project, tensors = steady_project(tmp_path, intermediate_size=8), {}
    experts = (source := stock(tmp_path / "model")).model.layers[0].block_sparse_moe.experts
    for module, weight in zip(modules, (experts.gate_up_proj.data, experts.down_proj.data), strict=True):
        a, b = 0.2 * torch.randn(4, 2, weight.shape[1]), 0.2 * torch.randn(weight.shape[2], 2, 4)
        weight += torch.einsum("ore,eri->eio", b, a)
        key = f"base_model.model.model.layers.0.block_sparse_moe.{module}"
        tensors |= {f"{key}.lora_A.weight": a.flatten(0, 1), f"{key}.lora_B.weight": b.flatten(1)}
    targets = STACKS if version else [f"{module}.weight" for module in modules]
    settings = {"target_parameters": targets, "base_model_name_or_path": "model"}
    LoraConfig(r=2, lora_alpha=2, **settings).save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", peft_version=version)
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    assert_same_logits(at_start(project, FROM)[1], source)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granitemoe", "olmoe"])
def test_the_tokens_that_another_tool_added_come_with_its_tokenizer(tmp_path, family, command):
    project, tokenizer = steady_project(tmp_path, family), byte_tokenizer(CHATML)
    source = write_adapter(project, VOCAB + 2, **ATTENTION, trainable_token_indices=[VOCAB + 1])
    assert f"has a row for the token {VOCAB}, which the tokenizer lacks" in refusal(command, project, FROM)
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_goes_on(project, source)
    assert (tmp_path / "out/chat_template.jinja").read_text() == CHATML


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoe", ["model.lora={rank: 2, dropout: 0.1}", "model.new_tokens=grows"]),
        slow("qwen2_moe", [f"model.lora={{rank: 2, targets: {EVERYWHERE}}}", "model.new_tokens=[grows, e]"]),
        slow("granitemoe", ["model.lora={rank: 2, targets: [experts, embeddings]}"]),
        slow("mixtral", ["model.lora={rank: 2, layers: [1], targets: [experts, router]}"]),
        slow("gpt_oss", ["model.lora={rank: 2, targets: [attention, experts, router]}"]),
    ],
)
def test_an_export_goes_on_as_its_run_would(tmp_path, family, settings):
    (project := steady_project(tmp_path, family)).train(*QUICK, *settings)
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert at_start(project, FROM)[0].lora == at_start(project, "model.path=run")[0].lora
    assert_goes_on(project, trained(project), "model.new_tokens=oak")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_an_export_for_a_multimodal_class_fits_its_text_model(project, family):
    make_multimodal(project, family)
    project.train(*QUICK, "model.lora.rank=2")
    export(project.folder / "run", project.folder / "adapter", adapter=True)
    assert_same_logits(at_start(project, FROM)[1], trained(project))


@pytest.mark.slow
def test_an_export_on_rounded_experts_rounds_them_again(tmp_path):
    project = steady_project(tmp_path, "mixtral", hidden_size=32, intermediate_size=32)
    project.train(*QUICK, "model.lora.rank=2", "model.quantize=int4")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    for source in (FROM, "model.path=run"):
        assert_same_logits(at_start(project, source)[1], trained(project))


def test_what_cannot_be_held_is_refused_by_name(project, command):
    for settings, named in (
        ({"use_dora": True}, "has use_dora"),
        ({"modules_to_save": ["input_layernorm"]}, "has all of model.layers.0.input_layernorm.weight"),
        ({"modules_to_save": ["lm_head"]}, "has all of lm_head.weight"),
        ({"target_modules": ["q_proj", "lm_head"]}, "for the head that is tied to it"),
    ):
        write_adapter(project, **ATTENTION | settings)
        assert named in refusal(command, project, FROM)

    write_adapter(project, **ATTENTION)
    values = read_json(config := project.folder / "adapter/adapter_config.json")
    for changes, named in (
        ({"init_lora_weights": "pissa"}, "has init_lora_weights 'pissa'"),
        ({"peft_type": "IA3"}, "has peft_type 'IA3'"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "./elsewhere"}, "./elsewhere, is gone"),
        ({"r": "many"}, "adapter_config.json"),
    ):
        edit_json(config, **values | changes)
        assert named in refusal(command, project, FROM)
    edit_json(config, **values)
    assert "model.lora.rank: found 1" in refusal(command, project, FROM, "model.lora.rank=1")
    (file := project.folder / "adapter/adapter_model.safetensors").write_bytes(file.read_bytes()[:-9])
    assert "cut short or damaged" in refusal(command, project, FROM)
    file.rename(file.with_suffix(".bin"))
    assert "is a pickle" in refusal(command, project, FROM)


def test_an_adapter_for_another_base_gets_one_message(project, command):
    write_adapter(project, **ATTENTION, target_parameters=STACKS)
    for family, changes, reason in (
        ("granitemoe", {"hidden_size": 32}, "the factors of"),
        ("granitemoe", {"num_hidden_layers": 1}, "which that model lacks"),
        ("granitemoe", {"num_local_experts": 8}, "the factors of"),
        ("deepseek_v3", {}, "which that model lacks"),
    ):
        tiny_model(family, **changes).save_pretrained(project.folder / "model")
        message = refusal(command, project, FROM)
        assert (f"is for another base than {project.folder / 'model'}" in message, reason in message) == (True, True)


def test_an_export_knows_its_base_from_one_of_the_same_shape(project, command):
    project.train(*QUICK, "model.lora.rank=2")
    export(project.folder / "run", project.folder / "adapter", adapter=True)
    edit_weights(project, lambda weights: weights["model.norm.weight"].add_(1))
    assert "is for another base" in refusal(command, project, FROM)
    assert "is for another base" in refusal(command, project, FROM, "--dry-run")
    assert "the weights differ between" in refusal(command, project, "model.path=run")


def test_another_tokenizer_must_have_the_adapters_tokens_in_their_rows(tmp_path, command):
    """In a spare row, nothing else tells that a token is missing, or that another has its place."""
    project, tokenizer = steady_project(tmp_path, vocab_size=VOCAB + 3), byte_tokenizer()
    source = write_adapter(project, **ATTENTION, trainable_token_indices=[VOCAB])
    tokenizer.add_tokens(["grows"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    other = FROM, "model.tokenizer=model"
    for tokens in ("[]", "[oak, grows]"):
        assert f"where 'grows' is number {VOCAB}" in refusal(command, project, *other, f"model.new_tokens={tokens}")
    assert_same_logits(at_start(project, *other, "model.new_tokens=grows")[1], source)
    (tmp_path / "adapter/tokenizer.json").write_text("{")
    assert_same_logits(at_start(project, *other)[1], source)


def test_a_head_that_only_the_config_ties_has_its_own_factors(tmp_path, command):
    project = steady_project(tmp_path)
    edit_weights(project, lambda weights: weights.update({"lm_head.weight": torch.randn(VOCAB, 16)}))
    source = write_adapter(project, target_modules=["embed_tokens", "lm_head"])
    assert_same_logits(at_start(project, FROM)[1], source)
    write_adapter(project, **ATTENTION, trainable_token_indices=[5, 9])
    assert "ties the embedding to the head, although they differ" in refusal(command, project, FROM)


def test_a_base_that_has_an_adapter_in_its_folder_is_refused(project, command):
    write_adapter(project, **ATTENTION)
    shutil.copytree(project.folder / "adapter", project.folder / "model", dirs_exist_ok=True)
    for source in (FROM, "model.path=model"):
        assert "names as its base: it has an adapter too" in refusal(command, project, source)


def test_a_job_does_not_turn_its_adapter_into_a_run(project, command):
    write_adapter(project, **ATTENTION)
    (project.folder / "link").symlink_to(folder := project.folder / "adapter")
    before = sorted(folder.iterdir())
    for output in ("adapter", "link"):
        assert "is among the files of model.path" in refusal(command, project, FROM, f"output={output}")
    assert sorted(folder.iterdir()) == before


def test_a_model_or_an_adapter_with_a_run_json_is_no_run(project):
    source = write_adapter(project, **ATTENTION)
    for folder in ("model", "adapter"):
        (project.folder / folder / "run.json").write_text("{}")
    assert_same_logits(at_start(project)[1], stock(project.folder / "model"))
    assert_same_logits(at_start(project, FROM)[1], source)


def train_each(project, jobs):
    for settings in jobs:
        project.train(*settings)


@pytest.mark.slow
def test_several_ranks_start_as_one_process_does(tmp_path):
    write_experts_one_by_one(project := steady_project(tmp_path, "mixtral"), "block_sparse_moe", "w1", "w3", "w2")
    shutil.move(tmp_path / "adapter", tmp_path / "one_by_one")
    write_adapter(project, **ATTENTION, target_parameters=STACKS, trainable_token_indices=[101])
    project.train(*QUICK, "model.lora.rank=2", "output=lora")
    project.train(*QUICK, "output=full")
    jobs = {
        "one_by_one": ["parallel.experts=2"],
        "adapter": ["parallel.experts=2", "parallel.shard=true"],
        "lora": ["parallel.experts=2", "model.lora.rank=3"],
        "full": ["parallel.experts=2", "parallel.shard=true"],
    }
    jobs = {name: [*QUICK, "train.lr=1e-3", f"model.path={name}", *more] for name, more in jobs.items()}
    run_ranks(2, train_each, project, [[*settings, f"output={name}-2"] for name, settings in jobs.items()])
    for name, settings in jobs.items():
        project.train(*settings, "parallel=", f"output={name}-1")
        assert_close_runs(project, f"{name}-1", f"{name}-2")
