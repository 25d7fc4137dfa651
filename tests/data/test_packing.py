import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from polymoe.data import Example, Sample, microbatches
from tests.helpers.texts import PAIR, TOKENIZER


def samples_of(lengths):
    rng = np.random.default_rng(0)
    return [
        Sample(index % 3, index, Example(rng.integers(0, 9, length), np.r_[False, rng.random(length - 1) < 0.7]))
        for index, length in enumerate(lengths)
    ]


def shapes(lengths, **options):
    return [tuple(batch.input_ids.shape) for batch in microbatches(samples_of(lengths), **options)]


def test_no_label_crosses_the_edge_of_a_document():
    samples = [
        Sample(0, 7, Example(np.array([1, 2, 3, 9]), np.array([False, True, True, True]))),
        Sample(1, 8, Example(np.array([4, 5]), np.array([False, True]))),
        Sample(2, 9, Example(np.array([6, 7, 8, 9, 6]), np.array([False, False, True, True, False]))),
    ]
    (batch,) = microbatches(samples, microbatch_tokens=12, pack=True)
    assert batch.input_ids.tolist() == [[6, 7, 8, 9, 6, 1, 2, 3, 9, 4, 5]]
    assert batch.labels.tolist() == [[-100, 8, 9, -100, -100, 2, 3, 9, -100, 5, -100]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 1]]
    assert batch.task_ids.tolist() == [[2, 2, 2, 2, 2, 0, 0, 0, 0, 1, 1]]
    assert batch.example_ids.tolist() == [[9, 9, 9, 9, 9, 7, 7, 7, 7, 8, 8]]
    assert (batch.num_tokens, batch.num_targets) == (11, 6)
    moved = batch.to("meta")
    assert (moved.input_ids.is_meta, moved.example_ids.is_meta, moved.num_targets) == (True, True, 6)


def test_eos_is_a_target_although_padding_is_the_same_token(write, prepare):
    store = prepare(write("a.csv", "q,a\nlong,x\nq,x\n"), **PAIR).train
    samples = [Sample(0, index, example) for index, example in enumerate(store)]
    (batch,) = microbatches(samples, microbatch_tokens=16, pack=False)
    assert TOKENIZER.eos_token_id == 0
    assert batch.input_ids[1, 2:].tolist() == [0, 0, 0, 0]
    assert batch.labels[1].tolist() == [TOKENIZER.convert_tokens_to_ids("x"), 0, -100, -100, -100, -100]


@given(st.lists(st.integers(2, 24), max_size=40), st.integers(1, 100), st.booleans())
def test_every_example_arrives_whole_and_once(lengths, microbatch_tokens, pack):
    samples = samples_of(lengths)
    batches = microbatches(samples, microbatch_tokens=microbatch_tokens, pack=pack)
    seen = []
    for batch in batches:
        present = set(batch.example_ids.flatten().tolist()) - {-1}
        assert batch.input_ids.numel() <= microbatch_tokens or len(present) == 1
        assert batch.input_ids.shape == (1, batch.num_tokens) if pack else len(present) == len(batch.input_ids)
        assert (batch.task_ids[:, -1] >= 0).any()
        assert (batch.labels[batch.task_ids < 0] == -100).all()
        assert batch.num_tokens == sum(lengths[index] for index in present)
        assert batch.num_targets == sum(samples[index].example.is_target.sum() for index in present)
        for index in present:
            example, here = samples[index].example, batch.example_ids == index
            labels = np.where(example.is_target, example.tokens, -100).tolist()
            assert batch.input_ids[here].tolist() == example.tokens.tolist()
            assert batch.labels[here].tolist() == [*labels[1:], -100]
            assert batch.position_ids[here].tolist() == list(range(len(example)))
            assert batch.task_ids[here].unique().tolist() == [index % 3]
        seen += present
    assert sorted(seen) == list(range(len(lengths)))


def test_microbatches_are_filled_exactly_where_best_fit_would_need_another():
    assert shapes([5, 4, 4, 3, 2, 2], microbatch_tokens=10, pack=True) == [(1, 10), (1, 10)]


def test_unpacked_examples_are_grouped_by_length():
    assert shapes([2, 9, 3, 10, 2], microbatch_tokens=20, pack=False) == [(2, 10), (3, 3)]


def test_a_large_step_has_full_microbatches():
    lengths = np.random.default_rng(0).lognormal(4, 1, 5000).clip(2, 512).astype(int).tolist()
    assert len(shapes(lengths, microbatch_tokens=4096, pack=True)) == -(-sum(lengths) // 4096)


def test_long_examples_do_not_widen_the_rows_of_short_ones():
    found = shapes([256] * 8 + [3000, 600, 2900, 20_000], microbatch_tokens=16_384, pack=False)
    assert found == [(1, 20_000), (2, 3000), (1, 600), (8, 256)]
