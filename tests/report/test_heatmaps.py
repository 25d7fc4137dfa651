import matplotlib
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib.font_manager import fontManager

from polymoe.evidence.diagnosis import diagnose
from polymoe.evidence.history import History
from polymoe.report import heatmaps
from polymoe.report.figures import SCALES
from polymoe.report.heatmaps import heatmap_images
from tests.report.folders import TASKS, moe_groups, small_history

FREQUENCY, DIVERGENCE, COSINE = "routing/frequency", "routing/task_divergence", "monitor/cosine"


def area(image, colour):
    return (np.abs(image - colour) < 2).all(axis=-1).sum()


def cosine_colour(cosine):
    position = (1 + np.sign(cosine) * abs(cosine) ** 0.5) / 2
    return np.array([np.interp(position, np.linspace(0, 1, 5), channel) for channel in np.transpose(SCALES["cosine"])])


@pytest.mark.parametrize(
    ("options", "tags"),
    [
        ({}, {FREQUENCY, DIVERGENCE, COSINE}),
        ({"measured": 1, "steps": 1}, {FREQUENCY, DIVERGENCE, COSINE}),
        ({"measured": 0}, {FREQUENCY, DIVERGENCE}),
        ({"tasks": ["two\nlines"]}, {FREQUENCY}),
        ({"tasks": ["$\\frac{$", "数学 🙂\udcff"]}, {FREQUENCY, DIVERGENCE, COSINE}),
        ({"sizes": ()}, {COSINE}),
        ({"measured": 0, "steps": 0}, set()),
    ],
)
def test_there_is_a_picture_for_whatever_has_data(options, tags):
    images = heatmap_images(small_history(**options))
    assert set(images) == tags
    assert all(image.dtype == np.uint8 and image.shape[2:] == (3,) for image in images.values())


@pytest.mark.parametrize("options", [{"seed": seed, "measured": 12} for seed in range(5)] + [{"sizes": ()}])
def test_leaving_out_single_experts_changes_no_other_verdict(options):
    history = small_history(**options)
    quick, expected = (diagnose(history, single_experts).comparisons[0] for single_experts in (False, True))
    np.testing.assert_allclose(quick.cosine, expected.cosine)
    np.testing.assert_array_equal(quick.verdict_codes, expected.verdict_codes)


def test_only_clear_cells_have_colour(history, diagnosis):
    image, whole = heatmap_images(history)[COSINE], diagnosis.comparisons[0]
    assert whole.verdict[0, 1:3].tolist() == ["no clear effect", "agreement"]
    unclear, clear = (area(image, cosine_colour(cosine)) for cosine in whole.cosine[0, 1:3])
    assert unclear < 100  # the legend has every colour
    assert clear > 3000


def test_frequency_shows_where_the_tokens_went():
    history = History(TASKS[:2], moe_groups([4]))
    history.windows.add(np.array([[[0, 0, 0, 9]] * 2, [[9, 0, 0, 0]] * 2]))
    image = heatmap_images(history)[FREQUENCY]
    is_dark = (image == SCALES["usage"][-1]).all(axis=-1)
    rows = is_dark[is_dark.sum(axis=1) > 20]
    assert rows[0].argmax() - rows[-1].argmax() == 3 * rows[0].sum()


def test_the_pictures_of_200_tasks_fit_a_screen():
    history = History([f"task{task}" for task in range(200)], moe_groups([4]))
    history.windows.add(np.random.default_rng(0).poisson(5, (200, 2, 4)))
    assert max(heatmap_images(history)[DIVERGENCE].shape) <= 1200


def test_a_large_model_fits_a_screen():
    history = History([f"task{task}" for task in range(26)], moe_groups([128] * 48))
    history.windows.add(np.random.default_rng(0).poisson(5, (26, 2, 48 * 128)))
    assert max(heatmap_images(history)[FREQUENCY].shape) <= 1600


def test_a_users_matplotlib_settings_change_no_picture(history):
    expected = heatmap_images(history)
    settings = {"text.usetex": True, "figure.facecolor": "black", "figure.autolayout": True, "axes.grid": True}
    with matplotlib.rc_context(settings | {"font.size": 30, "figure.dpi": 300}):
        np.testing.assert_equal(heatmap_images(history), expected)


def write_font(path, family, characters):
    """Each of the characters is a solid square, as wide as the font's size."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in (0, 1000), (1000, 1000), (1000, 0):
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "square"])
    font.setupCharacterMap(dict.fromkeys(map(ord, characters), "square"))
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    font.setupHorizontalMetrics(dict.fromkeys([".notdef", "square"], (1000, 0)))
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupNameTable({"familyName": family, "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["Noto Sans CJK SC", "Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei"])
def test_a_chinese_name_is_drawn_in_an_installed_font_or_else_as_boxes(family, tmp_path, monkeypatch, caplog, request):
    def picture(name):
        heatmaps._font.cache_clear()
        return heatmap_images(small_history(tasks=[name]))[FREQUENCY]

    request.addfinalizer(heatmaps._font.cache_clear)
    monkeypatch.setattr(fontManager, "ttflist", [font for font in fontManager.ttflist if font.name == "DejaVu Sans"])
    boxes = picture("□□")
    np.testing.assert_array_equal(picture("数学"), boxes)

    fontManager.addfont(write_font(tmp_path / "font.ttf", family, "数学"))
    assert area(picture("数学"), 0) > area(boxes, 0) + 200
    np.testing.assert_array_equal(picture("語文"), boxes)
    assert not caplog.records
