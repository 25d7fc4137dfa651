"""Recognises what one backward pass cannot attribute to tasks, and words the messages for it."""

from typing import Any

from torch import Tensor, nn

from polymoe.monitor.labels import MicrobatchLabels
from polymoe.nn.probing import isolates_documents

_PER_LOSS = "Monitor.record_losses, which takes a backward pass for each loss"
_BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)


def mixes_samples(module: nn.Module) -> bool:
    return isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None)


def sample_mixing(name: str, weight: str) -> str:
    return (
        f"{name} normalises over the batch, so one backward pass cannot tell which task's loss a gradient on {weight} "
        f"comes from. Put it in eval mode, watch only what follows it, or use {_PER_LOSS}."
    )


def is_language_model(module: Any) -> bool:
    return hasattr(module, "base_model_prefix") and getattr(module, "base_model", None) is module


def leaks_when_packed(body: Any) -> bool:
    try:
        return not isolates_documents(body)
    except Exception:  # it needs more than tokens, so the user's word has to do
        return False


def has_custom_mask(body: Any, kwargs: dict[str, Any]) -> bool:
    mask = kwargs.get("attention_mask")
    is_custom = not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))
    return is_custom or "polymoe_documents" in kwargs or (_is_flash(body) and "cu_seq_lens_q" in kwargs)


def _is_flash(body: Any) -> bool:
    return "flash" in str(body.config._attn_implementation)


def _packed(name: str) -> str:
    return f"A row holds several tasks, and {name or 'the model'} lets them"


def leak(name: str) -> str:
    return f"{_packed(name)} reach each other whatever the positions are. Give each example a row of its own."


def packing_fault(name: str, body: Any, kwargs: dict[str, Any], labels: MicrobatchLabels) -> str | None:
    """Checks the arguments of a transformers model with packed rows, which may let tasks see each other silently."""
    mask, use_cache, positions = (kwargs.get(key) for key in ("attention_mask", "use_cache", "position_ids"))
    has_cache = getattr(body.config, "use_cache", False) if use_cache is None else use_cache
    has_cache = has_cache and not (body.training and body.is_gradient_checkpointing) and not _is_flash(body)
    if positions is not None and mask is None and not has_cache and labels.restart_at_each_task(positions):
        return None
    return (
        f"{_packed(name)} attend to each other. Pass position_ids that restart with each example, use_cache=False "
        "and no attention_mask, or else a 4-D mask."
    )


def unexplained(weights: list[str]) -> str:
    more = f" and {len(weights) - 1} more weights" if len(weights) > 1 else ""
    return (
        f"The gradient of {weights[0]}{more} is not the sum of the tasks' shares. Part of it comes from outside the "
        "model's forward pass, or from a module that has no batch-first output or does not repeat when run again. "
        "Backpropagate a penalty on weights outside `record`, give a part that runs on chosen rows a `record` of its "
        f"own, or use {_PER_LOSS}."
    )


def not_the_microbatch(name: str, x: Tensor, ids: tuple[int, ...]) -> str:
    return (
        f"{name or 'The model'} gets an input of shape {list(x.shape)}, whose rows are not the tokens of task_ids "
        f"{list(ids)} in their order. Give ids that match it and keep the batch first, or use {_PER_LOSS}."
    )


def not_repeatable(name: str, error: Exception) -> str:
    cause = str(error).partition("\n")[0].rstrip(".")
    return f"{name or 'The model'} failed when it was run a second time ({cause}). Do not watch it, or use {_PER_LOSS}."


def needs_other_ranks(name: str, weight: str) -> str:
    return (
        f"To split the gradient of {weight} by task, {name or 'the model'} would have to run again, which it cannot do "
        "without the other ranks. Do not watch or balance that weight, or keep a whole copy of the model on every rank."
    )


def off_the_kernel(name: str) -> str:
    return (
        f"{name} is split over ranks, and has weights whose gradients the kernel does not deliver, as a list of "
        "modules or a norm after each expert has. To measure those, leave the experts whole, with experts=1."
    )
