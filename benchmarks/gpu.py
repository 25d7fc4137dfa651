"""Runs the CUDA tests and benchmarks, without the network, and writes their tables to one Markdown file.

Each part has a process of its own, so that one that fails or runs out of time costs only its own rows.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("tests", "G1", "G2", "G3", "step")
TESTS_SHARE = 0.4  # of the time, at most
MAX_WORKERS = 8


def test_command():
    """Most of the tests' time is compilation, which spreads over the cores."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if re.search("cuda|triton", path.read_text())]
    workers = min((os.cpu_count() or 1) // 2, MAX_WORKERS) if find_spec("xdist") else 1
    spread = ["-n", str(workers)] if workers > 1 else []
    return ["-m", "pytest", "-q", "--tb=short", "-k", "cuda or triton", *spread, *map(str, files)]


def run(arguments, seconds):
    """Returns whether it succeeded, and the lines that it printed."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    if not torch.cuda.is_available():
        environment["TRITON_INTERPRET"] = "1"
    try:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, timeout=max(seconds, 1)
        )
    except subprocess.TimeoutExpired as late:
        return False, [*(late.stdout or b"").decode().splitlines(), "", "Out of time."]
    return done.returncode == 0, done.stdout.decode().splitlines()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu.md")
    parser.add_argument("--seconds", type=float, default=465, help="for everything")
    parser.add_argument("--tiny", action="store_true", help="only try the scripts, which a CPU can do")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    if not (torch.cuda.is_available() or options.tiny):
        parser.error("found no GPU. With --tiny, the scripts run on a CPU")

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "A CPU, under Triton's interpreter"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    report = [f"# {device}", "", f"{versions}. {'Tiny sizes: the figures mean nothing.' if options.tiny else 'bf16.'}"]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    deadline, failed = time.monotonic() + options.seconds, []
    for part in options.parts:
        start = time.monotonic()
        if part == "tests":
            passed, lines = run(test_command(), min(TESTS_SHARE * options.seconds, deadline - start))
            lines = lines[-1:] if passed else ["```", *lines, "```"]
        else:
            script = ["benchmarks/gpu_step.py"] if part == "step" else ["benchmarks/gpu_layer.py", part]
            passed, lines = run([*script, *["--tiny"] * options.tiny], deadline - start)
        failed += [] if passed else [part]
        section = ["", f"## {part}: {'done' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s", "", *lines]
        print(*section, sep="\n", flush=True)
        report += section
        options.out.write_text("\n".join(report) + "\n", encoding="utf-8")
    print(f"\nWrote {options.out}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
