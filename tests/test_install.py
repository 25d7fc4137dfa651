"""polymoe as a user installs it: outside the checkout, with no extras and no compiler."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from polymoe.errors import EXTRAS
from tests.kernels.instruction_sets import can_run

ROOT = Path(__file__).parent.parent
# Prints the modules that do not import, each with the package that it lacks.
IMPORT_ALL = """
import importlib, json, pathlib, polymoe
root, lacking = pathlib.Path(polymoe.__file__).parent, {}
for path in root.rglob("*.py"):
    name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
    try:
        name.endswith("__main__") or importlib.import_module(name)
    except ModuleNotFoundError as error:
        lacking[name] = error.name
print(json.dumps(lacking))
"""


class Environment:
    """A new virtual environment. Its PATH has nothing else but git."""

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.folder = folder
        (folder / "bin/git").symlink_to(shutil.which("git"))

    def run(self, *command, cwd=None, status=0):
        unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "CC", "CXX")  # without bytecode, each command compiles torch
        variables = {name: value for name, value in os.environ.items() if name not in unset}
        # Otherwise pip may download a build of torch that differs from the one that the other tests use.
        variables |= {"PATH": str(self.folder / "bin"), "PIP_CONSTRAINT": (ROOT / "constraints.txt").as_uri()}
        result = subprocess.run(command, cwd=cwd or self.folder, env=variables, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The git URL gives the last commit, and the wheel the working tree."""
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    environment = Environment(tmp_path_factory.mktemp("environment"))
    environment.run("pip", "install", "--no-compile", source)
    yield environment
    shutil.rmtree(environment.folder)


def test_a_missing_extra_asks_for_what_the_package_declares():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert {name: needs for name, needs in project["optional-dependencies"].items() if name != "dev"} == EXTRAS


@pytest.mark.slow
def test_the_wheel_has_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "src/polymoe").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT / "src").as_posix() for path in files}  # with the kernels that make built
    assert {"polymoe/py.typed", "polymoe/report/assets/page.html"} <= packed


@pytest.mark.slow
def test_only_search_and_triton_need_more_than_the_dependencies(installed):
    lacking = json.loads(installed.run("python", "-c", IMPORT_ALL).stdout)
    may_lack = {"polymoe.tune.": {"optuna", "ray", "sqlalchemy"}, "polymoe.kernels.triton_backend.": {"triton"}}
    assert lacking["polymoe.tune.study"] == "optuna"
    for module, package in lacking.items():
        assert any(module.startswith(prefix) and package in packages for prefix, packages in may_lack.items()), module


@pytest.mark.slow
def test_the_demo_runs_and_a_search_names_an_install_command_that_works(installed, tmp_path):
    result = installed.run("polymoe", "demo", cwd=tmp_path)
    assert (result.stderr, "The report is" in result.stdout) == ("", True)
    assert ("the compiled kernel" in result.stdout) == can_run("avx2")
    tasks = json.loads((tmp_path / "runs/demo/summary.json").read_text())["tasks"]
    assert [task["after"] < 0.75 * task["before"] for task in tasks.values()] == [True] * 4
    assert (tmp_path / "runs/demo/report.html").exists()

    search = ["polymoe", "tune", "runs/demo/inputs/demo.yaml", "train.steps=2", f"output={tmp_path / 'search'}"]
    search += ["tune={trials: 1, space: {train.lr: {low: 1e-4, high: 1e-2}}}"]
    refusal = installed.run(*search, cwd=tmp_path, status=2).stderr
    installed.run(*shlex.split(refusal.partition("run: ")[2]))
    installed.run(*search, cwd=tmp_path)
    assert (tmp_path / "search/best.yaml").exists()
