"""JSON files that carry the number of their format."""

import json
import math
from pathlib import Path
from typing import Any

from polymoe.errors import UserError
from polymoe.store.files import write_text
from polymoe.store.ownership import is_versioned

FORMAT = 1


def write_versioned(path: Path, values: dict[str, Any], version: int = FORMAT) -> None:
    write_text(path, to_json({"format": version, **values}, indent=2) + "\n", is_versioned)


def read_versioned(path: Path, fix: str, newest: int = FORMAT) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
        version = int(values["format"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path}: missing or damaged. {fix}") from None
    require_known_format(version, path, newest)
    return values


def require_known_format(version: int, source: object, newest: int = FORMAT) -> None:
    if version > newest:
        raise UserError(f"{source}: has format {version}, and this polymoe reads up to {newest}. Upgrade polymoe.")


def to_json(value: Any, indent: int | None = None) -> str:
    """The result is strict JSON, in which a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, allow_nan=False)
