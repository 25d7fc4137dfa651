"""What the docs say without running it: their configs load, their commands parse, and their keys and links exist."""

import inspect
import json
import re
import shlex
import tomllib
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer
from torch.distributed.run import parse_args as parse_torchrun
from transformers.cli.serve import Serve

from docs.write_config import PAGE, all_keys, keys_of, reference
from polymoe import cli
from polymoe.config import Config, MoeConfig, load_config
from polymoe.config.yaml_text import parse_yaml
from polymoe.nn.moe.options import Options
from polymoe.tune.spec import SearchSpec
from tests.docs.manual import PAGES, ROOT, blocks, commands, inline_code, page, prose

COMMANDS = typer.main.get_command(cli.app).commands
# For the examples that show only a part of a config.
REST = {
    "model": {"path": "a/b", "lora": {}},
    "tasks": {name: {"train": "a.txt"} for name in ("math", "chinese", "support", "plays")},
}
# Found in the source of vLLM 0.36.0, which the tests do not install.
VLLM_OPTIONS = {
    *("--enable-lora", "--lora-modules", "--max-lora-rank", "--enable-mixed-moe-lora-format", "--generation-config"),
}
each_page = pytest.mark.parametrize("name", PAGES)


def test_the_config_reference_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == reference(), "Run `make docs`."


def test_the_reference_gives_the_layers_own_defaults():
    given = {key.name: parse_yaml(key.default.strip("`"), "") for key in keys_of(MoeConfig) if key.default[:1] == "`"}
    own = {field.name: field.default for field in fields(Options)} | {"experts": 8, "top_k": 2}
    assert given == {name: own[name] for name in MoeConfig.model_fields if name in given or own.get(name) is False}


@each_page
def test_configs_load(name):
    for text in blocks(name, "yaml"):
        config = load_config(REST | parse_yaml(text, name))
        assert config.tune is None or SearchSpec.of(config, Path(name), 1).settings.space


def check_polymoe(words):
    """A synopsis is parsed with all its optional parts."""
    if words[0].startswith("--"):
        assert words in (["--help"], ["--version"])
        return
    assert words[0] in COMMANDS
    filled = {"N": "2", "KEY=VALUE": "train.lr=1e-4"}
    bare = [word.strip("[]") if "=" not in word or word.startswith("[") else word for word in words[1:]]
    arguments = [filled.get(word, word) for word in bare if word != "..."]
    given = COMMANDS[words[0]].make_context(words[0], arguments).params
    load_config(REST, given.get("overrides") or ())


def check_command(words):
    match words:
        case [variable, *rest] if re.match(r"[A-Z_]+=", variable):
            check_command(rest)
        case ["polymoe", *rest]:
            check_polymoe(rest)
        case ["torchrun", *rest]:
            launch = parse_torchrun(rest)
            program = [launch.training_script] if launch.module else ["python", launch.training_script]
            check_command([*program, *launch.training_script_args])
        case ["vllm", "serve", _, *arguments]:
            assert {word for word in arguments if word.startswith("--")} <= VLLM_OPTIONS
        case ["transformers", "serve", _, *arguments]:
            flags = {word[2:].replace("-", "_") for word in arguments if word.startswith("--")}
            assert flags <= inspect.signature(Serve).parameters.keys()
        case ["curl", *_, "-d", request]:
            json.loads(request)
        case ["python", "make_data.py"] | ["pip", "install", "transformers[serving]"]:
            pass  # the walk-through's own script, and another package's extra
        case ["make", target, *_]:
            assert f"\n{target}:" in page("Makefile")
        case ["python", "-m", module, *_]:
            assert find_spec(module)
        case ["python", script, *arguments]:
            assert (ROOT / script).is_file()
            flags = {word.partition("=")[0] for word in arguments if word.startswith("--")}
            assert flags <= set(re.findall(r'"(--[\w-]+)"', page(script))), script
        case ["pip", "install", *_, source]:
            offered = tomllib.loads(page("pyproject.toml"))["project"]["optional-dependencies"]
            assert set(re.findall(r"\w+", source.partition("[")[2].partition("]")[0])) <= offered.keys()
        case _:
            raise AssertionError(f"No test checks {shlex.join(words)!r}.")


@each_page
def test_commands_parse(name):
    for words in commands(name):
        check_command(words)
    for code in inline_code(name):
        if mention := re.fullmatch(r"polymoe (\w+)((?: --[\w-]+)*)", code):
            assert set(mention[2].split()) <= flags_of(COMMANDS[mention[1]]), code
        elif re.match(r"(polymoe|torchrun|make|python|pip) ", code):
            check_command(shlex.split(code))


def flags_of(command):
    return {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("--")}


def test_the_reference_has_every_flag():
    documented = {name: set() for name in COMMANDS}
    for code in inline_code("docs/reference/commands.md"):
        if mention := re.match(r"polymoe (\w+)", code):
            documented[mention[1]] |= set(re.findall(r"--[\w-]+", code))
    assert documented == {name: flags_of(command) for name, command in COMMANDS.items()}


def unknown_keys(codes):
    """Of those that start like a key. Variables, files and Ray's modules do too."""
    known = "|".join(re.escape(key.name).replace("NAME", r"[^.]+") for key in all_keys())
    names = [found[1] for code in codes if (found := re.fullmatch(r"'?(\w+(?:\.[\w*]+)+)(?:[=:].*)?", code))]
    files = r".*\.(py|jsonl?|csv|tsv|npz|safetensors)"
    others = rf"{files}|.*\.(\*|NAME)|model\.config\..*|parallel\.(step|sum)|ray\.(tune|train)\.report"
    starts = tuple(f"{section}." for section in Config.model_fields)
    return [name for name in names if name.startswith(starts) and not re.fullmatch(f"{known}|{others}", name)]


@each_page
def test_keys_exist(name):
    assert unknown_keys(inline_code(name)) == []


def anchors(name):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(name), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(name):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(name))):
        file, _, anchor = link.partition("#")
        target = (ROOT / name).parent / file if file else ROOT / name
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_source_points_to_pages_that_exist():
    sources = [path for folder in ("src", "benchmarks", "experiments") for path in ROOT.glob(f"{folder}/**/*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert named <= set(PAGES)


def test_the_architecture_names_files_that_exist():
    paths = [code for code in inline_code("docs/architecture.md") if re.fullmatch(r"[\w/]+(/|\.py|\.txt)", code)]
    assert len(paths) > 50
    assert [path for path in paths if not any((root / path).exists() for root in (ROOT, ROOT / "src/polymoe"))] == []
