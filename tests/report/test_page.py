"""One training run's report, in a real browser."""

import re
from itertools import permutations

import numpy as np
import pytest
from selenium.webdriver import Keys

from polymoe.evidence.diagnosis import diagnose
from polymoe.evidence.findings import CLEAR_DIVERGENCE, findings
from polymoe.evidence.history import Group, History
from polymoe.evidence.intervals import CONFLICT, VERDICTS
from polymoe.report import write_report
from tests.monitor.synthetic import simulate
from tests.report.folders import TASKS, bare_folder, moe_groups, training_folder, with_prefix

PAIR = f"{TASKS[0]} and {TASKS[1]}"
BY_CHANCE = "Among so many comparisons, this interval may leave out 0 by chance."
LOOKS = {"conflict": None, "agreement": None, "no clear effect": "unclear", "not enough data": "unknown"}


@pytest.fixture(scope="module")
def report(tmp_path_factory, history):
    return write_report([training_folder(tmp_path_factory.mktemp("page") / "<i>run&amp;", history)])


@pytest.fixture
def page(show, report):
    return show(report)


def cosine_text(source, cell):
    if np.isnan(source.cosine[cell]):
        return "cosine unknown"
    cosine, low, high = (
        f"{round(values[cell], 2) + 0.0:+.2f}".replace("-", "−") for values in (source.cosine, source.low, source.high)
    )
    return f"cosine {cosine} (95% interval {low} to {high})"


def three_digits(value):
    return float(f"{value:.3g}")


def test_names_stay_text(page):
    assert page.texts("h1") == ["<i>run&amp;"]
    assert page.browser.title.startswith("<i>run&amp;")
    assert page.texts("#loss-curves h5") == ["All tasks", *TASKS]
    for figure in ("before-and-after", "norms"):
        assert [row[0] for row in page.rows(figure)] == TASKS
    for figure in ("frequency", "divergence", "conflict-matrix"):
        assert set(TASKS) <= set(page.texts(f"#{figure} svg text"))
    assert page.texts("#entropy-over-time .legend span") == TASKS
    assert "<i>head</i>" in page.texts("#choices option")
    assert page.hover(page.cell("conflict-matrix", 0, 1))[0] == PAIR
    assert page.texts("b, i") == []
    assert len(page.texts("script")) == 2


def test_advice_comes_first_and_every_figure_is_drawn_and_explained(page, diagnosis):
    assert page.texts("h2")[:2] == ["What to do next", "Findings"]
    assert page.texts(".advice .statement")[0] == f"{TASKS[1]} gets worse, with no sign of overfitting."
    assert page.texts(".advice code")[0] == "train.lr=3.3e-05"
    expected = [finding.text for finding in findings(diagnosis) if finding.topic != "too little data"]
    assert page.texts(".findings .text")[3:-1] == expected
    assert page.texts("nav a") == page.texts("h2")[2:]
    assert len(page.figures()) == 15
    assert all(page.each("figure", "!!element.querySelector('figcaption .note').textContent.trim()"))
    assert all(page.each("figure", "!!element.querySelector('[data-cell], polyline, tbody tr')"))


def test_each_finding_says_what_follows_and_links_to_its_figure(page):
    claims = ".advice li, .findings li:not(:has([data-topic=note]))"
    assert all(page.each(claims, "element.querySelector('.follows, .remedy').textContent.trim()"))
    assert set(page.each(claims, "element.querySelector('a.source').hash.slice(1)")) <= page.figures()
    assert {"Targets", "Group"} <= set(page.texts("#words dt"))


@pytest.mark.parametrize("width", [1280, 360])
def test_a_link_lands_on_its_section(show, report, width):
    def is_at_the_top(page, section):
        """Below the menus, which stay in view."""
        bar = page.each("#choices", "element.offsetHeight")[0]
        return abs(page.top(f"#{section}") - bar) <= 2

    page = show(report, width=width, section="conflict")
    assert is_at_the_top(page, "conflict")
    for section in ("load", "routing", "expert-map"):
        page.browser.execute_script("location.hash = arguments[0]", section)
        assert is_at_the_top(page, section)


def test_one_choice_holds_for_the_page(page):
    assert page.each("select", "element.name") == ["Scale", "Pair", "Layer", "Weights", "Window", "Task", "Measure"]
    page.choose("Pair", PAIR)
    page.choose("Layer", "Layer 1")
    page.choose("Weights", "Router")
    page.choose("Layer", "Layer 2")
    assert page.texts("#conflict-by-depth .subject, #expert-map .subject") == [PAIR] * 2
    assert page.texts("#conflict-over-time .legend span")[0] == PAIR
    assert page.texts("#frequency .subject, #divergence .subject") == ["Layer 2. Last 100 steps."] * 2
    on_weights = page.texts(":is(#conflict-matrix, #conflict-over-time, #norms) .subject")
    assert on_weights == ["Router, layer 2: model.layers.3.mlp.gate"] * 3


