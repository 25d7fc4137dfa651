import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import polymoe
from polymoe.models.generation import generate
from polymoe.models.language_model import LanguageModel
from tests.helpers.tiny import MOE_FAMILIES, VOCAB, randomize, some_tokens, tiny_model

PROMPTS = [row[:length] for row, length in zip(some_tokens(5, 9).tolist(), (3, 9, 1, 6, 6), strict=True)]
ENDS = list(range(0, VOCAB, 6))  # so many that answers end after different numbers of tokens
QUICK = ("granitemoe", "gpt_oss", "nemotron_h")


def ours(module, max_new_tokens=8, ends=ENDS):
    options = {"max_new_tokens": max_new_tokens, "batch_size": 4, "is_finished": lambda tokens: tokens[-1] in ends}
    with torch.no_grad():
        return generate(LanguageModel(module), PROMPTS, task=0, **options)


def stock(module, prompt, max_new_tokens=8, ends=ENDS):
    tokens = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": max_new_tokens, "eos_token_id": ends, "pad_token_id": 0}
    return module.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in [*MOE_FAMILIES, "llama"]]
)
def test_batches_give_the_tokens_of_stock_transformers_one_prompt_at_a_time(family):
    reference, module = tiny_model(family, "eager"), tiny_model(family)
    config = module.generation_config
    config.do_sample, config.temperature, config.num_beams = True, 5.0, 2
    config.repetition_penalty, config.min_new_tokens = 9.0, 8
    expected = [stock(reference, prompt) for prompt in PROMPTS]
    assert len({len(tokens) for tokens in expected}) > 1
    assert ours(module) == expected
    assert module.generation_config is config


def test_adapters_take_part_and_each_token_passes_once():
    module, shapes = tiny_model("mixtral"), []
    without = ours(module)
    polymoe.add_lora(module, rank=2)
    randomize(module, tuple(name for name, weight in module.named_parameters() if weight.requires_grad))
    module.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape[1]))
    module.get_input_embeddings().register_forward_hook(lambda _, args, __: shapes.append(tuple(args[0].shape)))
    found = ours(module)
    start = shapes.index((4, 9))
    assert shapes[start : start + 4] == [(4, 9), 1, (4, 1), 1]
    polymoe.merge_lora(module)
    assert without != found == [stock(module, prompt) for prompt in PROMPTS]


def test_learned_positions_end_an_answer():
    config = AutoConfig.for_model("gpt2", vocab_size=VOCAB, n_positions=12, n_embd=16, n_layer=1, n_head=2)
    module = AutoModelForCausalLM.from_config(config).eval()
    expected = [stock(module, prompt, min(8, 12 - len(prompt)), None) for prompt in PROMPTS]
    assert ours(module, ends=()) == expected
