"""`polymoe chat`, against stock transformers' `generate` on the rendered chat."""

import io
import os
import re
import select
import signal
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import polymoe
from polymoe.models import generation
from tests.helpers.bases import edit_json
from tests.helpers.processes import polymoe_command
from tests.helpers.projects import At, Project, edit
from tests.helpers.texts import CHATML, byte_tokenizer
from tests.helpers.tiny import tiny_model
from tests.run.test_packed import packed_project

LINES = ["What is 1+8?", "Und größer?", "[bold]Thanks[/bold]"]
SHORT = "--max-new-tokens", 6
ON_CPU = "train.device=cpu"  # where the stock answers are computed
TRAINING = "train.seq_len=64", "train.steps=4", "monitor.every=0"


def save_model(folder, family="granitemoe", template=CHATML, writes=r"[A-Za-z]", **settings):
    """The model writes only the characters that match, so that its answers are whole text."""
    tokenizer = byte_tokenizer(template)
    tiny_model(family, max_position_embeddings=settings.pop("context", 512)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    restrict(folder, writes, **settings)
    return folder


def restrict(folder, writes=r"[A-Za-z]", **settings):
    tokenizer = byte_tokenizer()
    others = [token for token in range(len(tokenizer)) if not re.fullmatch(writes, tokenizer.decode([token]))]
    edit_json(folder / "generation_config.json", suppress_tokens=others, _from_model_config=False, **settings)


def stock_answers(folder, lines=LINES, system=None, model=None, thinking=False, **options):
    model = model or AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    tokenizer, answers = AutoTokenizer.from_pretrained(folder), []
    messages = [{"role": "system", "content": system}] if system else []
    if options.get("seed") is not None:
        torch.manual_seed(options.pop("seed"))
    for line in lines:
        messages.append({"role": "user", "content": line})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", thinking=thinking
        )
        written = model.generate(**prompt, **{"max_new_tokens": 6} | options)[0, prompt["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(written, skip_special_tokens=True))
        messages.append({"role": "assistant", "content": answers[-1]})
    return "".join(f"{answer}\n" for answer in answers)


@pytest.fixture
def chat(command, monkeypatch):
    def run(*arguments, data=None, status=0):
        data = "".join(f"{line}\n" for line in LINES).encode() if data is None else data
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))
        found, output, errors = command("chat", *arguments, ON_CPU)
        assert found == status, errors
        return output, errors

    return run


@pytest.fixture
def widths(monkeypatch):
    """The number of tokens in each pass that reads a prompt."""
    found, decode = [], generation._decode

    def counting(model, rows, task, cache, **settings):
        found.append(rows.prompts_BS.shape[1] - (0 if cache is None else cache.get_seq_length()))
        return decode(model, rows, task, cache, **settings)

    monkeypatch.setattr(generation, "_decode", counting)
    return found


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "nemotron_h", "llama"])
def test_a_pipe_gets_only_the_answers_of_stock_transformers(tmp_path, chat, widths, family):
    save_model(tmp_path, family)
    data = f"\ufeff{LINES[0]}\r\n\n  \n{LINES[1]}\n{LINES[2]}".encode()
    output, errors = chat(tmp_path, "--system", "Be brief.", *SHORT, data=data)
    assert output == stock_answers(tmp_path, system="Be brief.")
    assert "cut at 6 tokens. --max-new-tokens" in errors
    assert (widths[2] < widths[0]) == (family != "nemotron_h")


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_a_template_that_rewrites_the_history_gets_no_stale_keys(tmp_path, chat, widths, family):
    save_model(tmp_path, family, CHATML.replace("assistant\n{% endif", "assistant\nWell, {% endif"))
    assert chat(tmp_path, *SHORT)[0] == stock_answers(tmp_path)
    assert (widths[2] < 60) == (family == "granitemoe")


def test_it_samples_as_the_model_says(tmp_path, chat):
    sampling = {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.3}
    save_model(tmp_path, max_new_tokens=9, **sampling)
    assert chat(tmp_path, "train.seed=3")[0] == stock_answers(tmp_path, seed=3, max_new_tokens=9)
    assert chat(tmp_path)[0] != chat(tmp_path)[0]


def test_an_answer_ends_at_the_template_s_stop_token_or_fills_the_context(tmp_path, chat):
    assert chat(save_model(tmp_path / "stops", writes="</t>")) == ("\n" * 3, "")
    output, errors = chat(save_model(tmp_path / "small", context=100, max_length=20))
    assert [len(line) for line in output.splitlines()] == [100 - 19 - len(line.encode()) for line in LINES]
    assert errors.count("oldest exchange is forgotten") == 2
    assert "line 1: the prompt has 119 tokens" in chat(tmp_path / "small", data=b"x" * 100, status=2)[1]


def test_a_terminal_would_obey_nothing_in_an_answer(tmp_path, chat):
    assert chat(save_model(tmp_path, writes="\x1b"), *SHORT, data=b"Hi")[0] == "\\x1b" * 6 + "\n"


