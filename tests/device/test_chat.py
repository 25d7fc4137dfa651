"""A conversation on a device, beside the same on the CPU."""

from polymoe.run.chat.assistant import open_assistant
from tests.cli.test_chat import LINES, restrict, save_model
from tests.device.devices import on_devices


def converse(folder, *settings):
    assistant, answers = open_assistant(str(folder), settings, print, max_new_tokens=4), []
    for line in LINES[:2]:
        pieces = []
        assistant.answer(line, "the line", pieces.append)
        answers.append("".join(piece.answer for piece in pieces))
    return answers


def greedy_and_sampled(folder, device):
    greedy = converse(folder, f"train.device={device}", "train.precision=fp32")
    restrict(folder, do_sample=True, top_k=20)
    return greedy, converse(folder, f"train.device={device}", "train.precision=bf16")


@on_devices("native")
def test_it_answers_as_on_the_cpu_and_samples_in_bf16(tmp_path, device):
    expected = converse(save_model(tmp_path), "train.device=cpu", "train.precision=fp32")
    greedy, sampled = device.call(greedy_and_sampled, tmp_path, device.name)
    assert greedy == expected
    assert [len(answer) for answer in sampled] == [4, 4]
