import pytest
import torch

from polymoe.models.rotary import narrow_rotary_tables
from tests.helpers.tiny import gradients, some_tokens, tiny_model


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_narrow_tables_change_nothing_in_fp32_and_only_round_under_autocast(family):
    def run(is_narrow, autocast):
        model, dtypes = tiny_model(family, num_experts_per_tok=4), []  # all, so that rounding changes no choice
        if is_narrow:
            narrow_rotary_tables(model)
        model.base_model.rotary_emb.register_forward_hook(lambda _, __, tables: dtypes.append(tables[0].dtype))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = model(input_ids=some_tokens(), labels=some_tokens())
        output.loss.backward()
        assert dtypes == [torch.bfloat16 if is_narrow and autocast else torch.float32]
        return output.logits.float(), torch.cat([gradient.flatten() for gradient in gradients(model).values()])

    torch.testing.assert_close(exact := run(False, False), run(True, False), rtol=0, atol=0)
    for expected, wide, narrow in zip(exact, run(False, True), run(True, True), strict=True):
        assert (narrow - expected).norm() < 2 * (wide - expected).norm()
