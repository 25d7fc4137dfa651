"""A run's checkpoint to a folder that stock transformers, PEFT or vLLM loads. See docs/export.md."""

import copy
import gc
import json
import shutil
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from polymoe.config import load_config
from polymoe.errors import UserError
from polymoe.models.architecture import build_options, build_skeleton, load_architecture
from polymoe.models.formats import config_files as configs
from polymoe.models.formats.base_checkpoint import Base
from polymoe.models.formats.export_layout import Layout, needs_fp32, write_generation_config, write_side_files
from polymoe.models.formats.native import save_own_files
from polymoe.models.formats.peft import apply_adapter, save_adapter
from polymoe.models.formats.stock import NoStockClass, to_stock
from polymoe.models.formats.stored_names import StoredNames
from polymoe.models.formats.weight_files import WEIGHTS_SETTING, architecture_changes, architecture_values, bytes_of
from polymoe.models.loading import load
from polymoe.models.lora import merge_lora
from polymoe.models.token_rows import row_owners, trained_tokens
from polymoe.models.upcycling import layer_settings, own_layers
from polymoe.nn.lora import LoraAdapter
from polymoe.nn.moe import Routers
from polymoe.run.checkpoint.origin import matching_base, read_origin
from polymoe.run.checkpoint.saved_model import SavedModel, find_base
from polymoe.store.files import filling, naming_full_disk

# Several short texts, since rounding may tip a token over to another expert, which changes the rest of its text.
_PROBE_SHAPE = 8, 6
_TOLERANCE = 2e-4  # of a token's largest logit


