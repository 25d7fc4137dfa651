import json
import pickle
import time
from functools import reduce

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from polymoe import UserError
from polymoe.config import dump_yaml, load_config, yaml_text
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


@pytest.mark.parametrize("word", ["no", "on", "007", "3.10", "1e-4", "2024", "2024-01-02", "12:30", "0x1F", "~old"])
def test_names_and_text_stay_as_typed(load, tmp_path, word):
    task = f"{{train: a.csv, columns: [{word}], messages: {word}, eval: {{hub: a/b, revision: {word} }}}}"
    config = load(f"{BASE}  {word}: {task}\n", f"tasks.{word}.weight=2", f"output={word}")
    found = config.tasks[word]
    assert (found.columns, found.messages, found.eval.revision, found.weight) == ([word], word, word, 2)
    assert config.output == tmp_path / word
    assert load(dump_yaml(config.model_dump(mode="json"))) == config


def test_numbers_in_a_models_config_stay_numbers(load):
    config = pickle.loads(pickle.dumps(load(BASE, "model.config.rms_norm_eps=1e-6")))
    assert load(dump_yaml(config.model_dump(mode="json"))).model.config == {"rms_norm_eps": 1e-6}


def test_a_config_may_be_written_as_json(load):
    text = json.dumps({"model": {"path": "a/b"}, "tasks": {"a": {"train": "a.csv", "text": "🙂 {q}"}}})
    assert load(text).tasks["a"].text == "🙂 {q}"


def test_any_word_may_name_a_task(load):
    assert list(load(BASE + "  true: {train: b.txt}\n  null: {train: c.txt}").tasks) == ["a", "true", "null"]


LINES = BASE + "  b:\n    train: b.csv\n    text: |\n      {one}\n      {two}\n"


@pytest.mark.parametrize(
    "text", ["\ufeff" + LINES.replace("\n", "\r\n"), LINES.replace("\n", "\r"), f"---\n{LINES}---\n", f"{LINES}...\n"]
)
def test_the_way_a_config_is_saved_changes_nothing(load, text):
    assert load(text) == load(LINES)
    assert load(text).tasks["b"].text == "{one}\n{two}\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("{q}", "{q}"), ("Q: {q}", "Q: {q}"), ("Task #1 a={q}", "Task #1 a={q}"), ('"{q}\\n"', "{q}\n"), ("null", None)],
)
def test_a_template_in_an_override_needs_no_second_pair_of_quotes(load, typed, meant):
    assert load(BASE, f"tasks.a.text={typed}").tasks["a"].text == meant


def test_an_override_reaches_only_its_own_copy_of_an_anchor(load):
    config = load(
        "model: {path: a/b}\ntasks: {a: &t {train: a.txt}, b: *t, c: {<<: *t, weight: 5}}", "tasks.b.weight=3"
    )
    assert [task.weight for task in config.tasks.values()] == [1, 3, 5]


def test_an_empty_section_has_its_defaults(load):
    assert load(BASE + "train:\n") == load(BASE)
    assert load(BASE, "model.lora={}").model.lora.rank == 8


def test_a_bare_section_takes_its_defaults_and_null_turns_it_off(load):
    text = "model:\n  path: a/b\n  lora:{0}\n  upcycle:{0}\ntasks:\n  a:\n    train: a.txt\n    generate:{0}\n"
    bare, off = load(text.format("\n#    rank: 4")), load(text.format(" null"))
    assert bare == load(text.format(" {}"))
    assert (bare.model.lora.rank, bare.tasks["a"].generate.max_new_tokens) == (8, 256)
    assert (off.model.lora, off.model.upcycle, off.tasks["a"].generate) == (None, None, None)
    assert load(text.format(""), "model.lora=null").model.lora is None
    assert load(text.format(""), "model.lora.rank=2").model.lora.rank == 2


def test_a_bare_value_is_null(load):
    config = load(BASE + "  b: {train: b.txt, eval: }\ntune: {a: [{b: }]}", "model.config={head_dim: }")
    assert (config.tasks["b"].eval, config.model.config) == (None, {"head_dim": None})
    assert config.tune == {"a": [{"b": None}]}


def test_a_run_has_200_steps_unless_it_has_epochs(load):
    config = load("model: {path: a/b}\ntasks: {a: {train: a.txt}}")
    by_epochs = load_config(config, ["train.epochs=2"])
    lengths = [(each.train.steps, each.train.epochs) for each in (config, by_epochs, load_config(by_epochs))]
    assert lengths == [(200, None), (None, 2), (None, 2)]


def test_a_config_knows_what_was_left_out(load, tmp_path):
    config = load("model: {path: a/b, lora: }\ntasks: {a: {train: a.txt, generate: null}}\ntrain: {seed: 0}")
    given = {"model": {"path": "a/b"}, "tasks": {"a": {"train": tmp_path / "a.txt", "generate": None}}}
    assert config.model_dump(exclude_unset=True) == given | {"train": {"seed": 0}}
    again = load_config(pickle.loads(pickle.dumps(config)), ["train.seq_len=9", "eval.every=3"])
    assert again.model_dump(exclude_unset=True) == given | {"train": {"seed": 0, "seq_len": 9}, "eval": {"every": 3}}


