"""What the manual shows must keep working: the names, signatures, commands, flags and config keys in public.txt.

Add a line there when the manual gains something, and never remove one. A member or an optional argument that is not
pinned is free to change.
"""

import ast
import inspect
import re
from dataclasses import MISSING, fields
from pathlib import Path

import typer

import polymoe
from docs.write_config import all_keys
from polymoe import cli
from polymoe.balance.methods import Situation
from polymoe.evidence.diagnosis import Comparison, Diagnosis, Prefix, Window
from polymoe.evidence.routing import Routing
from polymoe.monitor.result import Conflict, StepResult
from polymoe.nn.moe.options import Options
from polymoe.run.output.callbacks import RunState

PINNED = set(Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines())

# A user gets these from polymoe, and never makes one.
HANDED_OUT = [
    polymoe.Parallel,
    RunState,
    Situation,
    StepResult,
    Conflict,
    Diagnosis,
    Comparison,
    Prefix,
    Window,
    Routing,
]


def signatures(function):
    """The whole signature, and those that leave off optional arguments at its end.

    They have no annotations, which each version of Python prints in its own way.
    """
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    rest = [parameter for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD]
    named = [parameter for parameter in parameters if parameter not in rest]
    while True:
        yield re.sub(r"<function .*? at 0x\w+>", "<function>", str(inspect.Signature(named + rest)))
        if not named or named.pop().default is inspect.Parameter.empty:
            return


def members(kind):
    """Those that polymoe's own source gives the class or its instances."""
    names = set()
    for base in (base for base in kind.__mro__ if base.__module__.startswith("polymoe.")):
        (definition,) = ast.parse(inspect.getsource(base)).body
        names |= {node.name for node in definition.body if isinstance(node, ast.FunctionDef)}
        statements = [node for node in definition.body if isinstance(node, ast.Assign | ast.AnnAssign)]
        for node in (node for statement in statements for node in ast.walk(statement)):
            names |= {node.id} if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else set()
        for node in ast.walk(definition):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    return {name for name in names if not name.startswith("_") or name == "__getitem__"}


def describe_class(kind):
    for name in members(kind):
        member = getattr(kind, name, None)
        for arguments in signatures(member) if inspect.isfunction(member) else [""]:
            yield f"{kind.__name__}.{name}{arguments}"


def describe_library():
    for name in polymoe.__all__:
        value = getattr(polymoe, name)
        is_made_here = inspect.isfunction(value) or (inspect.isfunction(value.__init__) and value not in HANDED_OUT)
        yield from (f"polymoe.{name}{arguments}" for arguments in (signatures(value) if is_made_here else [""]))
        if inspect.isclass(value) and value not in HANDED_OUT:
            yield from describe_class(value)
    for kind in HANDED_OUT:
        yield from describe_class(kind)
    yield from (f"MoE({field.name}={field.default!r})" for field in fields(Options) if field.default is not MISSING)


def describe_commands():
    main = typer.main.get_command(cli.app)
    for name, command in {"": main, **main.commands}.items():
        start = f"polymoe {name}".split()
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        yield " ".join([*start, *(argument.metavar for argument in command.params if argument not in options)])
        for option in options:
            value = [] if option.is_flag else ["VALUE" if option.default is None else f"VALUE={option.default}"]
            yield " ".join([*start, *option.opts, *value])


def describe_config():
    for key in all_keys():
        is_value = re.fullmatch(r"`[^`]+`|required", key.default)
        yield f"{key.name}: {key.type}{f' = {key.default}' if is_value else ''}".replace("`", "")


def test_what_is_pinned_still_exists():
    assert sorted(PINNED - {*describe_library(), *describe_commands(), *describe_config()}) == []


def test_every_export_command_and_key_is_pinned():
    """The manual shows all of these, so each would be supported for good."""
    assert sorted({*describe_commands(), *describe_config()} - PINNED) == []
    assert {line.partition("(")[0] for line in PINNED} >= {f"polymoe.{name}" for name in polymoe.__all__}


def test_the_package_offers_nothing_besides():
    offered = {name for name in dir(polymoe) if name[0] != "_" and not inspect.ismodule(getattr(polymoe, name))}
    assert offered - {"TYPE_CHECKING", "Any", "import_module"} == set(polymoe.__all__)
