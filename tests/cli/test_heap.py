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


@pytest.mark.parametrize(
    ("given", "before", "expected"),
    [
        (None, "", "glibc.malloc.tcache_count=0"),
        ("glibc.malloc.tcache_count=7", "", "glibc.malloc.tcache_count=7"),
        (None, "sys.modules['torch'] = sys", None),
        (None, "os.environ.pop('GLIBC_TUNABLES', None)", None),
    ],
)
def test_a_fresh_process_starts_again_once_with_its_arguments_input_and_status(given, before, expected):
    env = {name: value for name, value in os.environ.items() if name not in ("GLIBC_TUNABLES", "_POLYMOE_RESTARTED")}
    env |= {"GLIBC_TUNABLES": given} if given else {}
    command = [sys.executable, "-c", _SCRIPT.format(before=before), "a b"]
    done = subprocess.run(command, env=env, input="typed", capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout) == (3, f"{expected} ['a b'] typed\n")
