import datasets
import pytest

from polymoe.errors import UserError
from tests.helpers.texts import PAIR, marked


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub: a dict of data sets by name."""
    available = {}

    def load_dataset(path, name=None, *, split=None, revision=None):
        if (path, name, revision) not in available:
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{path}' doesn't exist\non the Hub.")
        splits = available[path, name, revision]
        return splits if split is None else splits[split]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return available


def splits(*names, answer="x"):
    return {name: datasets.Dataset.from_dict({"q": [name], "a": [answer]}, split=name) for name in names}


@pytest.mark.parametrize(("names", "chosen"), [(["test", "validation"], "validation"), (["test"], "test")])
def test_default_splits(hub, prepare, names, chosen):
    hub["org/set", None, None] = splits("train", *names)
    task = prepare("org/set", eval="org/set", **PAIR)
    assert marked(task.train) == ["train«x<eos>»"]
    assert marked(task.eval) == [f"{chosen}«x<eos>»"]


def test_subset_split_and_revision_choose_the_data(hub, prepare):
    hub["org/set", "main", "v2"] = splits("train", "extra")
    source = {"hub": "org/set", "subset": "main", "split": "extra", "revision": "v2"}
    assert marked(prepare(source, **PAIR).train) == ["extra«x<eos>»"]


def test_new_content_under_the_same_name_is_tokenised_again(hub, prepare):
    for answer in "xy":
        hub["set", None, None] = splits("train", answer=answer)
        assert marked(prepare("set", **PAIR).train) == [f"train«{answer}<eos>»"]


def test_class_labels_become_their_names(hub, prepare):
    features = datasets.Features({"q": datasets.Value("string"), "a": datasets.ClassLabel(names=["no", "yes"])})
    hub["set", None, None] = {"train": datasets.Dataset.from_dict({"q": ["?", "!"], "a": [1, 0]}, features)}
    assert marked(prepare("set", **PAIR).train) == ["?«yes<eos>»", "!«no<eos>»"]


def test_hub_mistakes(hub, prepare):
    hub["set", None, None] = splits("train")
    with pytest.raises(UserError, match=r"tasks.t.train: 'other' is neither a file nor .*exist on the Hub"):
        prepare("other", **PAIR)
    with pytest.raises(UserError, match=r"tasks.t.eval: 'set' has no split 'validation' or 'test'; found 'train'"):
        prepare("set", eval="set", **PAIR)
    with pytest.raises(UserError, match=r"set \(train\), row 1: no column 'body'; found 'q', 'a'"):
        prepare("set", text="{body}")
