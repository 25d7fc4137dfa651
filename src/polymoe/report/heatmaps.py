"""Pictures of a monitor's history, for TensorBoard and W&B."""

from collections.abc import Sequence
from functools import cache
from math import ceil

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from polymoe.evidence.diagnosis import diagnose
from polymoe.evidence.findings import count, describe
from polymoe.evidence.history import History
from polymoe.evidence.intervals import NO_CLEAR_EFFECT, NOT_ENOUGH_DATA
from polymoe.evidence.routing import WINDOWS, Routing
from polymoe.evidence.sums import Array
from polymoe.report.colours import cosine_position, shade
from polymoe.report.figures import divergence_verdicts

_LINE, _MARGIN, _MAX_LABEL, _MIN_WIDTH = 16, 8, 20, 440
# Up to this many rows, over all layers, each is tall enough for its task's name.
_MAX_LABELLED_ROWS = 240
# The side of a matrix in pixels, past which its cells shrink. A picture takes some 40 bytes a pixel on its way out.
_MAX_SIDE = 1000
_INK, _GREY = (30, 30, 30), (228, 228, 228)
# Pillow's own font has little beyond ASCII. Where none of these is installed, a task's number still tells it apart.
_WIDE_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "DejaVuSans.ttf")


def heatmap_images(history: History) -> dict[str, Array]:
    """uint8 [height, width, 3] pictures by tag. One for which there is no data is left out.

    The tags are "routing/frequency" and "routing/task_divergence", over the shortest window, and "monitor/cosine".
    """
    labels = [f"{number} {_shortened(task)}" for number, task in enumerate(history.tasks)]
    steps, counts_T2E = history.windows.window(WINDOWS[0])
    images, period = {}, f"last {count(steps, 'step')}"
    if layers := history.by_layer(counts_T2E):
        images["routing/frequency"] = _frequency(layers, labels, period)
        if len(labels) > 1:
            images["routing/task_divergence"] = _divergence(list(layers.values()), labels, period)
    if history.evidence.num_steps and history.groups and len(labels) > 1:
        whole = diagnose(history, single_experts=False).comparisons[0]
        title, cosine_TT, verdicts_TT = f"De-biased cosine on {describe(whole)}", whole.cosine, whole.verdict_codes
        colours = shade("cosine", cosine_position(cosine_TT))
        legend = _legend("cosine", "-1 conflict", "+1 agreement")
        images["monitor/cosine"] = _matrix(title, cosine_TT, "+.2f", colours, verdicts_TT, labels, legend)
    return {tag: np.array(image) for tag, image in images.items()}


def _divergence(layers: Sequence[Routing], labels: list[str], period: str) -> Image.Image:
    divergence_TT = np.mean([layer.divergence for layer in layers], axis=0)
    verdicts_TT = divergence_verdicts(divergence_TT, np.mean([layer.noise_floor for layer in layers], axis=0))
    top = np.nan_to_num(divergence_TT).max() or 1.0
    title, legend = f"Routing divergence, mean over layers, {period}", _legend("distance", "0", f"{top:.2g} nats")
    return _matrix(title, divergence_TT, ".3f", shade("distance", divergence_TT / top), verdicts_TT, labels, legend)