class Probe(NamedTuple):
    tokens: Tensor
    logits: Tensor

    @classmethod
    def of(cls, model: Any) -> "Probe":
        size, rows = model.config.get_text_config().vocab_size, trained_tokens(model)
        tokens = torch.randint(size, _PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
        if rows:
            tokens[:, 1] = torch.tensor(rows * len(tokens))[: len(tokens)]
        return cls(tokens, _logits(model, tokens))

    def require_same(self, model: Any, folder: Path) -> None:
        difference = (_logits(model, self.tokens) - self.logits).abs().amax(dim=-1)
        if (error := (difference / self.logits.abs().amax(dim=-1).clamp(min=1e-12)).median()) > _TOLERANCE:
            raise failed_check(folder, f"its logits differ from the trained model's by {error:.2%}")


@torch.no_grad()
def _logits(model: Any, tokens: Tensor) -> Tensor:
    tasks = torch.zeros(len(tokens), dtype=torch.long)
    with Routers(model).record(tasks) if own_layers(model) else nullcontext():
        logits = model.eval()(input_ids=tokens, use_cache=False, return_dict=True).logits
    return logits.float().nan_to_num(0, 0, 0)


def checksums(model: Any) -> dict[str, int]:
    """A probe reaches only some experts, and these reach all."""
    return {name: zlib.crc32(bytes_of(tensor.float())) for name, tensor in model.state_dict().items()}


def require_same_weights(model: Any, expected: dict[str, int], folder: Path) -> None:
    found = checksums(model)
    if wrong := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise failed_check(folder, f"{wrong[0]} does not load as it was trained ({len(wrong)} such weights in all)")


def failed_check(folder: Path, fault: str) -> UserError:
    return UserError(
        f"{folder}: the export failed its check and was removed: {fault}. If the base or the run's files were "
        "changed after training, restore them."
    )


class Exported(NamedTuple):
    step: int
    obstacle: str | None  # what kept the model from a stock class
    notes: list[str]


def export(run: Path, folder: Path, *, adapter: bool = False, best: bool = False, bf16: bool = False) -> Exported:
    saved, folder = SavedModel.open(run, best), folder.resolve()
    if adapter:
        _require_adapter(saved, run)
    with naming_full_disk(folder), filling(folder) as draft:
        job = _Export(saved, folder, draft, torch.bfloat16 if bf16 else torch.float32)
        check = job.write_adapter() if adapter else job.write_model()
        gc.collect()  # the trained model refers to itself
        check()
        # safetensors writes for the owner alone, and a server may run as another user.
        for weights in draft.glob("*.safetensors"):
            shutil.copymode(draft / "generation_config.json", weights)
    return Exported(saved.checkpoint.step, job.obstacle, job.notes)


def _require_adapter(saved: SavedModel, run: Path) -> None:
    settings, architecture = saved.spec.settings, saved.spec.architecture
    if settings.lora is None:
        raise _no_adapter(f"{run} trained all weights and has no adapter")
    if settings.from_scratch:
        raise _no_adapter(f"the base of {run} is random and saved nowhere")
    if layer_settings(architecture) is not None or saved.moves_correction_bias:
        raise _no_adapter(f"an adapter cannot hold the routers of {run}")
    if settings.config:
        try:
            plain = load_architecture(settings.model_copy(update={"config": {}}))
        except UserError as error:
            raise _no_adapter(f"the base of {run} does not load without the run's model.config") from error
        # Whole configs, since transformers may keep a setting under another name than it was given.
        before, after = architecture_values(plain), architecture_values(architecture)
        for key, old, new in architecture_changes(before, after, all_keys=True):
            if not configs.is_of_training(key.rpartition(".")[2]):
                raise _no_adapter(
                    f"the model.config of {run} changed {key} from {old!r} to {new!r}, which an adapter cannot do"
                )


def _no_adapter(reason: str) -> UserError:
    return UserError(f"--adapter: {reason}. Export it without this flag, as a merged model.")


class _Export:
    """Each `write_` method returns the check of what it wrote, which holds no reference to the trained model."""

    def __init__(self, saved: SavedModel, folder: Path, draft: Path, dtype: torch.dtype) -> None:
        self.saved, self.folder, self.draft, self.dtype = saved, folder, draft, dtype
        self.obstacle: str | None = None
        self.notes: list[str] = []
        config = load_config(saved.folder.config)
        self.settings, self.tokenizer = config.model, saved.spec.tokenizer
        self.end_tokens, self.base = read_origin(saved.folder.model, self.tokenizer)
        self.source = None
        if not self.settings.from_scratch:
            self.source = find_base(str(self.settings.path), config.output, saved.folder)
        if self.base is None and self.source is not None:
            if self.settings.lora is None:
                self.base = matching_base(self.source, self.settings, saved.spec.architecture, saved.folder.model)
            else:  # loading the run checks it
                self.base = Base.read(self.source)
        if self.base is None and not self.settings.from_scratch:
            self.notes.append(f"The base, {self.settings.path}, is gone or changed, so this has only what trained.")

    def write_adapter(self) -> Callable[[], None]:
        module, architecture, source = self.saved.load(torch.float32), self.saved.spec.architecture, self.source
        if len(row_owners(module)) > 1 and getattr(architecture, "tie_word_embeddings", False):
            raise _no_adapter(f"PEFT would tie the trained rows of the head, since the config of {source} says tied")
        for adapter in (part for part in module.modules() if isinstance(part, LoraAdapter)):
            for factor in (adapter.a, adapter.b):
                factor.data = factor.data.to(self.dtype).float()
        # AutoModelForCausalLM may give only the text model of the class that the base names.
        own_class: Any = type(module)
        if type(architecture) is not type(module.config) and architecture.architectures:
            own_class = getattr(transformers, architecture.architectures[0], own_class)
        config = copy.deepcopy(module.config if own_class is type(module) else architecture)
        with torch.device("meta"):
            skeleton = own_class._from_config(config, attn_implementation="eager", experts_implementation="eager")
        probe = Probe.of(module)
        save_adapter(module, self.draft, skeleton, source, self.dtype, to_serve=True)
        self._write_side_files(with_processor=True)
        # The base's model card would tell a hub that this is a whole model, and name another base.
        (self.draft / "README.md").unlink(missing_ok=True)
        if own_class is not type(module):
            self.notes.append(f"Load its base as {own_class.__name__}: AutoModelForCausalLM gives only the text model.")
        if new := sorted(set(self.end_tokens) - self.saved.spec.stop_tokens):
            self.notes.append(
                f"The base does not stop at {', '.join(self.tokenizer.convert_ids_to_tokens(new))}. Generate with the "
                "adapter's own generation_config.json, as docs/export.md shows."
            )
        if row_owners(module):
            self.notes.append("vLLM refuses an adapter with trained token rows. To serve it there, export it merged.")

        def check() -> None:
            base = self._load_stock(own_class, str(source))
            apply_adapter(base, self.draft)
            probe.require_same(base, self.folder)

        return check

    def write_model(self) -> Callable[[], None]:
        module = self.saved.load(torch.float32)
        probe, is_upcycled = Probe.of(module), bool(own_layers(module))
        if self.settings.lora is not None:
            merge_lora(module)
        if is_upcycled:
            try:
                module = to_stock(module)
            except NoStockClass as error:
                self.obstacle = str(error)
        layout, config = (None, None) if is_upcycled else self._like_base(module)
        self._write_side_files(with_processor=config is not None)
        if config is None:
            module.config.architectures = [type(module).__name__]
            config = module.config.to_dict() if self.obstacle else json.loads(module.config.to_json_string())
            configs.disclaim_prediction_layers(config)
        self._make_true(config, module)

        dtypes = self._dtypes(module, layout.wide_weights() if layout else set())
        if self.dtype != torch.float32:  # what rounding changes is no fault, so the probe is taken again after it
            probe.require_same(module, self.folder)
            for name, tensor in module.state_dict().items():
                tensor.copy_(tensor.to(dtypes[name]))
            probe = Probe.of(module)
        expected = checksums(module)
        if self.obstacle is None:
            (layout or Layout.usual(module)).write(self.draft, module, dtypes, self.dtype)
            configs.write_json(self.draft / "config.json", config)
        else:
            for name, weight in module.named_parameters():
                weight.data = weight.data.to(dtypes[name])
            save_own_files(module, self.draft, config)

        def check() -> None:
            written = load(self.draft) if self.obstacle else self._load_stock(AutoModelForCausalLM, str(self.draft))
            require_same_weights(written, expected, self.folder)
            probe.require_same(written, self.folder)

        return check

    def _like_base(self, module: Any) -> tuple[Layout | None, dict[str, Any] | None]:
        """The base's layout and config, unless they cannot be true of the export."""
        if self.base is None:
            return None, None
        config = self.base.config() | self.settings.config
        stored = [name for shard in self.base.shards.values() for name in shard]
        names = StoredNames(module, stored)
        if not (others := [name for name in stored if name not in names.sources]):
            return Layout.like(self.base, names, {}, module), config
        if self.settings.config and StoredNames(build_skeleton(configs.parse(self.base.config())), others).sources:
            reason = "model.config gives the model other parts than its base has"
        elif self.source is None or (tensors := self.base.tensors(self.source, others)) is None:
            reason = f"the base, {self.settings.path}, is gone or changed"
        else:
            return Layout.like(self.base, names, tensors, module), config
        self.notes.append(f"Left out {len(others)} tensors that did not train, such as {others[0]}, because {reason}.")
        if CONFIG_MAPPING[config["model_type"]] is not type(module.config):
            return None, None  # what remains is the text model
        configs.disclaim_prediction_layers(config)
        return Layout.like(self.base, names, {}, module), config

    def _make_true(self, config: dict[str, Any], module: Any) -> None:
        config.pop(WEIGHTS_SETTING, None)  # an export has the usual file or index
        configs.set_dtype(config, str(self.dtype).removeprefix("torch."))
        configs.add_stop_tokens_to_config(config, self.end_tokens, module.config)
        is_tied = module.get_output_embeddings().weight is module.get_input_embeddings().weight
        if not is_tied and configs.says_tied(config):
            configs.set_untied(config)

    def _dtypes(self, module: Any, wide: set[str]) -> dict[str, torch.dtype]:
        """Buffers, such as correction biases, are never rounded."""
        weights = {
            name for name, weight in module.named_parameters(remove_duplicate=False) if weight.is_floating_point()
        }
        rounded = {name for name in weights - wide if not needs_fp32(module, name)}
        return {name: self.dtype if name in rounded else t.dtype for name, t in module.state_dict().items()}

    def _write_side_files(self, with_processor: bool) -> None:
        files = [] if self.base is None else self.base.side_files
        write_side_files(self.draft, files, self.tokenizer, with_processor)
        write_generation_config(self.draft, files, self.saved.folder.model, self.end_tokens)

    def _load_stock(self, model_class: Any, source: str) -> Any:
        try:
            options = build_options(transformers.AutoConfig.from_pretrained(source, trust_remote_code=False))
            return model_class.from_pretrained(source, dtype=torch.float32, experts_implementation="eager", **options)
        except (ValueError, RuntimeError, KeyError, TypeError) as error:
            raise failed_check(self.folder, f"transformers cannot load it ({str(error)[:300]})") from error
