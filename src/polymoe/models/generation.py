"""Greedy decoding in batches, and sampling for a chat. transformers' `generate` supplies each family's cache."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from itertools import groupby, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, StoppingCriteria, StoppingCriteriaList
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import ALL_CACHE_NAMES

from polymoe.kernels import RowContext
from polymoe.kernels.devices import free_gpu_bytes
from polymoe.models.architecture import token_list
from polymoe.models.language_model import LanguageModel
from polymoe.nn.block import expert_stacks

Tokens = list[int]

_CACHE = ALL_CACHE_NAMES[0]  # the name of `generate`'s argument and result differs between supported releases
# A generation config's other settings cannot stream, as beams cannot, or would make transformers fetch code.
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
)


def position_limit(architecture: Any) -> int | None:
    """Only learned positions have a hard limit."""
    return getattr(architecture.get_text_config(), "n_positions", None)


def end_tokens(model: LanguageModel) -> set[int]:
    return set(token_list(model.module.generation_config.eos_token_id))


def generate(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    *,
    task: int,
    max_new_tokens: int,
    batch_size: int,
    is_finished: Callable[[Tokens], bool],
) -> list[Tokens]:
    """Returns what follows each prompt, including the token that `is_finished` ends it at. Use evaluation mode."""
    limit = position_limit(model.module.config)
    # Padding would shift the tokens of a family that takes no positions.
    may_pad = "position_ids" in signature(model.module.forward).parameters

    def kind(index: int) -> tuple[int, int]:
        """Prompts of one kind can share a batch."""
        length = len(prompts[index])
        return min(max_new_tokens, limit - length) if limit else max_new_tokens, 0 if may_pad else length

    results: dict[int, Tokens] = {}
    with _experts_cast_once(model):
        for (budget, _), group in groupby(sorted(range(len(prompts)), key=lambda index: -len(prompts[index])), kind):
            indices = list(group)
            for batch in (indices[start : start + batch_size] for start in range(0, len(indices), batch_size)):
                rows = _PromptBatch([prompts[index] for index in batch], is_finished, model.device)
                _decode(model, rows, task, max_new_tokens=budget, do_sample=False)
                results |= zip(batch, rows.written, strict=True)
    return [results[index] for index in range(len(prompts))]


class Sampler:
    """Continues one prompt at a time, as the model's generation config says. What a prompt has in common with the one
    before and its answer is not computed again."""

    def __init__(self, model: LanguageModel, ends: Collection[int]) -> None:
        self._model, own = model, model.module.generation_config
        self._settings = {key: value for key in _SAMPLING if (value := getattr(own, key, None)) is not None}
        self._settings["do_sample"] = bool(own.do_sample) and own.temperature != 0
        self._settings |= {"eos_token_id": sorted(ends) or None, "pad_token_id": min(ends, default=None)}
        self._cache: Any = None
        self._cached: Tokens = []
        # Some rotary tables change with the text's length, and so would the keys of its start.
        rope = str(getattr(model.module.config.get_text_config(), "rope_parameters", ""))
        self._may_reuse = model.obstacles_to_sharing[False] is None and not ("dynamic" in rope or "longrope" in rope)

    def write(self, prompt: Tokens, max_new_tokens: int, is_finished: Callable[[Tokens], bool]) -> Tokens:
        """`is_finished` gets all that has been written, after each token. The model is asked as its first task."""
        rows, cache = _PromptBatch([prompt], is_finished, self._model.device), self._take_cache(prompt)
        settings = self._settings | {"max_new_tokens": max_new_tokens, "return_dict_in_generate": True}
        with _experts_cast_once(self._model):
            result = _decode(self._model, rows, 0, cache, **settings)
        if self._may_reuse:
            self._cache, self._cached = result.get(_CACHE), (prompt + rows.written[0])[:-1]
        return rows.written[0]

    def _take_cache(self, prompt: Tokens) -> Any:
        cache, self._cache = self._cache, None
        if type(cache) is not DynamicCache:
            return None
        pairs = zip(self._cached, prompt[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        kinds, surplus = set(map(type, cache.layers)), len(self._cached) - shared
        # A sliding window has dropped the keys that going back would need.
        if not shared or not kinds <= ({DynamicLayer} if surplus else {DynamicLayer, DynamicSlidingWindowLayer}):
            return None
        if surplus:
            cache.crop(-surplus)
        return cache


@contextmanager
def _experts_cast_once(model: LanguageModel) -> Iterator[None]:
    """On a GPU the kernel would cast all fp32 experts to bf16 for each token. Copies are held instead, if they leave
    half of the free memory to the cache."""
    with model.computing():
        is_cast = model.device.type == "cuda" and torch.is_autocast_enabled("cuda") and model.parallel.sharding is None
    stacks = [getattr(experts, side.attribute) for experts, side in expert_stacks(model.module).values() if is_cast]
    originals = {weight: weight.data for weight in stacks if weight.dtype == torch.float32}
    if originals and sum(data.nbytes for data in originals.values()) > free_gpu_bytes(model.device):
        originals = {}
    try:
        for weight, data in originals.items():
            weight.data = data.bfloat16()
        yield
    finally:
        for weight, data in originals.items():
            weight.data = data


class _PromptBatch(StoppingCriteria):
    """The batch is padded on the left. `is_real_BS` grows with it, and is false once a row has finished."""

    def __init__(self, prompts: list[Tokens], is_finished: Callable[[Tokens], bool], device: torch.device) -> None:
        width = max(map(len, prompts))
        padded_BS = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        self.prompts_BS, self.is_real_BS = padded_BS.clamp(min=0), padded_BS >= 0
        self.written: list[Tokens] = [[] for _ in prompts]
        self._is_finished, self._are_open = is_finished, [True] * len(prompts)

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        for row, token in enumerate(input_ids[:, -1].tolist()):
            if self._are_open[row]:
                self.written[row].append(token)
                self._are_open[row] = not self._is_finished(self.written[row])
        is_open_B = torch.tensor(self._are_open, device=input_ids.device)
        self.is_real_BS = torch.cat([self.is_real_BS, is_open_B[:, None]], dim=1)
        return ~is_open_B


def _decode(model: LanguageModel, rows: _PromptBatch, task: int, cache: Any = None, **settings: Any) -> Any:
    # `generate` fills in whatever it is not told from the model's generation config, such as a repetition penalty.
    saved, model.module.generation_config = model.module.generation_config, GenerationConfig()
    try:
        with _labelling(model, rows, task):
            return model.module.generate(
                input_ids=rows.prompts_BS,
                attention_mask=rows.is_real_BS.long(),
                generation_config=GenerationConfig(num_beams=1, use_cache=True, **settings),
                stopping_criteria=StoppingCriteriaList([rows]),
                synced_gpus=False,  # the caller keeps the ranks in step
                **({} if cache is None else {_CACHE: cache}),
            )
    finally:
        model.module.generation_config = saved


@contextmanager
def _labelling(model: LanguageModel, rows: _PromptBatch, task: int) -> Iterator[None]:
    """Before each pass, tells the MoE layers the task, and which tokens to skip."""

    def before_pass(_: object, __: object, inputs: dict[str, Any]) -> None:
        one_pass.close()
        is_real_BS = rows.is_real_BS[:, -inputs["input_ids"].shape[1] :]
        task_BS = torch.where(is_real_BS, task, -1)
        one_pass.enter_context(model.computing())
        one_pass.enter_context(model.labelled(task_BS, is_real_BS.cumsum(dim=1) - 1))
        one_pass.enter_context(model.with_context(RowContext(groups=task_BS.flatten().clamp(max=0))))

    with ExitStack() as one_pass, model.module.register_forward_pre_hook(before_pass, with_kwargs=True):
        yield
