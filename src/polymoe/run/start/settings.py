"""Joins a config's `model` section with that of its source, and refuses what would lose a part of the source."""

from typing import Any

from polymoe.config import LoraConfig, ModelConfig
from polymoe.errors import UserError


def taken_over(asked: ModelConfig, source: ModelConfig) -> ModelConfig:
    """Returns `asked` with the source's value for what it leaves out. That is what a run stores as its config."""
    new_tokens = list(dict.fromkeys([*source.new_tokens, *asked.new_tokens]))
    lora = asked.lora if source.lora is None else _lora(asked.lora, source.lora)
    changes = {"lora": lora, "quantize": asked.quantize or source.quantize, "new_tokens": new_tokens}
    return asked.model_copy(update=changes)


def on_base_of(source: ModelConfig, asked: ModelConfig) -> ModelConfig:
    """Returns the settings that build the job's model. `source` has those that build the source's."""
    taken = taken_over(asked, source)
    changes = {key: getattr(taken, key) for key in ("lora", "quantize", "new_tokens")}
    changes |= {"config": source.config | asked.config, "tokenizer": asked.tokenizer or source.tokenizer}
    return source.model_copy(update=changes)


def scale_of(lora: LoraConfig) -> float:
    return (lora.alpha or lora.rank) / lora.rank


def _lora(asked: LoraConfig | None, source: LoraConfig) -> LoraConfig:
    values = source.model_dump() | (asked.model_dump(exclude_unset=True) if asked else {})
    if asked is None or asked.alpha is None:  # so that the scale stays
        values["alpha"] = (source.alpha or source.rank) * (values["rank"] / source.rank)
    return LoraConfig(**values)


def require_same_tokens(source: Any, tokenizer: Any, path: str) -> None:
    """The job's tokenizer must give each token of the source's the row that it was trained in."""
    theirs, own = source.get_vocab(), tokenizer.get_vocab()
    if lost := [token for token, row in theirs.items() if own.get(token) != row]:
        token = min(lost, key=theirs.get)
        raise UserError(
            f"model.tokenizer: has other tokens than {path} was trained with, where {token!r} is number "
            f"{theirs[token]}. Remove the key."
        )


def require_room_for(source: ModelConfig, asked: ModelConfig) -> None:
    """The job's model must be able to hold all that the source has learnt."""
    path, export = asked.path, "Export it with `polymoe export`, and give that model as model.path."
    if asked.upcycle not in (None, source.upcycle):
        raise UserError(f"model.upcycle: {path} was not trained with these layers. Remove the section.")
    if source.lora is None:
        for key in (key for key in ("lora", "quantize") if getattr(asked, key)):
            raise UserError(
                f"model.{key}: needs a base that stays as it is, and {path} is a run that trains all its weights. "
                f"{export} Or remove model.{key}, to go on training them all."
            )
        return
    if asked.lora is None and "lora" in asked.model_fields_set:
        raise UserError(
            f"model.lora: is null, but {path} has adapters. Remove the key to train those. To train all weights, "
            "merge them into the base first, as `polymoe export` does, and give that model as model.path."
        )
    if source.from_scratch and set(asked.new_tokens) - set(source.new_tokens):
        raise UserError(f"model.new_tokens: the base of {path} is random, and would be another with them. {export}")
    old, new, fix = source.lora, _lora(asked.lora, source.lora), "or leave the key out to take the source's."
    if new.rank < old.rank:
        raise UserError(f"model.lora.rank: found {new.rank}, but {path} needs {old.rank}. Raise it, {fix}")
    for target in (target for target in old.targets if target not in new.targets):
        raise UserError(f"model.lora.targets: lacks {target!r}, which {path} has adapters on. Add it, {fix}")
    if new.layers is not None and (old.layers is None or set(old.layers) - set(new.layers)):
        raise UserError(
            f"model.lora.layers: found {new.layers}, but {path} has adapters in "
            f"{'all layers' if old.layers is None else old.layers}. Include those, {fix}"
        )