def _frequency(layers: dict[str, Routing], labels: list[str], period: str) -> Image.Image:
    multiples = {name: layer.frequency * layer.frequency.shape[1] for name, layer in layers.items()}
    top = max(np.nanmax(values_TE) for values_TE in multiples.values())
    is_labelled = len(layers) * len(labels) <= _MAX_LABELLED_ROWS
    row = _LINE if is_labelled else max(80 // len(labels), 2)
    left = _width(labels) + _MARGIN if is_labelled else 0
    blocks = []
    for name, values_TE in multiples.items():
        colours = np.where(np.isnan(values_TE)[..., None], _GREY, shade("usage", np.sqrt(values_TE / top)))
        size = values_TE.shape[1] * max(384 // values_TE.shape[1], 1), row * len(labels)
        block = Image.new("RGB", (left + size[0], _LINE + size[1]), "white")
        block.paste(Image.fromarray(colours.astype(np.uint8)).resize(size, Image.Resampling.NEAREST), (left, _LINE))
        draw = ImageDraw.Draw(block)
        _write(draw, (left, _LINE / 2), name, "lm")
        for task, label in enumerate(labels if is_labelled else ()):
            _write(draw, (0, _LINE + (task + 0.5) * row), label, "lm")
        blocks.append(block)
    columns = min(ceil(len(blocks) * blocks[0].height / 1200), len(blocks))
    title = _caption(f"Choices of experts (columns) by task (rows), {period}")
    legend = _legend("usage", "0", f"{top:.1f} times an even share, by square root")
    return _grid([_grid([title, legend], 1), _grid(blocks, columns)], 1)


def _matrix(
    title: str, values_TT: Array, spec: str, colours: Array, verdicts_TT: Array, labels: list[str], legend: Image.Image
) -> Image.Image:
    cell, left = 48 if len(labels) <= 12 else max(min(20, _MAX_SIDE // len(labels)), 2), _width(labels) + _MARGIN
    image = Image.new("RGB", (left + cell * len(labels), _LINE + cell * len(labels)), "white")
    draw = ImageDraw.Draw(image)
    for task in range(0, len(labels), ceil(20 / cell)):
        _write(draw, (0, _LINE + (task + 0.5) * cell), labels[task], "lm")
        _write(draw, (left + (task + 0.5) * cell, _LINE / 2), str(task), "mm")
    for row, column in zip(*np.nonzero(~np.eye(len(labels), dtype=bool)), strict=True):
        x, y, verdict = left + column * cell, _LINE + row * cell, verdicts_TT[row, column]
        box = (x, y, x + cell - 2, y + cell - 2)
        if verdict == NOT_ENOUGH_DATA:
            draw.rectangle(box, outline=_GREY)
            draw.line((box[0], box[3], box[2], box[1]), fill=(170, 170, 170))
            continue
        is_muted, colour = verdict == NO_CLEAR_EFFECT, tuple(colours[row, column].tolist())
        draw.rectangle(box, fill=_GREY if is_muted else colour)
        if cell > 40:
            ink = (120, 120, 120) if is_muted else _INK if sum(colour) > 430 else (255, 255, 255)
            _write(draw, (x + cell / 2, y + cell / 2), format(values_TT[row, column], spec), "mm", ink)
    key = _caption("Grey: no clear effect. Struck through: not enough data.")
    return _grid([_caption(title), image, legend, key], 1)


def _legend(scale: str, low: str, high: str) -> Image.Image:
    left, length = _width([low]) + _MARGIN, 160
    image = Image.new("RGB", (_MIN_WIDTH, _LINE), "white")
    image.paste(Image.fromarray(shade(scale, np.tile(np.linspace(0, 1, length), (_LINE - 4, 1)))), (left, 2))
    for x, text in ((0, low), (left + length + _MARGIN, high)):
        _write(ImageDraw.Draw(image), (x, _LINE / 2), text, "lm")
    return image


def _caption(text: str) -> Image.Image:
    image = Image.new("RGB", (_width([text]), _LINE), "white")
    _write(ImageDraw.Draw(image), (0, _LINE / 2), text, "lm")
    return image


def _grid(images: Sequence[Image.Image], columns: int) -> Image.Image:
    """Fills each column from the top."""
    width, per_column = max(image.width for image in images) + _MARGIN, ceil(len(images) / columns)
    stacks = [images[start : start + per_column] for start in range(0, len(images), per_column)]
    height = max(sum(image.height + _MARGIN for image in stack) for stack in stacks)
    sheet = Image.new("RGB", (width * len(stacks) + _MARGIN, height + _MARGIN), "white")
    for column, stack in enumerate(stacks):
        y = _MARGIN
        for image in stack:
            sheet.paste(image, (_MARGIN + column * width, y))
            y += image.height + _MARGIN
    return sheet


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_LABEL else f"{name[: _MAX_LABEL // 2 - 1]}..{name[1 - _MAX_LABEL // 2 :]}"


def _write(
    draw: ImageDraw.ImageDraw, place: tuple[float, float], text: str, anchor: str, ink: tuple[int, ...] = _INK
) -> None:
    draw.text(place, " ".join(text.split()), fill=ink, font=_font(text.isascii()), anchor=anchor)


def _width(texts: Sequence[str]) -> int:
    return ceil(max(_font(text.isascii()).getlength(text) for text in texts))


@cache
def _font(is_ascii: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in () if is_ascii else _WIDE_FONTS:
        try:
            return ImageFont.truetype(name, 13)
        except OSError:
            continue
    return ImageFont.load_default(13)