@pytest.mark.parametrize(
    "line",
    [
        "text: Order #{id}: {q}",
        "text: Order # {id}",
        "text: é {q} #ai",
        "text: Order {q} #",
        "text: Say {q}\n      and so #### {a}",
        "text: # {title}",
        "generate:\n      answer_pattern: #### (.*)",
    ],
)
def test_text_that_a_hash_would_cut_short_is_refused(load, line):
    with pytest.raises(UserError, match=r"c.yaml, line \d: YAML takes '#.*' for a comment.* in quotes"):
        load(f"{BASE}  b:\n    train: b.csv\n    {line}\n")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Say {q} # the question", "Say {q}"),
        ("Say {q} # {q} is the question", "Say {q}"),
        ("Say {q}  # was {question}", "Say {q}"),
        ("'Order #{id}' #{q}", "Order #{id}"),
        ("C#{q}", "C#{q}"),
        ("| #{q}\n      # {title}", "# {title}"),
        ("# {q} is the question\n      Say {q}", "Say {q}"),
    ],
)
def test_a_comment_may_follow_a_template(load, typed, meant):
    assert load(f"{BASE}  b:\n    train: b.csv #c\n    text: {typed}").tasks["b"].text == meant


def test_a_pattern_in_an_override_may_start_with_a_hash(load):
    assert load(BASE, "tasks.a.generate.answer_pattern=#### (.*)").tasks["a"].generate.answer_pattern == "#### (.*)"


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


@pytest.mark.parametrize("text", ["\ufdd1\ufdef", "\ufdd0\ufdd2\ufdefd83d", "\ufdd3\ufdef", "\ufdef\ufdef\t"])
def test_the_loaders_placeholders_can_be_text(text):
    assert parse_yaml(dump_yaml({text: text}), "dump") == {text: text}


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
        (BASE.encode("utf-16-le"), r"line 1: found '\\x00'.* save the config as UTF-8"),
        ((BASE + "# é").encode("cp1252"), r"line 4: not UTF-8"),
        (BASE + "---\n" + BASE, r"line 5: found a second document"),
        (BASE + "  b:\n    text: {q} and", r"line 5: .*quote text with braces"),
        (BASE + "  b: {columns:[q]}", r"line 4: .*put one after a key's colon"),
        (BASE + "  b:\n    text: Q: {q}", r"line 5: .*quote text with braces or colons"),
        (BASE + "  b: {train: b.csv, text: {{q}}}", r"line 4: found braces .* in quotes"),
        (BASE + "  b: {train: b.csv, messages: true}", r"tasks\.b\.messages: found true.* in quotes"),
        (BASE + 'output: "C:\\my\\runs"', r"line 4: .*use single quotes"),
        (BASE + 'output: "C:\\Users"', r"line 4: .*use single quotes"),
        (BASE + "train:\n  lr: 1\n\tsteps: 1", r"line 6: .*Replace the tab"),
        (BASE + "monitor: {watch: [*.attn]}", r"line 4: .*quote text that starts with '\*'"),
        (BASE + "output: @home", r"line 4: not valid YAML .*'@'"),
        (BASE + "output: !mine", r"line 4: .*Tags are not supported"),
        (BASE + "train:\n  lr: 0,001", r"train\.lr: found '0,001'"),
        (BASE + "monitor: {watch: [*attn]}", r"line 4: .*quote text that starts with '\*'"),
        (BASE + "output: !!timestamp now", r"not valid YAML"),
        (BASE + "output: !!int ''", r"not valid YAML"),
        ("a: &a [*a]", r"past the limit"),
        pytest.param(f"a: &a {'x' * 2000}\nb: [{'*a,' * 600}]", r"past the limit", id="long aliases"),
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


def test_parsing_stops_at_the_limit(load, monkeypatch):
    monkeypatch.setattr(yaml_text, "MAX_VALUES", 50)
    with pytest.raises(UserError, match="line 50: past the limit"):
        load("- 1\n" * 100 + "\tnever reached")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"text": "🙂 \\ud83d \\🙂", "🙂": "\udcff"}),
        "a: \\ud83d\\uDE42\nb: '\\ud83d'\nc: |\n  \\ud83d x:}\n",
        "a: {b:, c: d, e:}",
        'a: b:, c:}\nd:,e: \'f:}\'\ng: {"h":, i: "j:,"}',
        "a: &a {b: [c, {d: e}]}\nf: {<<: *a, g: *a}",
    ],
)
def test_forms_that_libyaml_lacks_read_as_in_other_parsers(text):
    assert parse_yaml(text, "c.yaml") == (json.loads(text) if text.startswith("{") else yaml.safe_load(text))


def test_a_config_of_the_largest_size_is_refused_quickly(load):
    """A parser in Python takes about five times as long."""
    text, start = "".join(f"k{number}: 1\n" for number in range(99_997)) + "k: [1", time.process_time()
    with pytest.raises(UserError, match="line 99998: not valid YAML"):
        load(text)
    assert time.process_time() - start < 6


def test_numbers_are_stored_in_one_spelling():
    assert dump_yaml(parse_yaml("[1e-6, 3.10, !!float .inf]", "")) == "- 1.0e-06\n- 3.1\n- !!float '.inf'\n"


def test_overrides_leave_the_callers_dict_alone():
    values = parse_yaml(BASE, "")
    load_config(values, ["tasks.a.weight=2", "train.lr=1", "model.config.a=1"])
    assert values == parse_yaml(BASE, "")


def test_32_levels_are_the_limit_in_a_file_an_override_and_a_dict(load):
    def file(levels):
        return load(BASE + "tune: " + "[" * (levels - 1) + "]" * (levels - 1))

    def override(levels):
        return load(BASE, "tune" + ".a" * (levels - 2) + "=1")

    def as_dict(levels):
        return load_config(parse_yaml(BASE, "") | {"tune": reduce(lambda inner, _: [inner], range(levels - 2), 1)})

    for nested in (file, override, as_dict):
        assert nested(32).tune
        for levels in (33, 2000):
            with pytest.raises(UserError, match="past the limit for a config of 32 levels"):
                nested(levels)
