import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from polymoe.config import TaskConfig
from polymoe.data.readers import open_source

CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</t>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# As GLM's: no token ends a turn, and the model stops by opening the next one.
NO_END = (
    "{% for m in messages %}{{ {'user': '<s>', 'assistant': '<bos>', 'tool': '<call>', 'system': '</t>'}[m.role] }}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}<bos>{% endif %}"
)
PAIR = {"prompt": "{q}", "response": "{a}"}


def byte_tokenizer(chat_template=None, bos=False):
    """One token per byte. EOS is token 0, which is also what batches are padded with."""
    special = ["<eos>", "<bos>", "<s>", "</t>", "<call>"]
    vocab = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocab)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>", chat_template=chat_template
    )


TOKENIZER = byte_tokenizer()


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(path, wanted=(), **settings):
    source = open_source(path, TaskConfig(train=path, **settings), "tasks.t.train", wanted)
    return [record.values for record in source.records()]


def marked(store):
    """Each example as text, with its targets in «»."""
    texts = []
    for example in store:
        text, start, flags = "", 0, example.is_target.tolist()
        for end in range(1, len(flags) + 1):
            if end == len(flags) or flags[end] != flags[start]:
                run = TOKENIZER.decode(example.tokens[start:end].tolist())
                text, start = text + (f"«{run}»" if flags[start] else run), end
        texts.append(text)
    return texts
