import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from polymoe import UserError
from polymoe.config import ModelConfig
from polymoe.models.architecture import load_architecture, load_tokenizer
from polymoe.models.loading import load_model
from tests.helpers.tiny import some_tokens, tiny_model


def load(path, seed=0, **settings):
    settings = ModelConfig(path=path, **settings)
    return load_model(settings, load_architecture(settings), dtype=torch.float32, seed=seed).eval()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    tiny_model("granitemoe").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("hidden", [8, 16, 24])
def test_square_weights_load_the_right_way_round_in_both_directions(family, hidden, tmp_path):
    stock = tiny_model(family, "eager", hidden_size=hidden, intermediate_size=8)
    stock.save_pretrained(tmp_path / "stock")
    ours = load(tmp_path / "stock")
    ours.save_pretrained(tmp_path / "ours")
    for model in (ours, AutoModelForCausalLM.from_pretrained(tmp_path / "ours", experts_implementation="eager")):
        torch.testing.assert_close(model(some_tokens()).logits, stock(some_tokens()).logits, rtol=1e-4, atol=1e-5)


def test_a_missing_weight_is_named(folder):
    weights = load_file(folder / "model.safetensors")
    kept = {name: value.clone() for name, value in weights.items() if not ("layers.1" in name and "moe" in name)}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(UserError, match=r"layers\.1\.block_sparse_moe\.experts\.down_proj is missing"):
        load(folder)


def test_a_weight_of_another_shape_is_named(folder):
    with pytest.raises(UserError, match=r"experts\.down_proj is of another shape"):
        load(folder, config={"intermediate_size": 6})


def test_a_config_file_starts_from_scratch_by_the_seed(folder):
    first, again, other = (load(folder / "config.json", seed).state_dict() for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["lm_head.weight"], other["lm_head.weight"])


def test_a_folder_without_weights_or_tokenizer_says_so(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"set model\.path to its config\.json"):
        load(folder)
    with pytest.raises(UserError, match=r"set model\.tokenizer"):
        load_tokenizer(ModelConfig(path=folder))


def test_code_that_comes_with_a_model_is_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert type(load(folder)).__name__ == "GraniteMoeForCausalLM"
    edit_config(folder, model_type="own_model")
    with pytest.raises(UserError, match="runs no code from a model"):
        load(folder)
    assert not (folder / "ran").exists()


def test_a_misspelt_setting_of_the_architecture_gets_a_suggestion(folder):
    with pytest.raises(UserError, match=r"model\.config\.hiden_size.*Did you mean 'hidden_size'"):
        load(folder, config={"hiden_size": 8})
