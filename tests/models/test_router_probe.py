import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from polymoe.models.language_model import LanguageModel
from polymoe.models.router_probe import probe_routers, read_output
from polymoe.nn.block import Block, Submodule
from tests.helpers.tiny import MOE_FAMILIES, some_tokens, tiny_config, tiny_model

SIGMOID_FAMILIES = ("deepseek_v3", "glm4_moe", "nemotron_h")
LOGITS = torch.tensor([[2.0, -1.0, 0.5, 0.0]])


def normalised(scores):
    return scores / scores.sum(-1, keepdim=True)


def score_function(router, *inputs):
    block = Block(Submodule("experts", nn.Identity()), Submodule("gate", router), (), None, "kernel")
    return probe_routers([block], lambda: router(*inputs)).score_functions.get(router)


def check_every_layer(model, scores):
    assert len(model.score_functions) == len(model.blocks)
    for function in model.score_functions.values():
        torch.testing.assert_close(function(LOGITS), normalised(scores(LOGITS)))


@pytest.mark.parametrize("family", [*MOE_FAMILIES, "glm4_moe"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_family_has_the_score_function_of_its_source(family, autocast):
    model = LanguageModel(tiny_model(family), autocast=autocast)
    check_every_layer(model, torch.sigmoid if family in SIGMOID_FAMILIES else torch.exp)
    assert model.choices_per_token == 2


@pytest.mark.parametrize(("family", "scores"), [("mixtral", torch.exp), ("deepseek_v3", torch.sigmoid)])
@pytest.mark.parametrize("fill", [0, torch.nan])
def test_it_is_found_where_the_routing_weights_tell_nothing(family, scores, fill):
    module = tiny_model(family, num_experts_per_tok=1)
    for name, weight in module.named_parameters():
        if name.endswith("mlp.gate.weight"):
            weight.data.fill_(fill)
    check_every_layer(LanguageModel(module), scores)


@pytest.mark.parametrize(
    ("family", "settings", "scores"),
    [
        ("cohere2_moe", {"expert_selection_fn": "softmax"}, torch.exp),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid"}, torch.sigmoid),
        ("phimoe", {}, torch.exp),
    ],
)
def test_a_function_may_depend_on_the_config_or_see_masked_logits(family, settings, scores):
    if family not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = {key: getattr(tiny_config("mixtral"), key) for key in (*keys, "num_key_value_heads", "eos_token_id")}
    module = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **settings))
    check_every_layer(LanguageModel(module), scores)
    assert module(some_tokens()).logits.isfinite().all()


class Router(nn.Module):
    def __init__(self, scores, returns_scores=False, ids_first=False):
        super().__init__()
        self.scores, self.returns_scores, self.ids_first = scores, returns_scores, ids_first

    def forward(self, logits):
        weights, ids = (scores := self.scores(logits)).topk(2)
        first = scores if self.returns_scores else logits
        return (ids, weights, first) if self.ids_first else (first, weights, ids)


@pytest.mark.parametrize(
    ("router", "expected"),
    [
        (Router(nn.Softmax(-1)), LOGITS.softmax(-1)),
        (Router(lambda x: torch.softmax(input=x, dim=-1), ids_first=True), LOGITS.softmax(-1)),
        (Router(nn.Softmax(-1), returns_scores=True), LOGITS),
        (Router(nn.Sigmoid()), normalised(LOGITS.sigmoid())),
        (Router(lambda x: F.sigmoid(x) * (x.sum(-1, keepdim=True) + 1).sigmoid()), normalised(LOGITS.sigmoid())),
        (Router(lambda x: x.softmax(-1) * (x.sum(-1, keepdim=True) + 1).sigmoid()), LOGITS.softmax(-1)),
    ],
)
def test_the_function_counts_that_is_applied_to_the_logits_however_it_is_spelled(router, expected):
    torch.testing.assert_close(score_function(router, torch.randn(5, 4))(LOGITS), expected)


def test_a_function_that_the_router_names_is_used():
    router = Router(torch.square)
    router.score_fn = torch.square
    torch.testing.assert_close(score_function(router, torch.randn(5, 4))(LOGITS), normalised(LOGITS.square()))


@pytest.mark.parametrize(
    "router",
    [
        Router(F.softplus),
        Router(lambda x: (x / 2).softmax(-1)),
        Router(lambda x: x.softmax(-1) + x.sigmoid()),
        nn.Tanh(),
    ],
)
def test_any_other_router_is_left_out_and_not_guessed(router):
    assert score_function(router, torch.randn(5, 4)) is None


def installed_routers():
    """Yields the router of each family that has transformers' experts interface, as its default config builds it."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source, package = path.read_text(encoding="utf-8"), f"transformers.models.{path.parent.name}"
        if "use_experts_implementation" not in source:
            continue
        configs = vars(import_module(f"{package}.configuration_{path.parent.name}")).values()
        configs = [kind for kind in configs if inspect.isclass(kind) and kind.__module__.startswith(f"{package}.")]
        for name in re.findall(r"^class (\w+(?:Router|V1Gate))\(", source, re.MULTILINE):
            kind = getattr(import_module(f"{package}.{path.stem}"), name)
            if built := next(filter(None, (run_router(kind, config) for config in configs)), None):
                yield name, *built


def run_router(kind, config_class):
    """Returns None for a config of another part of the model, such as its vision tower."""
    unset = {"num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2}
    unset |= {"top_k_experts": 2, "n_group": 1, "topk_group": 1}
    try:
        config = config_class()
        config.allow_global_per_layer_attribute_access = True
        for key in (key for key in unset if vars(config).get(key, 0) is None):
            setattr(config, key, unset[key])
        router = kind(config, *[0] * ("layer_idx" in inspect.signature(kind).parameters)).eval()
        for name, weight in router.state_dict().items():
            weight.normal_(std=config.hidden_size**-0.5) if name.endswith("weight") else weight.fill_(1)
        x = torch.randn(6, config.hidden_size)
        others = {"bias": torch.zeros(1), "ids": torch.zeros(1, 6, dtype=torch.long)}
        names = list(inspect.signature(router.forward).parameters)[1:]
        inputs = [x[None] if kind.__name__.startswith(("Afmoe", "Zaya")) else x]
        inputs += [others.get(name.rpartition("_")[2]) for name in names]
        return router, inputs, router(*inputs)
    except (AttributeError, TypeError):
        return None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_every_installed_router_is_recognised_and_weighs_its_choices_by_the_probabilities_found():
    checked = []
    for name, router, inputs, output in installed_routers():
        function, (logits, ids) = score_function(router, *inputs), read_output(output)
        assert function is not None, name
        if not name.startswith("Phimoe"):  # it takes a softmax for each choice, over the logits near that one
            weights = next(part for part in output[1:] if part.is_floating_point()).view_as(ids)
            found = function(logits).gather(1, ids)
            assert torch.allclose(normalised(found), normalised(weights), atol=1e-5) or ids.shape[1] == 1, name
        checked.append(name)
    assert len(checked) > 30
