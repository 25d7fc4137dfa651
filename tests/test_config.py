import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymoe import UserError
from polymoe.config import dump_yaml, load_config
from polymoe.config.yaml_text import parse_yaml

BASE = "model: {path: org/name}\ntasks:\n  a: {train: data/a.txt}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "c.yaml", overrides)

    return load


def test_paths_are_relative_to_the_file_and_hub_names_stay(load, tmp_path):
    config = load(BASE, "output=../runs/x")
    assert config.tasks["a"].train == tmp_path / "data/a.txt"
    assert config.output == tmp_path.parent / "runs/x"
    assert config.model.path == "org/name"
    (tmp_path / "org/name").mkdir(parents=True)
    assert load(BASE).model.path == str(tmp_path / "org/name")


def test_scalars_read_as_people_mean_them(load):
    config = load(BASE + "  no: {train: b.txt}\n  2024: {train: c.txt}\ntrain: {lr: 1e-4, steps: 1e3, seed: 010}")
    assert list(config.tasks) == ["a", "no", "2024"]
    assert (config.train.lr, config.train.steps, config.train.seed) == (1e-4, 1000, 10)


def test_a_byte_order_mark_and_crlf_change_nothing(load):
    assert load("\ufeff" + BASE.replace("\n", "\r\n")) == load(BASE)


def test_an_override_reaches_only_its_own_copy_of_an_anchor(load):
    config = load(
        "model: {path: a/b}\ntasks: {a: &t {train: a.txt}, b: *t, c: {<<: *t, weight: 5}}", "tasks.b.weight=3"
    )
    assert [task.weight for task in config.tasks.values()] == [1, 3, 5]


def test_an_empty_section_has_its_defaults(load):
    assert load(BASE + "train:\n") == load(BASE)
    assert load(BASE, "model.lora={}").model.lora.rank == 8


@given(
    st.dictionaries(
        st.text(),
        st.text()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.integers()
        | st.sampled_from(["1e3", "null", "no", "007", "", True, None]),
    )
)
def test_what_is_dumped_reads_back_the_same(values):
    assert parse_yaml(dump_yaml(values), "dump") == values


ALIASES = "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}, *k{n}, *k{n}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "trian: {}", r"trian: unknown key\. Did you mean 'train'"),
        (BASE + "  b: {train: b.txt, promt: x}", r"tasks\.b\.promt: unknown key\. Did you mean 'prompt'"),
        (BASE + "  b: {train: {hub: a/b, splt: x}}", r"tasks\.b\.train\.splt: unknown key\. Did you mean 'split'"),
        (BASE + "  b: {train: b.csv, text: {body}}", r"tasks\.b\.text: .*in quotes"),
        (BASE + "  b: {train: b.csv, prompt: x}", r"tasks\.b: .*Give both"),
        (BASE + "  a: {train: b.txt}", r"line 4: the key 'a' appears twice"),
        (BASE + "train: {steps: 0}", r"train\.steps: found 0"),
        (BASE + "train: {steps: true}", r"train\.steps: found true"),
        (BASE + "train: {lr: nan}", r"train\.lr: found 'nan'"),
        (BASE + "train: {lr: !!float fast}", r"not valid YAML"),
        (BASE + "train:\n\tlr: 1", r"line 5: not valid YAML"),
        (BASE + "output: !!python/name:os.getcwd", r"line 4: not valid YAML"),
        ("tasks: {a: {train: a.txt}}", r"model: missing"),
        ("model: {path: a/b}\ntasks: {}", r"tasks: found \{\}"),
        ("", r"A config is a mapping"),
        (BASE.encode("utf-16"), r"Save the config as UTF-8"),
        pytest.param("k0: &k0 1\n" + ALIASES, r"past the limit", id="aliases"),
        pytest.param("a: " + "[" * 5000, r"32 levels", id="nesting"),
        pytest.param("#" * 2**21, r"larger than 1 MiB", id="size"),
    ],
)
def test_a_mistake_names_the_file_and_its_place(load, text, message):
    with pytest.raises(UserError, match=r"c\.yaml.*" + message):
        load(text)


@pytest.mark.parametrize(("override", "message"), [("train.lr", "key=value"), ("model.path.x=1", "not a section")])
def test_a_bad_override_is_named(load, override, message):
    with pytest.raises(UserError, match=message):
        load(BASE, override)
