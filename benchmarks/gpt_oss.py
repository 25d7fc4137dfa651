"""LoRA on a checkpoint with gpt-oss-20b's shapes, files and MXFP4 format, and random values.

`train` takes default steps of 1,024 tokens, and `export` then writes that run's adapter and its merge in bf16. `peer`
takes the same steps on cuts of the model, beside transformers + PEFT, which must widen the experts. Each turn is a
fresh process. The folder needs 15 GB, and 42 GB more for `export`.
"""

import argparse
import json
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from peer import GRANITE, fastest_setting
from timing import describe_machine, machine_rate, peak_gib
from transformers import AutoTokenizer, GptOssConfig
from whole_model import (
    Watch,
    in_fresh_process,
    peft_trial,
    print_table,
    run_peft,
    run_polymoe,
    step_flops,
    tokens_of_steps,
    write_config,
)

import polymoe
from polymoe.config import load_config
from polymoe.models.formats.weight_files import write_weights
from polymoe.models.internals import build_skeleton
from polymoe.run.export import export
from polymoe.run.model_spec import ModelSpec

LAYERS, EXPERTS, CUTS = 24, 32, (1, 2)
WIDE = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def write_side_files(folder, layers, experts=EXPERTS):
    """The class's defaults are gpt-oss-120b's sizes. Granite's tokenizer stands in for the real one."""
    config = GptOssConfig(num_hidden_layers=layers, num_local_experts=experts, router_aux_loss_coef=0.9)
    config.architectures = ["GptOssForCausalLM"]
    values = config.to_diff_dict() | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": WIDE}}
    AutoTokenizer.from_pretrained(GRANITE).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(values), encoding="utf-8")
    return config


def write_checkpoint(folder, layers):
    shapes = {}
    for name, weight in build_skeleton(write_side_files(folder, layers)).state_dict().items():
        if weight.ndim == 3:
            experts, size_in, size_out = weight.shape
            blocks = weight.new_empty(experts, size_out, size_in // 32, 16, dtype=torch.uint8)
            shapes |= {f"{name}_blocks": blocks, f"{name}_scales": blocks[..., 0].clone()}
        else:
            shapes[name] = weight.bfloat16()

    def values(name):
        """A large embedding keeps tokens apart through all layers, or a few experts would get all of them."""
        out = torch.empty_like(shapes[name], device="cpu")
        if name.endswith("_blocks"):
            out.view(torch.int64).random_(-(2**63), None)
            return out
        if name.endswith("_scales"):
            return out.random_(118, 121)
        return out.fill_(1) if "norm" in name else out.normal_(std=8 if "embed" in name else 0.02)

    torch.manual_seed(0)
    files = split_torch_state_dict_into_shards(shapes).filename_to_tensors
    write_weights(folder, {file: {name: shapes[name] for name in names} for file, names in files.items()}, values)


class WatchExperts(Watch):
    """Experts that no token chose would be neither read nor resident."""

    def on_end(self, run, summary):
        super().on_end(run, summary)
        factors = [weight for name, weight in run.model.named_parameters() if name.endswith("lora.down_proj.b")]
        self.used = float(torch.cat([factor.flatten(1).any(dim=1) for factor in factors]).float().mean())


def train(values):
    start = time.perf_counter()
    polymoe.train(load_config(values), callbacks=[watch := WatchExperts()], quiet=True)
    return watch.result, watch.used, time.perf_counter() - start


def timed_export(run, folder, **options):
    start = time.perf_counter()
    notes = export(run, folder, **options).notes
    size = sum(path.stat().st_size for path in folder.iterdir())
    return time.perf_counter() - start, peak_gib(), size, notes


def measure_whole(folder, options):
    in_fresh_process(partial(write_checkpoint, model := folder / "whole", LAYERS))
    values = write_config(str(model), options.steps + 1, folder) | {"output": folder / "run"}
    spec, rate = ModelSpec.read(load_config(values).model, 0), machine_rate()
    result, used, seconds = in_fresh_process(partial(train, values))
    bound = step_flops(spec) / (rate := max(rate, machine_rate())).flops
    size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    print(f"The checkpoint has {size / 2**30:.2f} GiB. The machine's rate is {rate}, and the step bound {bound:.2f} s.")
    print(f"The run took {seconds:.0f} s in all, and reached {used:.1%} of the experts.\n")
    print_table({"polymoe train": [result]}, None, bound)
    for flag in ("adapter", "bf16") if "export" in options.parts else ():
        work = partial(timed_export, folder / "run", folder / "export", **{flag: True})
        seconds, peak, size, notes = in_fresh_process(work)
        print(f"\nexport --{flag}: {size / 2**30:.2f} GiB in {seconds:.0f} s, with a peak of {peak:.2f} GiB.", *notes)
        shutil.rmtree(folder / "export")


def compare_cuts(folder, options):
    setting = None
    for layers in CUTS:
        in_fresh_process(partial(write_checkpoint, model := folder / f"cut-{layers}", layers))
        values = write_config(name := str(model), options.steps + 1, folder)
        spec = ModelSpec.read((config := load_config(values)).model, config.train.seed)
        steps = tokens_of_steps(config, spec)
        setting = setting or fastest_setting(partial(peft_trial, name, steps[0]))
        peer, ours = f"transformers + PEFT, {setting.backend}", partial(run_polymoe, values)
        rate = machine_rate()
        first, theirs, second = map(in_fresh_process, (ours, partial(run_peft, name, setting, steps), ours))
        print(f"\nWith {layers} of the {LAYERS} layers:\n")
        bound = step_flops(spec) / max(rate, machine_rate()).flops
        print_table({"polymoe train": [first, second], peer: [theirs]}, peer, bound)
        shutil.rmtree(model)


def main():
    parser, parts = argparse.ArgumentParser(description=__doc__), ["train", "export", "peer"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--folder", help="where the temporary files go")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each process")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(describe_machine())
    for measure, is_wanted in ((measure_whole, options.parts != ["peer"]), (compare_cuts, "peer" in options.parts)):
        if is_wanted:
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                measure(Path(folder), options)


if __name__ == "__main__":
    main()