def test_rows_are_labelled_by_their_layers(page):
    assert page.texts("#load-map svg text.end") == ["layer", "0", "1", "2"]


def test_a_small_divergence_is_pale_even_if_it_is_the_largest(show, tmp_path):
    history, counts_E = History(["a", "b"], moe_groups([2, 2])), np.array([6000, 4000, 8675, 1325])
    history.add_step(np.stack([counts_E, 10_000 - counts_E])[:, None].repeat(2, axis=1))
    page, lightness = show(write_report([bare_folder(tmp_path, [], history)])), {}
    for layer in ("Layer 0", "Layer 1"):
        page.choose("Layer", layer)
        assert page.texts("#divergence .ticks span") == ["0", "0.17", "0.69"]
        fill = page.cell("divergence", 0, 1).value_of_css_property("fill")
        lightness[page.texts("#divergence .value")[0]] = np.mean(list(map(int, re.findall(r"\d+", fill))))
    assert lightness["0.02"] > lightness["0.3"] + 50


def test_an_interval_that_leaves_out_0_without_a_verdict_is_explained(show, tmp_path):
    groups = [Group("e", "experts", 0, 60), Group("l", "layer", 0)]
    history = simulate(np.tile(np.eye(2, 16), (61, 1, 1)), groups, steps=32, examples=8, noise=1, seed=0)
    page = show(write_report([bare_folder(tmp_path, [], history)]))
    experts = diagnose(history)["e"]
    is_lucky = (experts.low[:, 0, 1] > 0.005) | (experts.high[:, 0, 1] < -0.005)
    assert is_lucky.any()
    for tip, lucky in zip(page.tips("expert-map"), is_lucky, strict=True):
        assert tip[3:] == ["no clear effect", *[BY_CHANCE] * int(lucky)]
    assert "one in twenty does so by chance" in " ".join(page.texts("#conflict-matrix .note")[0].split())


def test_the_common_prefix_stands_beside_the_own_tokens(show, tmp_path):
    page = show(write_report([bare_folder(tmp_path, [], history := with_prefix())]))
    diagnosis = diagnose(history)
    own, whole = (cosine_text(each, (0, 1)) for each in (diagnosis.comparisons[0], diagnosis.prefix.whole))
    cells = [text.removeprefix("cosine ").replace("95% interval ", "") for text in (own, whole)]
    tasks = [[task, "54", f"{share:.0%}"] for task, share in zip("ab", diagnosis.prefix.share, strict=True)]
    assert page.rows("common-prefix") == [*tasks, ["a and b", *cells]]


def test_the_policy_forbids_requests(page):
    script = "fetch('data:,').then(() => arguments[0]('allowed'), () => arguments[0]('refused'))"
    assert page.browser.execute_async_script(script) == "refused"
    assert "Content Security Policy" in page.console()[0]


def test_the_conflict_matrix_equals_the_diagnosis(page, diagnosis):
    seen = set()
    for layer, weights, comparison in (
        ("All layers", "All MoE layers together", diagnosis.comparisons[0]),
        ("Layer 2", "Routed experts", diagnosis.of_kind("routed")[2]),
        ("Layer 0", "Input", diagnosis.of_kind("input")[0]),
    ):
        page.choose("Layer", layer)
        page.choose("Weights", weights)
        cells = list(permutations(range(4), 2))
        looks = page.each("#conflict-matrix [data-cell]", "element.getAttribute('class')")
        assert looks == [LOOKS[comparison.verdict[cell]] for cell in cells]
        for cell, tip in zip(cells, page.tips("conflict-matrix"), strict=True):
            assert tip[1:3] == [cosine_text(comparison, cell), comparison.verdict[cell]]
            seen.add(tip[2])
    assert seen == set(VERDICTS)
    fills = {page.cell("conflict-matrix", 0, column).value_of_css_property("fill") for column in (1, 2, 3)}
    assert len(fills) == 3


def test_the_keyboard_reaches_cells_and_points(page):
    page.each("#conflict-matrix svg[tabindex]", "element.focus()")
    assert page.tip()[0] == PAIR
    page.browser.switch_to.active_element.send_keys(Keys.DOWN)  # over the diagonal
    assert page.tip()[0] == f"{TASKS[2]} and {TASKS[1]}"
    page.browser.switch_to.active_element.send_keys(Keys.ESCAPE)
    assert page.tip() == []
    page.find("#loss-curves select").send_keys(Keys.TAB, Keys.TAB, Keys.RIGHT)
    assert page.tip() == [f"{TASKS[0]}: eval loss", "1.667 at step 40"]


def test_frequency_follows_layer_and_window(page, diagnosis):
    name = "model.layers.3.mlp.experts"
    page.choose("Layer", "Layer 2")
    for label, size in (("All steps", None), ("Last 100 steps", 100)):
        page.choose("Window", label)
        routing = diagnosis.routing[size].layers[name]
        shown = [float(tip[1].split("%")[0]) for tip in page.tips("frequency")]
        assert shown == [three_digits(100 * share) for share in routing.frequency.flat]
        assert {f"{entropy:.2f}" for entropy in routing.entropy} <= set(page.texts("#frequency svg text"))


