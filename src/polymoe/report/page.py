"""Puts the sentences, tables, data, scripts and style into one file."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from polymoe import __version__
from polymoe.errors import UserError
from polymoe.evidence.findings import CLEAR_DIVERGENCE
from polymoe.evidence.intervals import FALSE_DISCOVERY_RATE
from polymoe.evidence.trends import interval
from polymoe.evidence.wording import figure, percent, signed
from polymoe.report.comparison import compare_scores, differences
from polymoe.report.figures import build_payload, clearest_experts, prefix_tables, to_script_text
from polymoe.report.overview import conclude, facts, generated_changes, inspected_losses, loss_changes
from polymoe.report.runs import MAX_POINTS, RunData, read_runs, run_of_monitor
from polymoe.store.files import atomic, make_folder
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_report

if TYPE_CHECKING:
    from polymoe.monitor.monitor import Monitor

    Source = str | Path | Monitor

# They become one script, so each may use what those before it define.
_SCRIPTS = ("unpack", "elements", "choices", "heatmap", "lines", "curves", "gradients", "routing", "main")


def write_report(runs: "Source | Sequence[Source]", output: str | Path | None = None) -> Path:
    """Writes one HTML file that works offline, and returns its path. Several runs are compared side by side.

    A run is a run folder, which may still be in use, or a `Monitor`. By default the file is `report.html` in the
    folder, or `comparison.html` in the first of several.
    """
    sources = runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
    folders = [Path(source) for source in sources if isinstance(source, str | Path)]
    histories = [source.history for source in sources if not isinstance(source, str | Path)]
    output = None if output is None else Path(output)
    if histories and output is None:
        raise UserError("write_report: a monitor has no folder. Give the file's name too.")
    if not sources:
        raise UserError("report: no run was given. Give the 'output' of at least one run.")
    if output is not None and output.is_dir():
        raise UserError(f"{output}: is a folder. Give a file's name, such as {output / 'report.html'}.")
    if output is not None and output.is_file() and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{output}: exists, and is no report. Give a name that ends in .html.")
    loaded = read_runs(folders)
    for number, history in enumerate(histories, start=1):
        loaded.append(run_of_monitor(history, "Monitor" if len(histories) == 1 else f"Monitor {number}"))
    output = output or (RunFolder(folders[0]).report if len(loaded) == 1 else folders[0] / "comparison.html")
    _write(loaded, output)
    return output


def write_run_report(folder: RunFolder) -> RunData:
    """Returns what it read, since the diagnosis of a large model takes seconds."""
    (run,) = read_runs([folder.path])
    _write([run], folder.report)
    return run


def _write(runs: Sequence[RunData], output: Path) -> None:
    page = _render(runs).encode(errors="replace")  # a folder's name need not be valid Unicode
    make_folder(output.parent)
    try:
        with atomic(output, is_report) as draft:
            draft.write_bytes(page)
    except OSError as error:
        raise UserError(f"{output}: cannot be written ({error.strerror}). Choose another output.") from None


def _render(runs: Sequence[RunData]) -> str:
    payload = build_payload(runs)
    texts = [_text(run, data["leftOut"]) for run, data in zip(runs, payload["runs"], strict=True)]
    return render_page(
        "page.html",
        _SCRIPTS,
        payload,
        runs=texts,
        compared=compare_scores({run.name: run.trends for run in runs}) if len(runs) > 1 else [],
        false_discoveries=FALSE_DISCOVERY_RATE,
        differences=differences(runs),
        clear_divergence=CLEAR_DIVERGENCE,
        max_points=MAX_POINTS,
    )


def render_page(template: str, scripts: Sequence[str], payload: Any, **values: Any) -> str:
    script, style = "\n".join(_asset(f"{name}.js") for name in scripts), _asset("style.css")
    environment = Environment(
        loader=FunctionLoader(_asset), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": figure, "percent": percent, "signed": signed, "interval": interval}
    return environment.get_template(template).render(
        payload=to_script_text(payload),
        script=script,
        style=style,
        policy=(
            f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
            "img-src data:; base-uri 'none'; form-action 'none'"
        ),
        version=__version__,
        **values,
    )


def _text(run: RunData, left_out: list[str]) -> dict[str, Any]:
    return {
        "name": run.name,
        "facts": facts(run),
        **conclude(run)._asdict(),
        "losses": loss_changes(run),
        "shares": run.shares,
        "inspected": inspected_losses(run),
        "watched": run.watched,
        "scores": generated_changes(run),
        "prefix": prefix_tables(run.diagnosis) if run.diagnosis else None,
        "clearest": clearest_experts(run.diagnosis) if run.diagnosis else [],
        "left_out": left_out,
    }


def _asset(name: str) -> str:
    return (files("polymoe.report") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