def test_without_a_template_a_line_fills_the_task_s_prompt(project, chat):
    restrict(project.folder / "model")
    project.train(*TRAINING, "tasks.sums.prompt=Sum {q}")
    output, errors = chat(project.folder / "run", *SHORT, data=b"1+8=\n2+7=\n")
    assert "no chat template" in errors
    model, tokenizer = tiny_model("granitemoe", "eager"), byte_tokenizer()
    model.load_state_dict(project.weights())
    model.generation_config = model.generation_config.from_pretrained(project.folder / "model")
    for line, answer in zip(("1+8=", "2+7="), output.splitlines(), strict=True):
        written = model.generate(**tokenizer(f"Sum {line}", return_tensors="pt"), max_new_tokens=6)
        assert tokenizer.decode(written[0]) == f"Sum {line}{answer}"


def chatting_project(folder, family="granitemoe", **changes):
    project = Project(folder, family, **changes)
    edit(project.config, "  words:\n    train: words.txt\n", "")
    byte_tokenizer(CHATML).save_pretrained(folder / "model")
    restrict(folder / "model")
    return project


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_and_its_exports_answer_alike(tmp_path, chat, command, lora):
    project, run, merged = chatting_project(tmp_path), tmp_path / "run", tmp_path / "merged"
    project.train(*TRAINING, "train.lr=0.05", "tasks.sums.system=You add.", *["model.lora={rank: 2}"] * lora)
    assert command("export", run, merged)[0] == 0
    expected = stock_answers(merged, system="You add.")
    assert expected not in (stock_answers(merged), stock_answers(tmp_path / "model", system="You add."))
    output, errors = chat(run, *SHORT)
    assert (output, "You add." in errors) == (expected, True)
    assert chat(run, "--system", "", *SHORT)[0] == stock_answers(merged)
    assert chat(merged, "--system", "You add.", *SHORT)[0] == expected
    if lora:
        assert command("export", run, tmp_path / "adapter", "--adapter")[0] == 0
        assert chat(tmp_path / "adapter", "--system", "You add.", *SHORT)[0] == expected


@pytest.mark.slow
def test_the_task_and_the_checkpoint_can_be_chosen(tmp_path, chat, command):
    project, run = chatting_project(tmp_path), tmp_path / "run"
    other = "tasks.other={train: sums.jsonl, eval: sums_eval.jsonl, prompt: '{q}', response: '{q}'}"
    spoil = At(5, lambda run: run.model.model.norm.weight.data.neg_())
    project.train(*TRAINING, "train.steps=8", "tasks.sums.system=You add.", other, callbacks=[spoil])
    assert command("export", run, best := tmp_path / "best", "--best")[0] == 0
    output, errors = chat(run, "--best", *SHORT)
    assert output == stock_answers(best) != chat(run, *SHORT)[0]
    assert "as in the task 'other'. --task chooses among sums, other" in errors
    assert chat(run, "--best", "--task", "sums", *SHORT)[0] == stock_answers(best, system="You add.")
    assert "Did you mean 'sums'" in chat(run, "--task", "sum", status=2)[1]


@pytest.mark.slow
def test_a_run_is_asked_with_the_reasoning_switch_and_the_prompt_of_its_task(tmp_path, chat, command):
    project, run, merged = chatting_project(tmp_path), tmp_path / "run", tmp_path / "merged"
    turn = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    closed = "assistant\n{% if not thinking %}<think></think>{% endif %}{% endif"
    template = CHATML.replace("{{ m.content }}", turn).replace("assistant\n{% endif", closed)
    byte_tokenizer(template).save_pretrained(tmp_path / "model")
    project.train(*TRAINING, "tasks.sums.prompt=Sum {q}", "tasks.sums.response=<think>Hm.</think>{a}")
    assert command("export", run, merged)[0] == 0
    on, off = stock_answers(merged, thinking=True), stock_answers(merged)
    filled = stock_answers(merged, [f"Sum {line}" for line in LINES], thinking=True)
    assert len({on, off, filled}) == 3
    output, errors = chat(run, *SHORT)
    assert (output, "Reasoning is switched on" in errors) == (on, True)
    assert chat(run, "--task", "sums", *SHORT)[0] == filled
    assert chat(merged, "--think", *SHORT)[0] == on
    assert chat(run, "--no-think", *SHORT)[0] == off
    (tmp_path / "sums.jsonl").unlink()
    assert chat(run, *SHORT)[0] == off


@pytest.mark.slow
def test_a_new_token_is_read_and_written(tmp_path, chat, command):
    project = chatting_project(tmp_path)
    edit_json(tmp_path / "model/generation_config.json", suppress_tokens=None, sequence_bias=[[[261], 100.0]])
    project.train(*TRAINING, "model.lora={rank: 2}", "model.new_tokens=['<sum>']", "tasks.sums.response=<sum>{a}")
    assert command("export", tmp_path / "run", tmp_path / "adapter", "--adapter")[0] == 0
    for source in ("run", "adapter"):
        assert chat(tmp_path / source, *SHORT, data=b"<sum>\nMore")[0] == ("<sum>" * 6 + "\n") * 2


