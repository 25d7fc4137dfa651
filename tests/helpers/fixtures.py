"""The projects in tests/fixtures, each with a run that a released version of polymoe wrote."""

import json
import tarfile
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "fixtures"
NAMES = sorted(path.stem for path in _FOLDER.glob("*.json"))


def unpack(name, folder):
    """Returns where the run is, the step at which it stopped, and the history that its version gave it."""
    with tarfile.open(_FOLDER / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((_FOLDER / f"{name}.json").read_text())
