"""transformers' private conversions are compared with the files that its `save_pretrained` writes."""

import pytest
import torch

from polymoe.models.formats.stored_names import StoredNames, expert_naming, usual_tensors
from tests.helpers.bases import stored_in
from tests.helpers.tiny import tiny_model


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss"])
def test_each_stored_tensor_is_made_from_the_models_weights(family, tmp_path):
    (model := tiny_model(family, tie_word_embeddings=False)).save_pretrained(tmp_path)
    stored, state = stored_in(tmp_path), model.state_dict()
    names = StoredNames(model, [*stored, "mtp.weight"])
    torch.testing.assert_close({name: names.tensor(name, state) for name in names.weights}, stored, rtol=0, atol=0)
    torch.testing.assert_close(usual_tensors(model, state), stored, rtol=0, atol=0)


def test_families_share_the_naming_of_their_experts():
    assert [expert_naming(name) for name in ("qwen3_moe", "mixtral", "gpt_oss")] == ["qwen2_moe", "mixtral", "gpt_oss"]
