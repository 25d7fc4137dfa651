"""The time to turn chats into tokens and targets, beside transformers rendering and tokenising them without targets."""

import argparse
import random
import statistics
import time

from transformers import AutoTokenizer

from polymoe.config import TaskConfig
from polymoe.data.encode import Encoder
from polymoe.data.examples import ExampleBuilder
from polymoe.data.records import Record

TURNS, TURNS_IN_ALL = (2, 10, 100, 1000), 4000
WORDS = ["a", "large", "coffee", "with", "oat", "milk", "please", "and", "is", "that", "all", "for", "today", "thanks"]


def some_chats(turns):
    words = random.Random(0).choices

    def message(number):
        return {"role": ("user", "assistant")[number % 2], "content": " ".join(words(WORDS, k=30))}

    return [[message(number) for number in range(turns)] for _ in range(TURNS_IN_ALL // turns)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    tokenizer, task = AutoTokenizer.from_pretrained(options.tokenizer), TaskConfig(train="chats.jsonl")

    def ours(chats):
        builder = ExampleBuilder(task, "task")
        list(Encoder(tokenizer, task, "task").encode(builder.build(Record("", {"messages": chat})) for chat in chats))

    def stock(chats):
        tokenizer.apply_chat_template(chats)

    print("| Turns in a chat | polymoe, µs a turn | transformers, without targets | Ratio |\n|---|---|---|---|")
    for turns in TURNS:
        chats, times = some_chats(turns), {ours: [], stock: []}
        for _ in range(options.rounds):
            for side, taken in times.items():
                start = time.perf_counter()
                side(chats)
                taken.append(1e6 * (time.perf_counter() - start) / TURNS_IN_ALL)
        own, peer = map(statistics.median, times.values())
        print(f"| {turns:,} | {own:.0f} | {peer:.0f} | {own / peer:.2f} |")


if __name__ == "__main__":
    main()
