"""Time and memory of `polymoe.train` at ten times the data, steps, tasks and experts, and on a 1 GB task. Linux only.

Each run has a fresh process, which first trains one step on a few records, so that imports are not timed. Memory is
resident memory, which counts the pages of mapped files that were touched, libraries and the token cache among them.
"""

import argparse
import json
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import polymoe
from polymoe.data.demo_corpus import write_demo_corpus

MODEL = {
    "model_type": "olmoe",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_experts_per_tok": 2,
}


class Job(NamedTuple):
    megabytes: float = 0.1  # of each task
    steps: int = 50
    tasks: int = 4
    experts: int = 8


class Case(NamedTuple):
    job: Job
    grows: str | None = None
    again: str | None = None  # what the same command does the second time


CASES = {
    "data": Case(Job(megabytes=5, steps=1, tasks=1), "megabytes", "from the cache"),
    "steps": Case(Job(), "steps", "resuming at the last step"),
    "tasks": Case(Job(), "tasks"),
    "experts": Case(Job(), "experts"),
    "gigabyte": Case(Job(megabytes=1000, steps=1, tasks=1), again="from the cache"),
}


class Cost(NamedTuple):
    seconds: float
    peak: float  # MiB
    added: float  # to what the process held before the run
    mapped: float  # the most resident pages of files


def write_records(path, megabytes, text, record_bytes):
    """Distinct questions and answers, cut from `text` at random."""
    generator, size, number = random.Random(path.name), 0, 0
    with path.open("w", encoding="ascii") as file:
        while size < megabytes * 1e6:
            start, half = generator.randrange(len(text) - 2 * record_bytes), generator.randrange(1, record_bytes - 40)
            question, answer = f"{number}. {text[start : start + half]}", text[start + half : start + 2 * half]
            size += file.write(json.dumps({"question": question, "answer": answer}) + "\n")
            number += 1


def write_job(folder, job, inputs, record_bytes):
    """Returns the config. The monitor, evaluations and checkpoints keep their default intervals."""
    folder.mkdir()
    lines = (inputs / "docs.jsonl").read_text(encoding="utf-8").splitlines()
    text, tasks = " ".join(json.loads(line)["text"] for line in lines), {}
    for number in range(job.tasks):
        write_records(path := folder / f"{number}.jsonl", job.megabytes, text, record_bytes)
        tasks[f"task{number}"] = {"train": path, "prompt": "{question}", "response": "{answer}"}
    return {
        "model": {"config": MODEL | {"num_experts": job.experts}, "tokenizer": inputs / "tokenizer"},
        "tasks": tasks,
        "train": {"steps": job.steps, "tokens_per_step": 1024, "seq_len": 512},
        "eval": {"max_examples": 4},
        "output": folder / "run",
        "cache": folder / "cache",
    }


def mebibytes(pid, key):
    found = re.search(rf"^{key}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    return int(found[1]) / 1024 if found else 0.0


def with_descendants(pid):
    parents = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            parents[int(file.parent.name)] = int(file.read_bytes().rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


def warm_up(config):
    with tempfile.TemporaryDirectory() as folder:
        polymoe.train(config | {"output": f"{folder}/run", "cache": f"{folder}/cache"}, quiet=True)
    Path("/proc/self/clear_refs").write_text("5")  # the kernel's high-water mark starts again
    return multiprocessing.current_process().pid, mebibytes("self", "VmRSS")


def run(config):
    started = time.perf_counter()
    polymoe.train(config, quiet=True)
    return time.perf_counter() - started, mebibytes("self", "VmHWM")


def measure(config, warm_up_config):
    """The peak is the kernel's high-water mark, or the greatest sampled sum with child processes if that is more."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        pid, before = process.submit(warm_up, warm_up_config).result()
        running, sampled, mapped = process.submit(run, config), 0.0, mebibytes(pid, "RssFile")
        while wait([running], timeout=0.25).not_done:
            with suppress(OSError):
                sampled = max(sampled, sum(mebibytes(member, "VmRSS") for member in with_descendants(pid)))
                mapped = max(mapped, mebibytes(pid, "RssFile"))
        seconds, own = running.result()
    peak = max(own, sampled)
    return Cost(seconds, peak, peak - before, mapped)


def show(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def compared(values, digits):
    """Such as "1.2 → 9.6 (8.0×)"."""
    ratio = f" ({values[1] / values[0]:.1f}×)" if len(values) == 2 else ""
    return " → ".join(f"{value:,.{digits}f}" for value in values) + ratio


def report(case, inputs, warm_up_config, record_bytes):
    jobs = [case.job]
    if case.grows:
        jobs.append(case.job._replace(**{case.grows: 10 * getattr(case.job, case.grows)}))
    unit = case.grows or "megabytes"
    label = f"{' → '.join(f'{getattr(job, unit):,}' for job in jobs)} {unit}"
    with tempfile.TemporaryDirectory() as folder:
        configs = [write_job(Path(folder, str(index)), job, inputs, record_bytes) for index, job in enumerate(jobs)]
        for name in [label, f"{label}, {case.again}"] if case.again else [label]:
            seconds, peak, added, mapped = zip(*(measure(config, warm_up_config) for config in configs), strict=True)
            plain = (" → ".join(f"{value:,.0f}" for value in values) for values in (added, mapped))
            show(name, compared(seconds, 2), compared(peak, 0), *plain)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[name for name in CASES if name != "gigabyte"])
    parser.add_argument("--record-bytes", type=int, default=500, help="The mean length of a line; 50 or more.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_demo_corpus(inputs := Path(name))
        warm_up_config = write_job(inputs / "warm-up", Job(0.01, steps=1, tasks=2), inputs, options.record_bytes)
        show("Case", "Seconds", "Peak memory, MiB", "Added by the run, MiB", "Mapped files, MiB")
        show(*["---"] * 5)
        for case in options.cases:
            report(CASES[case], inputs, warm_up_config, options.record_bytes)


if __name__ == "__main__":
    main()
