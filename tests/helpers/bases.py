"""Tiny bases with what real checkpoints have beyond a plain language model."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from polymoe.config import load_config
from polymoe.run.checkpoint.saved_model import SavedModel
from tests.helpers.texts import CHATML, byte_tokenizer
from tests.helpers.tiny import VOCAB, some_tokens

QUICK = "train.steps=2", "eval.every=0", "eval.max_examples=1", "monitor.every=0", "train.balance_coefficient=0"
LORA = "model.lora={rank: 2, alpha: 6}"
END = 3  # of a turn in CHATML. The bases stop at 0.
_TEXT = {
    **{"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8},
    **{"num_key_value_heads": 2, "num_experts": 4, "moe_intermediate_size": 8, "eos_token_id": 0, "pad_token_id": 0},
    "initializer_range": 0.2,
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_MULTIMODAL = {
    "qwen3_5_moe": {
        "text_config": _TEXT
        | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 8, "layer_types": ["full_attention"] * 2}
        | {"mtp_num_hidden_layers": 1},
        "vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 4},
    },
    "gemma4": {
        "text_config": _TEXT
        | {"enable_moe_block": True, "top_k_experts": 2, "intermediate_size": 8, "hidden_size_per_layer_input": 0}
        | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 8},
        "vision_config": _VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
        | {"position_embedding_size": 4},
    },
}


def make_multimodal(project, family):
    """As published, the text model's experts are fused, and those of Qwen3.5's prediction layer are not."""
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **_MULTIMODAL[family]))
    model.save_pretrained(project.folder / "model", save_original_format=False)
    (project.folder / "model/preprocessor_config.json").write_text('{"patch_size": 2}')
    if family == "qwen3_5_moe":
        edit_weights(project, lambda w: w.update({"mtp.layers.0.mlp.experts.0.gate_proj.weight": torch.randn(8, 16)}))


def add_prediction_layer(project):
    """In a third layer, and in shards that part the experts of a layer."""
    folder = project.folder / "model"
    weights = load_file(folder / "model.safetensors")
    weights |= {
        name.replace(".1.", ".2.", 1): w + 1 for name, w in weights.items() if name.startswith("model.layers.1")
    }
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(sorted(weights))}
    for file in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    edit_json(folder / "config.json", num_nextn_predict_layers=1)


def give_chat_template(project):
    byte_tokenizer(CHATML).save_pretrained(project.folder / "model")


def edit_weights(project, change):
    change(weights := load_file(path := project.folder / "model/model.safetensors"))
    save_file({name: weight.clone() for name, weight in weights.items()}, path, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def read_json(path):
    return json.loads(path.read_text())


def stored_in(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def layout_of(folder):
    return {path.name: {name: t.shape for name, t in load_file(path).items()} for path in folder.glob("*.safetensors")}


def stock(folder, model_class=AutoModelForCausalLM):
    model, report = model_class.from_pretrained(folder, experts_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def logits(model):
    tokens = some_tokens()
    tokens[:, 2] = END
    return model.eval()(input_ids=tokens, use_cache=False).logits


def assert_as_trained(model, project):
    trained = SavedModel.open(load_config(project.config).output).load(torch.float32)
    torch.testing.assert_close(logits(model), logits(trained), rtol=1e-4, atol=1e-4)
