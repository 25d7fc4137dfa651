"""Pictures of a monitor's history, for TensorBoard and W&B."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import ceil

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import FuncNorm, LinearSegmentedColormap, Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.textpath import text_to_path

from polymoe.evidence.diagnosis import diagnose
from polymoe.evidence.findings import describe
from polymoe.evidence.history import History
from polymoe.evidence.intervals import NO_CLEAR_EFFECT, NOT_ENOUGH_DATA
from polymoe.evidence.routing import WINDOWS, Routing
from polymoe.evidence.sums import Array
from polymoe.evidence.wording import count
from polymoe.report.figures import SCALES, divergence_verdicts

# All lengths are in pixels.
_LINE, _MARGIN, _HEADER, _MIN_WIDTH, _LAYER_WIDTH = 16, 8, 72, 480, 384
_MAX_SIDE = 1000  # of a matrix, past which its cells shrink
_MAX_LABELLED_ROWS = 240  # over all layers, past which rows become too thin for their tasks' names
_MAX_LABEL_CHARS = 20
_GREY = (0.9, 0.9, 0.9, 1)
# The first ships with matplotlib. The others add Chinese, Japanese and Korean. Older versions of matplotlib see only
# the first face in Noto's file, which is JP.
_FAMILIES = ("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei")


def heatmap_images(history: History) -> dict[str, Array]:
    """Returns uint8 [height, width, 3] pictures by tag. One for which there is no data is left out.

    The tags are "routing/frequency" and "routing/task_divergence", over the shortest window, and "monitor/cosine".
    """
    labels = [_printable(f"{number} {_shortened(task)}") for number, task in enumerate(history.tasks)]
    steps, counts_T2E = history.windows.window(WINDOWS[0])
    images, period = {}, f"last {count(steps, 'step')}"
    if layers := history.by_layer(counts_T2E):
        images["routing/frequency"] = _frequency(layers, labels, period)
        if len(labels) > 1:
            images["routing/task_divergence"] = _divergence(list(layers.values()), labels, period)
    if history.evidence.num_steps and history.groups and len(labels) > 1:
        whole = diagnose(history, single_experts=False).comparisons[0]
        # Colours go by the square root, since real tasks' cosines are seldom far from zero.
        norm = FuncNorm((lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)), -1, 1)
        title = f"De-biased cosine on {describe(whole)}, from conflict to agreement"
        images["monitor/cosine"] = _matrix(title, whole.cosine, whole.verdict_codes, "+.2f", labels, "cosine", norm)
    return images


def _divergence(layers: Sequence[Routing], labels: list[str], period: str) -> Array:
    divergence_TT = np.mean([layer.divergence for layer in layers], axis=0)
    verdicts_TT = divergence_verdicts(divergence_TT, np.mean([layer.noise_floor for layer in layers], axis=0))
    norm = PowerNorm(0.5, 0, np.log(2))  # the most there can be, so that a colour means the same in every run
    title = f"Routing divergence in nats, mean over layers, {period}"
    return _matrix(title, divergence_TT, verdicts_TT, ".3f", labels, "distance", norm)


def _frequency(layers: Mapping[str, Routing], labels: list[str], period: str) -> Array:
    multiples = {name: layer.frequency * layer.frequency.shape[1] for name, layer in layers.items()}
    is_labelled = len(layers) * len(labels) <= _MAX_LABELLED_ROWS
    row, left = (_LINE, _width(labels)) if is_labelled else (max(80 // len(labels), 2), 0)
    width = max(_LAYER_WIDTH, *(values_TE.shape[1] for values_TE in multiples.values()))
    across, down = left + width + _MARGIN, _LINE + row * len(labels) + _MARGIN
    per_column = ceil(len(layers) / ceil(len(layers) * down / 1300))
    title = f"Choices of experts (columns) by task (rows) as multiples of an even share, {period}"
    norm = PowerNorm(0.5, 0, max(np.nanmax(values_TE) for values_TE in multiples.values()))
    picture = _Picture(title, across * ceil(len(layers) / per_column), down * per_column, "usage", norm)
    for index, (name, values_TE) in enumerate(multiples.items()):
        x, y = index // per_column * across + left, index % per_column * down + _LINE
        picture.cells(picture.colours(values_TE), x, y, width, row * len(labels))
        picture.text(_printable(name), x, y - _LINE / 2)
        for task, label in enumerate(labels if is_labelled else ()):
            picture.text(label, x - left, y + (task + 0.5) * row)
    return picture.pixels()


def _matrix(
    title: str, values_TT: Array, verdicts_TT: Array, spec: str, labels: list[str], scale: str, norm: Normalize
) -> Array:
    cell, left = 48 if len(labels) <= 12 else max(min(20, _MAX_SIDE // len(labels)), 2), _width(labels)
    side, is_pair_TT = cell * len(labels), ~np.eye(len(labels), dtype=bool)
    picture = _Picture(title, left + side, side + 3 * _LINE, scale, norm)
    is_shown_TT, is_muted_TT = is_pair_TT & (verdicts_TT != NOT_ENOUGH_DATA), verdicts_TT == NO_CLEAR_EFFECT
    colours = picture.colours(np.where(is_muted_TT, np.nan, values_TT))
    picture.cells(np.where(is_shown_TT[..., None], colours, 1), left, _LINE, side, side)
    rows, columns = np.nonzero(is_pair_TT & ~is_shown_TT)
    # NaN parts one stroke from the next.
    xs, ys = columns[:, None] + np.array([0.1, 0.9, np.nan]), rows[:, None] + np.array([0.9, 0.1, np.nan])
    picture.axes.plot(left + xs.ravel() * cell, _LINE + ys.ravel() * cell, color="0.65", linewidth=1)
    for task in range(0, len(labels), ceil((20 if len(labels) <= 100 else 28) / cell)):  # three digits need more room
        picture.text(labels[task], 0, _LINE + (task + 0.5) * cell)
        picture.text(str(task), left + (task + 0.5) * cell, _LINE / 2, "center")
    for row, column in np.argwhere(is_shown_TT) if cell > 40 else ():
        ink = "0.45" if is_muted_TT[row, column] else "black" if colours[row, column, :3].mean() > 0.56 else "white"
        x, y = left + (column + 0.5) * cell, _LINE + (row + 0.5) * cell
        picture.text(format(values_TT[row, column], spec), x, y, "center", ink)
    picture.text("Grey: no clear effect. Struck through: not enough data.", 0, side + 2.5 * _LINE)
    return picture.pixels()


class _Picture:
    """A title and a colour bar, above axes whose units are pixels. Axes for each layer would take seconds to draw."""

    def __init__(self, title: str, width: int, height: int, scale: str, norm: Normalize) -> None:
        title = _printable(title)
        width, height = max(width, _width([title]), _MIN_WIDTH) + 2 * _MARGIN, height + _HEADER + _MARGIN
        figure = Figure((width / 72, height / 72), dpi=72, facecolor="white")
        figure.set_layout_engine("none")
        self._canvas = FigureCanvasAgg(figure)
        self.axes = figure.add_axes((0, 0, 1, 1), xlim=(-_MARGIN, width - _MARGIN), ylim=(height - _HEADER, -_HEADER))
        self.axes.set_axis_off()
        self.text(title, 0, _LINE - _HEADER)
        colour_map = LinearSegmentedColormap.from_list(scale, np.divide(SCALES[scale], 255), N=1025)
        self._scale = ScalarMappable(norm, colour_map.with_extremes(bad=_GREY))
        self.cells(colour_map(np.linspace(0, 1, 256)[None]), _LINE, 2 * _LINE - _HEADER, 256, 12)
        for position in np.linspace(0, 1, 5):
            self.text(f"{norm.inverse(position):.3g}", _LINE + 256 * position, 3.4 * _LINE - _HEADER, "center")

    def colours(self, values: Array) -> Array:
        """NaN is grey. The result has a last dimension of red, green, blue and alpha."""
        return self._scale.to_rgba(np.ma.masked_invalid(values))

    def cells(self, colours: Array, x: float, y: float, width: float, height: float) -> None:
        xs, ys = np.linspace(x, x + width, colours.shape[1] + 1), np.linspace(y, y + height, len(colours) + 1)
        self.axes.pcolormesh(xs, ys, colours, shading="flat")

    def text(self, text: str, x: float, y: float, align: str = "left", ink: str = "black") -> None:
        """A task's name is never read as a formula."""
        self.axes.text(x, y, text, font=_font(), color=ink, ha=align, va="center", parse_math=False, usetex=False)

    def pixels(self) -> Array:
        self._canvas.draw()
        return np.array(self._canvas.buffer_rgba())[..., :3]


def _shortened(name: str) -> str:
    half = _MAX_LABEL_CHARS // 2 - 1
    return name if len(name) <= _MAX_LABEL_CHARS else f"{name[:half]}..{name[-half:]}"


@cache
def _font() -> FontProperties:
    """Each character comes from the first family that has it. matplotlib would warn of one that is not installed."""
    installed = {font.name for font in fontManager.ttflist if font.weight == 400}
    return FontProperties(family=[name for name in _FAMILIES if name in installed], size=12)


def _printable(text: str) -> str:
    """A character that all fonts lack becomes a box, without a warning. A task's number still tells it apart."""
    fonts = [get_font(findfont(FontProperties(family=[name]))) for name in _font().get_family()]
    return "".join(c if any(font.get_char_index(ord(c)) for font in fonts) else "□" for c in " ".join(text.split()))


def _width(texts: Sequence[str]) -> int:
    return ceil(max(text_to_path.get_text_width_height_descent(text, _font(), False)[0] for text in texts)) + _MARGIN
