"""Loads a checkpoint into its stock class: whole, as one rank's share, or with experts that are packed or streamed."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AutoModelForCausalLM, GenerationConfig

from polymoe.errors import UserError
from polymoe.kernels.quantize import Quantization
from polymoe.models.formats.quantization import WideView, is_fp8_scale, scheme_of, without_scheme
from polymoe.models.formats.stored_experts import ONE_EXPERT, StoredExperts
from polymoe.models.formats.weight_files import StoredTensors, read_weights, weight_files
from polymoe.models.internals import blamed_on, build_skeleton
from polymoe.models.streaming import stream
from polymoe.nn.block import expert_stacks, find_blocks, is_experts, stacked_weights
from polymoe.nn.local_experts import LocalExperts, keep_local_experts, local_experts
from polymoe.nn.packed_experts import set_frozen_weight
from polymoe.parallel.splitting import drop_remote_experts

# On a GPU, transformers would otherwise download kernels and put them in the place of the layers' own code.
_SETTINGS = {"use_kernels": False, "output_loading_info": True, "ignore_mismatched_sizes": True}


def load_wide(path: str, architecture: Any, options: Mapping[str, Any], part: tuple[int, int]) -> Any:
    """`options` are those of `from_pretrained`, with the dtype."""
    with _blamed_on(path):
        loaded: Any = part[1] > 1 and _load_part(path, architecture, options, part)
        loaded = loaded or AutoModelForCausalLM.from_pretrained(path, config=architecture, **_SETTINGS, **options)
    if any(map(is_fp8_scale, loaded[1]["unexpected_keys"])):
        WideView(StoredTensors(path), None)  # it refuses codes, which transformers has taken for values
    return _checked(path, *loaded)


def load_packed(
    path: str, architecture: Any, options: Mapping[str, Any], quantization: Quantization | None, part: tuple[int, int]
) -> Any:
    module, stored = _load_around_experts(path, architecture, options, quantization)
    drop_remote_experts(module, *part)
    with _blamed_on(path):
        stored.map_in_place()
        for name, (experts, side) in expert_stacks(module).items():
            set_frozen_weight(experts, side.attribute, stored.read(name, options["dtype"], local_experts(experts)))
    return module


def load_streamed(
    path: str, architecture: Any, options: Mapping[str, Any], quantization: Quantization | None, model_class: Any = None
) -> Any:
    module, stored = _load_around_experts(path, architecture, options, quantization, model_class)
    for name, (experts, side) in expert_stacks(module).items():
        like = getattr(experts, side.attribute).to(options["dtype"])
        stream(experts, side.attribute, like, partial(stored.read, name, options["dtype"]))
    return module


def untie_head(module: Any) -> None:
    """Gives the head a separate weight, and makes the config say so."""
    head = module.get_output_embeddings()
    if head.weight is module.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    for config in (module.config, module.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False


def _blamed_on(path: str) -> AbstractContextManager[None]:
    fix = "Check the model's files. To start from random weights, set model.path to its config.json."
    return blamed_on(f"model.path: cannot load weights from {path}", fix)


def _checked(path: str, module: Any, report: Mapping[str, Any]) -> Any:
    # transformers fills both kinds with random values and only warns.
    faults = {"missing": report["missing_keys"], "of another shape": [key for key, *_ in report["mismatched_keys"]]}
    for fault, keys in faults.items():
        if keys:
            raise UserError(
                f"model.path: in {path}, {min(keys)} is {fault} ({len(keys)} such weights in all). Use a complete "
                "checkpoint, and a model.config that matches it."
            )
    # transformers leaves a head untied if the checkpoint's differs from the embedding, whatever the config says.
    if module.get_output_embeddings().weight is not module.get_input_embeddings().weight:
        untie_head(module)
    return module


def _from_tensors(
    path: str, skeleton: Any, tensors: Mapping[str, Tensor], options: Mapping[str, Any], change: Callable[[Any], None]
) -> tuple[Any, Any]:
    """Each experts module is changed as it joins the model, while transformers still has it on the meta device."""

    def on_joining(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
        if module is not None and is_experts(module):
            change(module)

    with register_module_module_registration_hook(on_joining):
        settings = {"state_dict": tensors, "config": skeleton.config, **_SETTINGS, **options}
        module, report = type(skeleton).from_pretrained(None, **settings)
    module.name_or_path = module.config.name_or_path = path
    with suppress(OSError):  # not every model has one
        module.generation_config = GenerationConfig.from_pretrained(path)
    return module, report


def _load_part(path: str, architecture: Any, options: Mapping[str, Any], part: tuple[int, int]) -> Any:
    """Returns None for a model that has to be loaded whole: one that is dense, has layers that differ in their number
    of experts, or is not in safetensors files."""
    skeleton = build_skeleton(architecture)
    totals = {block.num_experts for block in find_blocks(skeleton)}
    if len(totals) != 1 or weight_files(path)[0].suffix != ".safetensors":
        return None
    local = LocalExperts.of(totals.pop(), *part)

    def cut(experts: nn.Module) -> None:
        if local_experts(experts) is None:
            keep_local_experts(experts, local)

    return _from_tensors(path, skeleton, _read_local_experts(path, local), options, cut)


def _read_local_experts(source: str, local: LocalExperts) -> dict[str, Tensor]:
    """Returns the checkpoint's tensors as if it had only these experts."""
    tensors = {}
    for name, tensor in read_weights(source).items():
        if not (number := ONE_EXPERT.search(name)):
            is_stack = tensor.ndim > 1 and len(tensor) == local.total and (".experts." in name or tensor.ndim == 3)
            tensors[name] = tensor[local.held] if is_stack else tensor
        elif 0 <= (index := int(number[0]) - local.first) < local.size:
            tensors[ONE_EXPERT.sub(str(index), name)] = tensor
    return tensors


def _load_around_experts(
    path: str, architecture: Any, options: Mapping[str, Any], quantization: Quantization | None, model_class: Any = None
) -> tuple[Any, StoredExperts]:
    """transformers loads all else, with any quantised layers widened. The experts' matrices are left without memory."""
    with _blamed_on(path):
        view = WideView(StoredTensors(path), scheme := scheme_of(architecture))
        without_scheme(vars(architecture := copy.deepcopy(architecture)))
        stored = StoredExperts(path, view, skeleton := build_skeleton(architecture, model_class), quantization)
        # A wide checkpoint's file may be too large to map.
        others = view.read(stored.others, mapped=scheme is not None)
        tensors = {name: view.widened(weight, options["dtype"]) for name, weight in others}
        return _checked(path, *_from_tensors(path, skeleton, tensors, options, _set_matrices_aside)), stored


def _set_matrices_aside(experts: nn.Module) -> None:
    """transformers does not look for what is no parameter. They keep their places in the order, which PEFT goes by."""
    for side in stacked_weights(experts):
        weight = getattr(experts, side.attribute).detach()
        setattr(experts, side.attribute, None)
        vars(experts)[side.attribute] = weight
