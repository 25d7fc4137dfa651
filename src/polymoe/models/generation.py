"""Greedy decoding in batches. transformers' `generate` supplies each family's cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from polymoe.kernels import RowContext
from polymoe.kernels.devices import free_gpu_bytes
from polymoe.models.architecture import token_list
from polymoe.models.language_model import LanguageModel
from polymoe.nn.block import expert_stacks
from polymoe.nn.context import AttachedContexts

Tokens = list[int]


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
                _decode(model, rows, task, budget)
                results |= zip(batch, rows.written, strict=True)
    return [results[index] for index in range(len(prompts))]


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


def _decode(model: LanguageModel, rows: _PromptBatch, task: int, budget: int) -> None:
    # `generate` fills in whatever it is not told from the model's generation config, such as a repetition penalty.
    saved, model.module.generation_config = model.module.generation_config, GenerationConfig()
    try:
        with _labelling(model, rows, task):
            model.module.generate(
                input_ids=rows.prompts_BS,
                attention_mask=rows.is_real_BS.long(),
                generation_config=GenerationConfig(do_sample=False, num_beams=1, use_cache=True, max_new_tokens=budget),
                stopping_criteria=StoppingCriteriaList([rows]),
                synced_gpus=False,  # the caller keeps the ranks in step
            )
    finally:
        model.module.generation_config = saved


@contextmanager
def _labelling(model: LanguageModel, rows: _PromptBatch, task: int) -> Iterator[None]:
    """Before each pass, tells the MoE layers the task, and which tokens to skip."""
    experts = [block.experts.module for block in model.blocks]

    def before_pass(_: object, __: object, inputs: dict[str, Any]) -> None:
        one_pass.close()
        is_real_BS = rows.is_real_BS[:, -inputs["input_ids"].shape[1] :]
        task_BS = torch.where(is_real_BS, task, -1)
        one_pass.enter_context(model.computing())
        one_pass.enter_context(model.labelled(task_BS, is_real_BS.cumsum(dim=1) - 1))
        context = RowContext(groups=task_BS.flatten().clamp(max=0))
        one_pass.enter_context(AttachedContexts(dict.fromkeys(experts, context)))

    with ExitStack() as one_pass, model.module.register_forward_pre_hook(before_pass, with_kwargs=True):
        yield