def test_divergence_stands_beside_its_floor(page, diagnosis):
    layers = list(diagnosis.routing[100].layers.values())
    for label, chosen in (("All layers", layers), ("Layer 1", layers[1:2])):
        page.choose("Layer", label)
        means = np.mean([[r.divergence, r.noise_floor, r.wasserstein] for r in chosen], axis=0)
        for (row, column), tip in zip(permutations(range(4), 2), page.tips("divergence"), strict=True):
            shown = [float(part.split()[-1].replace("−", "-")) for part in (*tip[1].split(","), tip[2])]
            assert shown == [three_digits(value) for value in means[:, row, column]]
            assert (tip[3] == "clearly different") == (means[0, row, column] > CLEAR_DIVERGENCE * means[1, row, column])
        assert page.each("#divergence [data-cell].unclear", "element.dataset.cell") == ["0,2", "2,0"]
    page.choose("Measure", "Wasserstein", within="divergence")
    assert float(page.texts("#divergence .value")[0]) == pytest.approx(layers[1].wasserstein[0, 1], rel=0.05)


def test_single_experts_equal_the_diagnosis(page, diagnosis):
    experts = [(single, expert) for single in diagnosis.of_kind("experts") for expert in range(len(single.cosine))]
    counts = [int((single.verdict_codes[expert] == CONFLICT).sum() // 2) for single, expert in experts]
    assert [int(tip[1].split()[1]) for tip in page.tips("expert-map")] == counts * 2  # the second map is of agreements
    page.choose("Pair", PAIR)
    assert [tip[:4] for tip in page.tips("expert-map")] == [
        [f"Expert {e} of {single.name}", PAIR, cosine_text(single, (e, 0, 1)), single.verdict[e, 0, 1]]
        for single, e in experts
    ]
    bounded = [(single, expert) for single, expert in experts if single.low[expert, 0, 1] > -1]
    single, expert = min(bounded, key=lambda place: place[0].high[place[1], 0, 1])
    tasks, where, cosine, interval = page.rows("clearest-experts")[0]
    assert (tasks, where) == (PAIR, f"expert {expert} of {single.name}")
    assert f"cosine {cosine} (95% interval {interval})" == cosine_text(single, (expert, 0, 1))


def test_depth_and_time_equal_the_diagnosis(page, diagnosis):
    routers = diagnosis.of_kind("router")
    page.choose("Pair", PAIR)
    tips = [tip for tip in page.tips("conflict-by-depth", "circle") if tip[0].startswith("Router")]
    assert [tip[1:4] for tip in tips] == [[PAIR, cosine_text(r, (0, 1)), r.verdict[0, 1]] for r in routers]
    page.choose("Pair", "All pairs")
    conflicts = (routers[0].verdict_codes == CONFLICT).sum() // 2
    label = "Router, layer 0: model.layers.1.mlp.gate"
    assert [label, f"conflict in {conflicts} of 6 pairs"] in page.tips("conflict-by-depth", "circle")

    page.choose("Layer", "Layer 0")
    page.choose("Weights", "Router")
    page.choose("Pair", f"{TASKS[0]} and {TASKS[2]}")
    tips = page.tips("conflict-over-time", "circle")
    assert [tip[2] for tip in tips] == [cosine_text(period, (0, 2)) for period in routers[0].periods]
    assert [int(tip[1].split()[-1]) for tip in tips] == [period.last_step for period in routers[0].periods]


def test_norms_and_load_equal_the_diagnosis(page, diagnosis):
    page.choose("Weights", "<i>head</i>")
    head = diagnosis["<i>head</i>"]
    assert [(float(norm), ceiling) for _, norm, ceiling in page.rows("norms")] == [
        (three_digits(norm), f"{ceiling:.2f}") for norm, ceiling in zip(head.norm, head.ceiling, strict=True)
    ]
    loads = np.concatenate([layer.load * len(layer.load) for layer in diagnosis.routing[100].layers.values()])
    tips = page.tips("load-map")
    assert [float(tip[1].split("×")[0]) for tip in tips[:-1]] == [three_digits(load) for load in loads[:-1]]
    assert tips[-1][1] == "idle"
    assert tips[-1][2].endswith("1 idle expert")


def test_losses_can_be_logarithmic(page):
    linear = page.each("#loss-curves polyline", "element.getAttribute('points')")
    page.choose("Scale", "Logarithmic", within="loss-curves")
    assert not set(linear) & set(page.each("#loss-curves polyline", "element.getAttribute('points')"))


def test_figures_shrink_to_a_phone(page):
    assert page.fits()
    page.resize(360)
    page.wait_for("return [...document.querySelectorAll('svg.lines')].every((c) => c.clientWidth < 360)")
    assert page.fits()
