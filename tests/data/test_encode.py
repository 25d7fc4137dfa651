import pytest

from polymoe.config import TaskConfig
from polymoe.data.prompts import eval_prompts, read_prompts
from polymoe.errors import UserError
from tests.helpers.texts import CHATML, PAIR, TOKENIZER, byte_tokenizer, jsonl, marked

SYSTEM = "Answer as {json}."
TURNS = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "x"}]


@pytest.mark.parametrize(
    ("template", "record", "settings", "prompt"),
    [
        (None, {"q": "?", "a": "x"}, PAIR, f"{SYSTEM}\n\n?"),
        (CHATML, {"q": "?", "a": "x"}, PAIR, SYSTEM),
        (CHATML, {"messages": TURNS}, {}, SYSTEM),
        (CHATML, {"messages": [{"role": "system", "content": ""}, *TURNS]}, {}, SYSTEM),
        (CHATML, {"messages": [{"role": "system", "content": "Own."}, *TURNS]}, {}, "Own."),
        (CHATML, {"system": "Own.", "instruction": "?", "output": "x"}, {}, "Own."),
    ],
    ids=["plain", "pair", "chat", "empty message", "own message", "own column"],
)
def test_training_scoring_and_predicting_see_one_system_prompt(write, prepare, template, record, settings, prompt):
    path, tokenizer = write("a.jsonl", jsonl(record)), byte_tokenizer(template)
    prompt = f"<s>system\n{prompt}</t>\n<s>user\n?</t>\n<s>assistant\n" if template else prompt
    task = prepare(path, eval=path, system=SYSTEM, tokenizer=tokenizer, **settings)
    assert [marked(store)[0].partition("«")[0] for store in (task.train, task.eval)] == [prompt] * 2
    config = TaskConfig(train=path, eval=path, system=SYSTEM, **settings)
    scored = eval_prompts("t", config, task.eval, tokenizer)
    predicted = read_prompts(path, {"t": config}, None, tokenizer, by_task=False)
    assert [TOKENIZER.decode(each.items[0].tokens) for each in (scored, predicted)] == [prompt] * 2


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHATML,
        CHATML.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["raises", "omits"],
)
def test_a_template_without_a_place_for_it_is_refused(write, prepare, template):
    with pytest.raises(UserError, match=r"line 2 with tasks.t.system"):
        prepare(write("a.csv", "q,a\n?,x\n"), system=SYSTEM, tokenizer=byte_tokenizer(template), **PAIR)


def test_a_system_prompt_that_would_not_do_what_was_meant_is_refused(write, prepare):
    with pytest.raises(UserError, match=r"tasks.t.system: found \{q\}, but this is no template"):
        prepare(write("a.csv", "q,a\n?,x\n"), system="About {q}.", **PAIR)
    with pytest.raises(UserError, match=r"tasks.t.system: .* is a document"):
        prepare(write("a.txt", "text"), system=SYSTEM)
