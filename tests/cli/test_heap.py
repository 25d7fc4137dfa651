import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or Path("/dev/nvidiactl").exists(), reason="needs glibc, and no GPU"
)

_SCRIPT = """
import os, sys
from polymoe.cli.heap import restart_without_heap_gaps
{before}
restart_without_heap_gaps()
print(os.environ.get("GLIBC_TUNABLES"), sys.argv[1:], sys.stdin.read())
sys.exit(3)
"""


def run(command, given=None):
    env = {name: value for name, value in os.environ.items() if name not in ("GLIBC_TUNABLES", "_POLYMOE_RESTARTED")}
    env |= {"GLIBC_TUNABLES": given} if given else {}
    return subprocess.run(command, env=env, input="typed", capture_output=True, text=True, timeout=60, check=False)


@pytest.mark.parametrize(
    ("name", "given", "before", "expected"),
    [
        ("polymoe", None, "", "glibc.malloc.tcache_count=0"),
        ("polymoe", "glibc.malloc.tcache_count=7", "", "glibc.malloc.tcache_count=7"),
        ("polymoe", None, "sys.modules['torch'] = sys", None),
        ("polymoe", None, "os.environ.pop('GLIBC_TUNABLES', None)", None),
        ("mine.py", None, "", None),
    ],
)
def test_the_command_starts_again_once_with_its_arguments_input_and_status(tmp_path, name, given, before, expected):
    (script := tmp_path / name).write_text(_SCRIPT.format(before=before))
    done = run([sys.executable, script, "a b"], given)
    assert (done.returncode, done.stdout) == (3, f"{expected} ['a b'] typed\n")


@pytest.mark.parametrize(("subcommand", "starts"), [("train", 2), ("export", 1)])
def test_only_training_starts_again(subcommand, starts):
    done = run([sys.executable, "-X", "importtime", "-m", "polymoe", subcommand, "--help"])
    assert (done.returncode, done.stderr.count(" polymoe.cli.heap\n")) == (0, starts)
