import pytest
import torch

from polymoe import UserError
from polymoe.models.formats.weight_files import StoredTensors, read_weights, write_weights
from tests.helpers.bases import edit_json, stored_in

WEIGHTS = {"a": torch.arange(3, dtype=torch.uint8), "b": torch.ones(2, 3).bfloat16(), "c": torch.arange(4.0)}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    shapes = {name: tensor.to("meta") for name, tensor in WEIGHTS.items()}
    write_weights(tmp_path, {"2.safetensors": {"c": shapes.pop("c")}, "1.safetensors": shapes}, WEIGHTS.__getitem__)
    return tmp_path


def test_written_shards_are_read_as_safetensors_reads_them(folder):
    shards = {path.name: sorted(shard) for path, shard in StoredTensors(str(folder)).shards.items()}
    assert shards == {"1.safetensors": ["a", "b"], "2.safetensors": ["c"]}
    for found in (read_weights(str(folder)), stored_in(folder)):
        torch.testing.assert_close(found, WEIGHTS, rtol=0, atol=0)


def test_only_the_tensors_of_a_pickle_are_read(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    torch.save(WEIGHTS | {"step": 3}, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(read_weights(str(tmp_path)), WEIGHTS, rtol=0, atol=0)


def test_the_weights_are_those_that_the_config_names_and_never_none(folder):
    (folder / "model.safetensors.index.json").rename(index := folder / "named.safetensors.index.json")
    with pytest.raises(UserError, match=r"has no weights in model\.safetensors or"):
        read_weights(str(folder))
    edit_json(folder / "config.json", transformers_weights=index.name)
    torch.testing.assert_close(read_weights(str(folder)), WEIGHTS, rtol=0, atol=0)
    edit_json(index, weight_map={})
    with pytest.raises(UserError, match="has no weights in named"):
        read_weights(str(folder))


def test_a_damaged_shard_is_blamed_on_the_path(folder):
    (folder / "2.safetensors").write_text("damaged")
    with pytest.raises(UserError, match=r"model\.path: cannot load weights from"):
        read_weights(str(folder))
