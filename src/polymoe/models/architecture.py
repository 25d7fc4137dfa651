"""A model's transformers config and tokenizer: everything that can be checked before weights load."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.integrations.mistral import convert_tekken_tokenizer, resolve_mistral_format

from polymoe.config import ModelConfig
from polymoe.errors import UserError, suggest
from polymoe.models.formats.native import unwrap_config
from polymoe.models.formats.quantization import SETTING, read_scheme, scheme_of, without_scheme
from polymoe.models.internals import blamed_on, build_skeleton
from polymoe.models.upcycling import SETTINGS_KEY, replace_feed_forwards
from polymoe.nn.block import Block, find_blocks


def load_architecture(model: ModelConfig) -> Any:
    """Returns the transformers config that a `model` section describes."""
    values: dict[str, Any] = {}
    if model.path is not None:
        _require_exists("model.path", model.path)
        local = "" if Path(model.path).is_absolute() else ", which is no folder here, from the hub"
        fix = "Give a hub name, a config.json, or the folder of a model, a run or an adapter."
        with blamed_on(f"model.path: cannot read {model.path}{local}", fix):
            values, _ = PreTrainedConfig.get_config_dict(model.path)
            values = unwrap_config(values, model.path)
    if (section := model.upcycle or model.moe) is not None:
        if SETTINGS_KEY in values and not model.from_scratch:
            raise UserError(f"model.upcycle: {model.path} is an MoE already. Remove the section.")
        values[SETTINGS_KEY] = section.model_dump(exclude_none=True) | {"upcycle": model.upcycle is not None}
    values |= model.config
    place = "model.config" if model.path is None else f"model.path: {model.path}"
    with blamed_on(place, "Correct its quantization_config or text_config."):
        _check_quantization(model, values, place)
    model_type = values.get("model_type")
    if model_type is None:
        raise UserError(f"{place}: found no config.json with a 'model_type'. Give the folder of a transformers model.")
    if str(model_type) not in CONFIG_MAPPING:
        hint = suggest(str(model_type), CONFIG_MAPPING.keys())
        raise UserError(
            f"{place}: transformers has no model_type {model_type!r}, and polymoe runs no code from a model. "
            f"{hint if hint.startswith('Did') else 'A newer transformers may have it.'}"
        )
    if model.path is None:
        tokenizer = load_tokenizer(model)
        special = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos")}
        values = {"vocab_size": len(tokenizer), "pad_token_id": None, **special, **values}

    config_class = CONFIG_MAPPING[model_type]
    if config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"{place}: {model_type!r} is not a causal language model. Choose one that is.")
    with blamed_on(place, "Correct this setting of the model."):
        architecture = config_class.from_dict(values)
        defaults = config_class()
    for key in model.config:
        if key in vars(architecture) and not hasattr(defaults, key) and key != SETTING:
            known = [name for name in vars(defaults) if not name.startswith("_")]
            raise UserError(f"model.config.{key}: not a setting of {model_type!r}. {suggest(key, known)}")
    if model.from_scratch and model.new_tokens:  # their rows are as random as any others
        text = architecture.get_text_config()
        text.vocab_size = max(text.vocab_size, len(load_tokenizer(model)))
    if model.quantize is not None:
        require_blocks(build_skeleton(architecture), "model.quantize")
    return architecture


def _check_quantization(model: ModelConfig, values: dict[str, Any], place: str) -> None:
    scheme = read_scheme(values.get(SETTING) or (values.get("text_config") or {}).get(SETTING), place)
    if model.from_scratch:  # random weights are wide, whatever the config was written for
        without_scheme(values)
    elif scheme is not None and model.quantize is not None:
        raise UserError(
            f"model.quantize: {model.path} is quantised already, as {scheme.format}. Remove the setting. If only its "
            f"config.json says so, remove {SETTING} there."
        )
    elif scheme is not None and SETTINGS_KEY in values:
        raise UserError(f"model.upcycle: {model.path} is quantised, as {scheme.format}. Use the model's bf16 weights.")
    elif model.quantize is not None and SETTINGS_KEY in values:
        raise UserError(f"model.quantize: {model.path} has polymoe's own layers, which it cannot pack. Remove it.")


def is_packed(model: ModelConfig, architecture: Any) -> bool:
    """Tells whether the experts are held as codes and scales."""
    return model.quantize is not None or scheme_of(architecture) is not None


def load_tokenizer(model: ModelConfig) -> Any:
    key, source = ("model.tokenizer", model.tokenizer) if model.tokenizer else ("model.path", model.path)
    assert source is not None
    _require_exists(key, source)
    source = str(Path(source).parent) if source.endswith(".json") else source
    fix = "Check the name, or set model.tokenizer to a tokenizer's folder or hub name."
    with blamed_on(f"{key}: no tokenizer could be loaded from {source}", fix):
        # mistral-common's tokenizer has no chat template and reports no offsets.
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, mistral_format=False)
        if not (tokenizer.chat_template and tokenizer.eos_token) and (tekken := resolve_mistral_format(source)[1]):
            tokenizer = convert_tekken_tokenizer(tekken, tokenizer.chat_template)  # mistral-common writes a template
    # From a folder without tokenizer files, transformers builds one that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{key}: {source} has no tokenizer files. {fix}")
    add_tokens(tokenizer, model.new_tokens)
    return tokenizer


def add_tokens(tokenizer: Any, texts: Sequence[str]) -> list[int]:
    """Returns their ids. They are not special, so that they are found in any text and stay in decoded answers.

    What is one token already is left alone: as an added token, a word would cut up the longer words that hold it.
    """
    ids = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    for text in texts:
        if len(spelt := tokenizer.encode(text, add_special_tokens=False)) == 1 and decode(spelt) == text:
            ids.setdefault(text, spelt[0])
    if lacking := [text for text in dict.fromkeys(texts) if text not in ids]:
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in lacking])
    for text in lacking:
        ids[text] = tokenizer.convert_tokens_to_ids(text)
        # A byte-level tokenizer takes some letters in a token's name for the names of bytes.
        if (decoded := decode([ids[text]])).strip() != text.strip():
            raise UserError(
                f"model.new_tokens: this tokenizer would decode {text!r} as {decoded!r}. Spell the token in ASCII."
            )
    return [ids[text] for text in texts]


def _require_exists(key: str, source: str) -> None:
    if Path(source).is_absolute() and not Path(source).exists():
        raise UserError(f"{key}: {source} does not exist. Paths are relative to the config file.")


def load_stop_tokens(source: str | None, architecture: Any) -> frozenset[int]:
    """Stock `generate` stops at the generation config's tokens, or without that file at the model config's."""
    settings = GenerationConfig.from_model_config(architecture)
    if source is not None:
        with suppress(OSError):
            settings = GenerationConfig.from_pretrained(source)
    return frozenset(token_list(settings.eos_token_id))


def token_list(ids: int | list[int] | None) -> list[int]:
    """An `eos_token_id` may have any of these forms."""
    return [] if ids is None else [ids] if isinstance(ids, int) else ids


def require_moe(architecture: Any) -> None:
    with blamed_on("model", "Correct the model's settings."), torch.device("meta"):
        skeleton = build_skeleton(architecture)
        replace_feed_forwards(skeleton, fill=False)
    require_blocks(skeleton, "model")


def require_blocks(model: nn.Module, place: str) -> list[Block]:
    if blocks := find_blocks(model):
        return blocks
    name = type(model).__name__
    if any("expert" in f"{path}{type(module).__name__}".lower() for path, module in model.named_modules()):
        raise UserError(
            f"{place}: {name} computes its experts itself instead of through transformers' experts interface, so "
            "polymoe cannot reach them. Choose another family, such as GraniteMoe, Mixtral, Qwen3-MoE or OLMoE."
        )
    raise UserError(
        f"{place}: {name} is a dense model, with no Mixture-of-Experts layers. Choose an MoE, such as "
        "ibm-granite/granite-3.1-1b-a400m-instruct, or make it one with model.upcycle: {} in a config."
    )