@pytest.mark.slow
def test_experts_by_task_need_the_task_also_in_a_native_export(tmp_path, chat, command):
    project, native = chatting_project(tmp_path, "llama"), tmp_path / "native"
    other = "tasks.echo={train: sums.jsonl, eval: sums_eval.jsonl, prompt: '{q}', response: '{q}'}"
    layers = "model.upcycle={experts: 4, top_k: 2, experts_by_task: {sums: [0, 1], echo: [2, 3]}}"
    project.train(*TRAINING, "train.lr=0.05", other, layers)
    assert command("export", tmp_path / "run", native)[0] == 0
    assert "other experts for each of" in chat(native, status=2)[1]
    model, answers = polymoe.load(native), set()
    routers = polymoe.Routers(model)
    for number, task in enumerate(("echo", "sums")):
        with routers.record(torch.tensor([number])):
            answers.add(expected := stock_answers(native, model=model))
        assert chat(native, "--task", task, *SHORT)[0] == chat(tmp_path / "run", "--task", task, *SHORT)[0] == expected
    assert len(answers) == 2


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt_oss-mxfp4", "mixtral+int4"])
def test_packed_experts_answer_as_their_wide_twin(tmp_path, chat, case):
    _, settings = packed_project(tmp_path, case)
    for name in ("model", "twin"):
        byte_tokenizer(CHATML).save_pretrained(tmp_path / name)
        restrict(tmp_path / name)
    assert chat(tmp_path / "model", "train.precision=fp32", *settings, *SHORT)[0] == stock_answers(tmp_path / "twin")


def test_mistakes_get_one_message(tmp_path, chat):
    model = save_model(tmp_path / "model")
    for arguments, message in (
        ([tmp_path / "none"], "does not exist"),
        ([model / "config.json"], "is a file"),
        ([model, "--best"], "is not a run folder"),
        ([model, "--task", "sums"], "Use --system"),
        ([model, "--system", "gr\udcf6\udcdfer"], "--system: found"),
        ([model, "--think"], "no chat template with a switch"),
        ([model, "What is 1+8?"], "Messages come from standard input"),
        ([model, "train.lr=1"], "not a setting for a chat"),
    ):
        output, errors = chat(*arguments, status=2)
        assert (output, errors.count("error: "), message in errors) == ("", 1, True)
    output, errors = chat(model, *SHORT, data="Hi\ngrößer\n".encode("cp1252"), status=2)
    assert output == stock_answers(model, ["Hi"])
    assert "standard input, line 2: found the byte 0xf6" in errors
    assert "UTF-16" in chat(model, data="Hi\n".encode("utf-16-le"), status=2)[1]


@pytest.mark.slow
def test_a_pipe_is_answered_line_by_line_and_may_close(tmp_path):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    arguments = polymoe_command("chat", save_model(tmp_path), ON_CPU, *SHORT)
    with subprocess.Popen(arguments, **pipes, bufsize=0) as process:
        process.stdin.write(b"Hi\n")
        assert process.stdout.readline().decode() == stock_answers(tmp_path, ["Hi"])
        process.stdout.close()
        process.stdin.write(b"More\n")
        assert process.stderr.read() == b"The answer was cut at 6 tokens. --max-new-tokens allows more.\n"
    assert process.returncode == 1


@pytest.mark.slow
def test_a_terminal_streams_stops_forgets_and_leaves(tmp_path):
    save_model(tmp_path, context=100_000)
    keyboard, terminal = os.openpty()
    streams, environment = dict.fromkeys(["stdin", "stdout", "stderr"], terminal), os.environ | {"TERM": "dumb"}
    process = subprocess.Popen(polymoe_command("chat", tmp_path, ON_CPU, SHORT[0], 90_000), **streams, env=environment)

    def read_until(pattern):
        text = ""
        while not (found := re.search(pattern, text)):
            assert select.select([keyboard], [], [], 120)[0], text
            text += os.read(keyboard, 1024).decode(errors="replace")
        return found

    def start_of_answer():
        os.write(keyboard, b"Hi\n")
        start = read_until(r"Hi\r\n([A-Za-z]{6})")[1]
        process.send_signal(signal.SIGINT)
        read_until(r"\r\n> $")
        return f"{start}\n"

    try:
        read_until(r"Ctrl-D leaves\.\r\n> $")
        assert start_of_answer() == stock_answers(tmp_path, ["Hi"])
        start_of_answer()
        os.write(keyboard, b"/clear\n")
        read_until(r"\r\n> $")
        assert start_of_answer() == stock_answers(tmp_path, ["Hi"])
        os.write(keyboard, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
