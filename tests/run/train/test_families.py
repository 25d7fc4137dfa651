"""Tiny models with the architectures and real chat templates of the families that people fine-tune."""

import json
from datetime import datetime

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import chat_template_utils

import polymoe
from polymoe.run.export import export
from tests.data.chat.real_templates import BOLTS, NAILS, NINE, SEVEN, SYSTEM, TOOLS, Family, assistant, user
from tests.helpers.texts import jsonl
from tests.helpers.tiny import SETTINGS

_SIZES = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"num_key_value_heads": 4, "max_position_embeddings": 4096, "pad_token_id": None}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_GEMMA = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12, "head_dim": 12}
_GEMMA |= {
    "global_head_dim": 12,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention"],
}
_GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 12}
FAMILIES = {
    "qwen3": ("qwen3_moe", SETTINGS["qwen3_moe"]),
    "qwen3_5_think": (
        "qwen3_5_moe_text",
        SETTINGS["qwen2_moe"] | _LINEAR | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "gptoss": ("gpt_oss", SETTINGS["gpt_oss"] | {"sliding_window": 128, "swiglu_limit": 7.0}),
    "glm4moe": ("glm4_moe", _GLM),
    "glm5_2": ("glm4_moe", _GLM),
    "deepseekv4_1_flash": ("deepseek_v3", SETTINGS["deepseek_v3"]),
    "gemma4_v10": ("gemma4_text", _GEMMA),
    "nemotron_3_nano": ("nemotron_h", SETTINGS["nemotron_h"] | {"chunk_size": 32}),
    "mistral_large_4": ("mixtral", SETTINGS["mixtral"]),
}
CHATS = [
    [SYSTEM, user("Nails?"), assistant("", "Ask the shop.", NAILS), SEVEN, assistant("Plenty.", "That will do.")],
    [SYSTEM, user("Bolts?"), assistant("", "Look it up.", BOLTS), NINE, assistant("Too many.", "That is a lot.")],
]


def write_model(name, folder):
    """The tokenizer has merges, so that examples are short and tokens could join a prompt to its answer."""
    family, (model_type, settings) = Family(name), FAMILIES[name]
    texts = [
        family.tokenizer.decode(family.encode({"messages": chat, "tools": TOOLS}).example.tokens) for chat in CHATS
    ]
    tokenizer = family.tokenizer.train_new_from_iterator(texts, len(family.tokenizer) + 300)
    tokenizer.add_tokens([token for token in family.tokenizer.added_tokens_decoder.values() if not token.special])
    stops = tokenizer.convert_tokens_to_ids(family.stops)
    special = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops[0]}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SIZES | settings | special))
    model.generation_config = GenerationConfig(eos_token_id=stops)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_writes_its_reasoning_and_calls_in_stock_generate_and_stops(name, tmp_path, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda: datetime(2025, 1, 1)}))
    write_model(name, tmp_path / "model")
    (tmp_path / "train.jsonl").write_text(jsonl(*({"messages": chat, "tools": TOOLS} for chat in CHATS)))
    asked = [{"messages": chat[:end], "tools": TOOLS} for chat in CHATS for end in (3, 5)]
    (tmp_path / "eval.jsonl").write_text(jsonl(*asked))
    task = {"train": tmp_path / "train.jsonl", "eval": tmp_path / "eval.jsonl", "generate": {"max_new_tokens": 60}}
    config = {"model": {"path": tmp_path / "model"}, "tasks": {"shop": task}, "output": tmp_path / "run"}
    config |= {"train": {"steps": 200, "tokens_per_step": 400, "lr": 1e-2, "balance_coefficient": 0}}
    summary = polymoe.train(config | {part: {"every": 0} for part in ("eval", "checkpoint", "monitor")}, quiet=True)
    scores = summary["tasks"]["shop"]
    assert scores["after"] < 0.02
    assert scores["scores"]["exact_match"] == {"before": 0, "after": 1}
    lines = [json.loads(line) for line in max((tmp_path / "run/predictions").glob("step-*")).read_bytes().splitlines()]
    assert [(line["reasoning"], line["prediction"]) for line in lines[1::2]] == [
        (chat[-1]["thinking"], chat[-1]["content"]) for chat in CHATS
    ]

    export(tmp_path / "run", tmp_path / "export")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    options = {"tools": TOOLS} | ({"enable_thinking": True} if "gemma" in name else {})
    for *history, turn in (record["messages"] for record in asked):
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt", **options)
        with torch.no_grad():
            tokens = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0]
        assert tokenizer.decode(tokens[-1:]) in Family(name).stops
        whole = tokenizer.apply_chat_template([*history, turn], tokenize=False, **options)
        written = tokenizer.decode(tokens[prompt["input_ids"].shape[1] : -1])
        assert turn["thinking"] in written
        assert whole.removesuffix("\n").removesuffix(tokenizer.decode(tokens[-1:])).endswith(written)
