import subprocess
import sys

import polymoe


def modules_after(code):
    script = f"import atexit, sys\natexit.register(lambda: print(*sys.modules, file=sys.stderr))\n{code}"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def test_help_loads_no_torch():
    modules = modules_after("from polymoe.cli import main; sys.argv = ['polymoe', '--help']; main()")
    assert "typer" in modules
    assert "torch" not in modules


def test_the_kernel_runs_without_transformers_or_triton():
    call = "polymoe.experts(t.ones(1, 2), t.ones(1, 2, 2), t.ones(1, 2, 1), t.tensor([[0]]), t.ones(1, 1))"
    modules = modules_after(f"import polymoe, polymoe.nn.block, torch as t; {call}")
    assert "polymoe.kernels.cpu" in modules
    assert not modules & {"transformers", "triton", "torch._dynamo"}


def test_the_monitor_needs_no_transformers_and_the_report_no_torch():
    assert not modules_after("import polymoe; polymoe.Monitor") & {"transformers", "triton", "torch._dynamo"}
    assert "torch" not in modules_after("import polymoe; polymoe.write_report")


def test_evaluate_needs_no_transformers():
    call = "import polymoe; assert polymoe.evaluate(list, [1], lambda *_: {'a': 1})"
    assert not modules_after(call) & {"transformers", "datasets", "triton"}


def test_every_public_name_resolves():
    assert [getattr(polymoe, name).__name__ for name in polymoe.__all__] == polymoe.__all__
