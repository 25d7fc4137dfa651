"""The chat templates that the trl package ships, each with a byte tokenizer that has its tokens."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from polymoe.config import TaskConfig
from polymoe.data.encode import Encoder
from polymoe.data.examples import ExampleBuilder
from polymoe.data.records import Record

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>")
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>")
# EOS first, and then the other tokens that the family's generation config stops at.
_STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma4|diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</s>", "</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "mistral|llava": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "phi3|phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}


def stops_of(name):
    return next(stops for pattern, stops in _STOPS.items() if re.match(pattern, name))


def tokenizer_of(name):
    source, stops = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8"), stops_of(name)
    backend = Tokenizer(
        models.BPE({byte: id_ for id_, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    special = dict.fromkeys(["<s>", *stops, *_SPECIAL.findall(source)])
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in sorted({*_ORDINARY.findall(source)} - {*special})])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=stops[0], chat_template=source)


class Family:
    def __init__(self, name):
        self.tokenizer, self.stops = tokenizer_of(name), stops_of(name)
        self.stop_tokens = self.tokenizer.convert_tokens_to_ids(self.stops)
        self._task = TaskConfig(train="chats.jsonl", messages="messages")
        self.encoder = Encoder(self.tokenizer, self._task, "tasks.t", stop_tokens=self.stop_tokens)

    def encode(self, record):
        return next(self.encoder.encode([self.raw_example(record)]))

    def raw_example(self, record):
        return ExampleBuilder(self._task, "tasks.t").build(Record("line 1", record))

    def turns(self, example):
        """For each run of targets, the text before it and the run."""
        runs = [
            list(run) for is_target, run in groupby(range(len(example)), example.is_target.__getitem__) if is_target
        ]
        decode = self.tokenizer.decode
        return [(decode(example.tokens[: run[0]].tolist()), decode(example.labels[run].tolist())) for run in runs]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning=None, *calls):
    """Reasoning is under all its names, so that stock transformers gives it to any template."""
    message = {"role": "assistant", "content": text}
    message |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning) if reasoning else {}
    return message | ({"tool_calls": [{"type": "function", "function": call} for call in calls]} if calls else {})


_ITEM = {"type": "object", "properties": {"item": {"type": "string", "description": "Which."}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts.", "parameters": _ITEM}}]
NAILS, BOLTS = ({"name": "stock", "arguments": {"item": item}} for item in ("nails", "bolts"))
SEVEN, NINE = ({"role": "tool", "content": f"{count} left"} for count in ("seven", "nine"))
SYSTEM = {"role": "system", "content": "Be brief."}
CHATS = {
    "plain": {"messages": [user("Sky?"), assistant("blue")]},
    "system": {"messages": [SYSTEM, user("Sky?"), assistant("blue")]},
    "multi-turn": {
        "messages": [
            user("Sky?"),
            assistant("blue"),
            user("Grass?"),
            assistant("green"),
            user("Coal?"),
            assistant("black"),
        ]
    },
    "reasoning": {"messages": [user("Sky?"), assistant("blue", "Look up.")]},
    "earlier reasoning": {
        "messages": [user("Sky?"), assistant("blue", "Look up."), user("Grass?"), assistant("green", "Look down.")]
    },
    "call": {"messages": [user("Count?"), assistant("", None, NAILS)]},
    "tool": {"messages": [user("Count?"), assistant("", None, NAILS), SEVEN, assistant("Plenty.")], "tools": TOOLS},
    "reasoned call": {"messages": [user("Count?"), assistant("", "Ask the shop.", NAILS), SEVEN, assistant("Plenty.")]},
    "reasoning and tool": {
        "messages": [user("Count?"), assistant("", "Ask the shop.", NAILS), SEVEN, assistant("Plenty.", "Many, so.")],
        "tools": TOOLS,
    },
    "text and call": {
        "messages": [
            user("Count?"),
            assistant("One moment.", None, NAILS),
            SEVEN,
            assistant("Plenty."),
            user("Sky?"),
            assistant("blue"),
        ]
    },
    "two calls": {"messages": [user("Count?"), assistant("", None, NAILS, BOLTS), SEVEN, NINE, assistant("Plenty.")]},
}
