"""Runs the CUDA tests and benchmarks, without the network, and writes their tables to one Markdown file.

Each part has a process of its own, so that one that fails or runs out of time costs only its own rows.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
# Any of these marks a test file that uses a GPU. Other files may need packages that a GPU machine lacks.
TESTED = r"cuda\.is_available|needs_cuda|needs_triton|BACKENDS|OWN_BACKWARD|on_devices"
# A fault in a kernel ruins its process, so the backends that `auto` does not take come second, in their own.
SELECTIONS = ("(cuda or triton) and not (grouped_mm or loop)", "cuda and (grouped_mm or loop)")
JOBS = ("transformers", "pydantic", "datasets")
PARTS = {  # with the packages that each needs
    "tests": ("pytest", "hypothesis", "torchjd", *JOBS),
    "demo": (*JOBS, "typer"),
    **dict.fromkeys(("G1", "G2", "G3"), ("transformers", "peft")),
    "step": ("transformers",),
    "lora": (*JOBS, "peft"),
}
LIBRARIES = ("torch", "triton", "transformers", "peft")
PART_SHARE = 0.5  # of the time, at most
MAX_WORKERS = 12


def test_commands():
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(TESTED, path.read_text())]
    # Most of the tests' time is compilation, which spreads over the cores.
    workers = min((os.cpu_count() or 1) * 3 // 4, MAX_WORKERS) if find_spec("xdist") else 1
    spread = ["-n", str(workers), "--dist", "worksteal"] if workers > 1 else []
    # pytest-benchmark warns beside xdist, and the tests make an error of that.
    options = ["-q", "--tb=short", "-rfEs", "--continue-on-collection-errors", "-p", "no:benchmark", *spread]
    return [["-m", "pytest", *options, "-k", selection, *map(str, files)] for selection in SELECTIONS]


def run(arguments, deadline):
    """Returns whether it succeeded, and its output and errors as texts."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    if not torch.cuda.is_available():
        environment["TRITON_INTERPRET"] = "1"
    seconds = max(deadline - time.monotonic(), 1)
    try:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, timeout=seconds
        )
        passed, streams = done.returncode == 0, (done.stdout, done.stderr)
    except subprocess.TimeoutExpired as late:
        passed, streams = False, (late.stdout or b"", (late.stderr or b"") + b"\nOut of time.")
    return passed, *(stream.decode(errors="replace").strip() for stream in streams)


def quoted(text):
    return f"```\n{text}\n```" if text else ""


def run_part(part, tiny, deadline):
    """Yields whether each of its processes succeeded, and the paragraphs for the report."""
    if part == "tests":
        for command, selection in zip(test_commands(), SELECTIONS, strict=True):
            passed, output, errors = run(command, deadline)
            yield passed, [f"`{selection}`:", quoted(output), quoted(errors)]
    elif part == "demo":
        with tempfile.TemporaryDirectory() as folder:
            command = ["-m", "polymoe", "demo", "--output", folder, *["train.steps=2"] * tiny]
            passed, output, errors = run(command, deadline)
        yield passed, [quoted(output), quoted(errors)]
    else:
        script = [f"benchmarks/gpu_{part}.py"] if part in ("step", "lora") else ["benchmarks/gpu_layer.py", part]
        passed, output, errors = run([*script, *["--tiny"] * tiny], deadline)
        yield passed, [output, quoted(errors)]
        if not passed and part not in ("step", "lora"):  # the backends take turns, so a fault in one loses all rows
            passed, output, errors = run([*script, *["--tiny"] * tiny, "--backends", "grouped_mm", "loop"], deadline)
            yield passed, ["Again without Triton:", output, quoted(errors)]


def outcome_of(part, tiny, deadline):
    """Returns "done" or what went wrong, and the paragraphs for the report."""
    if missing := [name for name in PARTS[part] if find_spec(name) is None]:
        return f"NOT RUN, since it needs {', '.join(missing)}", []
    if time.monotonic() >= deadline:
        return "NOT RUN, since the time was up", []
    results = list(run_part(part, tiny, deadline))
    outcome = "done" if all(passed for passed, _ in results) else "FAILED"
    return outcome, [text for _, texts in results for text in texts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu.md")
    parser.add_argument("--seconds", type=float, default=1800, help="for everything")
    parser.add_argument("--tiny", action="store_true", help="only try the scripts, which a CPU can do")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    if not (torch.cuda.is_available() or options.tiny):
        parser.error("found no GPU, so no part can run. With --tiny, the scripts run on a CPU")

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "A CPU, under Triton's interpreter"
    versions = ", ".join(f"{name} {found.version}" for name in LIBRARIES for found in distributions(name=name))
    report = [f"# {device}", "", f"{versions}.{' Tiny sizes: the figures mean nothing.' * options.tiny}"]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic() + options.seconds, {}
    share = max(PART_SHARE, 1 / len(options.parts))
    for part in options.parts:
        start = time.monotonic()
        outcomes[part], texts = outcome_of(part, options.tiny, min(start + share * options.seconds, deadline))
        title = f"## {part}: {outcomes[part]} ({time.monotonic() - start:.0f} s)"
        section = [f"\n{text}" for text in (title, *texts) if text]
        print(*section, sep="\n", flush=True)
        report += section
        options.out.write_text("\n".join(report) + "\n", encoding="utf-8")
    print(f"\nWrote {options.out}")
    sys.exit("\n".join(f"{part}: {outcome}" for part, outcome in outcomes.items() if outcome != "done") or 0)


if __name__ == "__main__":
    main()
