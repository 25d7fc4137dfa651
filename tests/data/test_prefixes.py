import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from polymoe.data import IGNORE, Example, Sample, deal, microbatches

# With so few kinds of token, examples repeat, begin with each other and branch anywhere.
TEXTS = st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=2, max_size=9), max_size=14)


def samples_of(texts):
    rng = np.random.default_rng(0)
    return [
        Sample(index % 2, index, Example(np.array(text), np.r_[False, rng.random(len(text) - 1) < 0.6]))
        for index, text in enumerate(texts)
    ]


def anyone(_):
    return None


def computed(samples, tokens, share=anyone):
    return [batch.num_computed for batch in microbatches(samples, microbatch_tokens=tokens, pack=True, share=share)]


@given(TEXTS, st.integers(1, 60), st.booleans())
def test_each_token_of_each_example_is_computed_after_its_own_text(texts, tokens, by_task):
    samples, seen = samples_of(texts), []
    share = (lambda sample: sample.task) if by_task else anyone
    for batch in microbatches(samples, microbatch_tokens=tokens, pack=True, share=share):
        path, contexts = [], []
        for token, position in zip(batch.input_ids[0].tolist(), batch.position_ids[0].tolist(), strict=True):
            contexts.append(path := [*path[:position], token])
        sources = np.arange(batch.num_tokens) if batch.sources is None else batch.sources.numpy()
        present = batch.example_ids.unique().tolist()
        for index in present:
            example, here = samples[index].example, (batch.example_ids[0] == index).numpy()
            assert [contexts[place] for place in sources[here]] == [texts[index][: n + 1] for n in range(len(example))]
            assert batch.labels[0, here].tolist() == [*np.where(example.is_target, example.tokens, IGNORE)[1:], IGNORE]
            assert not by_task or (batch.computed_task_ids[0, sources[here]] == index % 2).all()
        starts = {(share(samples[i]), *texts[i][: n + 1]) for i in present for n in range(len(texts[i]))}
        assert batch.num_computed == len(contexts) == len(starts)
        assert batch.num_computed <= tokens or len(present) == 1
        assert batch.num_tokens == sum(len(texts[index]) for index in present)
        seen += present
    assert sorted(seen) == list(range(len(texts)))


@given(TEXTS, st.integers(1, 5))
def test_every_example_goes_to_one_rank(texts, ranks):
    parts = [deal(samples_of(texts), rank, ranks, anyone) for rank in range(ranks)]
    assert sorted(sample.example_id for part in parts for sample in part) == list(range(len(texts)))


def test_examples_that_share_meet_in_a_microbatch_and_on_a_rank():
    samples = samples_of([[first] * 20 + [index] * 4 for index in range(10, 15) for first in (1, 2)])
    assert computed(samples, 40) == [40, 40]
    assert [computed(deal(samples, rank, 2, anyone), 1000) for rank in range(2)] == [[40], [40]]


def test_ranks_are_balanced_by_what_they_compute():
    samples = samples_of([[1] * 40 + [index] for index in range(20)] + [[index] * 20 for index in range(2, 5)])
    assert [computed(deal(samples, rank, 2, anyone), 1000) for rank in range(2)] == [[60], [60]]


def test_with_little_to_share_the_microbatches_stay_full():
    samples = samples_of([[1] + [index] * length for index, length in enumerate([19, 19, 19, 9, 9, 9], start=2)])
    assert computed(samples, 30) == [29] * 3
    assert computed(samples_of([[1] + [index] * 99 for index in (2, 3)]), 1000) == [200]
