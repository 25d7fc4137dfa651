"""YAML as people expect it: `1e-4` is a number, `no` is a word, and a repeated key is a mistake."""

import re
from typing import Any, ClassVar

import yaml

from polymoe.errors import UserError

MAX_DEPTH = 32
MAX_VALUES = 100_000

# YAML 1.1 reads a task named `no` as false, `010` as 8 and `1e-4` as text. These patterns follow YAML 1.2.
_SCALARS = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }


class _Dumper(yaml.SafeDumper):
    # Quotes exactly the text that the loader would read as something else.
    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_yaml(text: str, name: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_tree(root, name)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{name}{line}: not valid YAML ({error.problem}). Indent with spaces, and quote text with braces or colons."
        ) from None
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, KeyError) as error:  # the last two from a value that does not fit its tag
        raise UserError(f"{name}: not valid YAML ({' '.join(str(error).split())}).") from None
    except RecursionError:
        raise UserError(f"{name}: nested deeper than {MAX_DEPTH} levels, the limit for a config.") from None


def _check_tree(root: yaml.Node, name: str) -> None:
    """Walks aliases as often as they are used, so that the limits hold for the expanded config."""
    pending, visited = [(root, 1)], 0
    while pending:
        node, depth = pending.pop()
        visited += 1
        if depth > MAX_DEPTH or visited > MAX_VALUES:
            raise UserError(f"{name}: past the limit for a config of {MAX_DEPTH} levels and {MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"{name}, line {line}: found braces or brackets as a key. Put the text in quotes.")
                if key.value in seen:
                    raise UserError(f"{name}, line {line}: the key {key.value!r} appears twice. Keep one.")
                seen.add(key.value)
                pending.append((value, depth + 1))
