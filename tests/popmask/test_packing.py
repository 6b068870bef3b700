import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from verl_ext.popmask import pack
from verl_ext.popmask.plan import chains

# Two token values make shared prefixes, repeats and every other coincidence common.
CALLS = st.lists(
    st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=6), st.lists(st.integers(0, 1), max_size=3)), max_size=6
)


def sees(positions, i, j):
    """The pop mask, as defined."""
    return j <= i and all(positions[k] > positions[j] for k in range(j + 1, i + 1))


@given(CALLS)
def test_the_token_before_each_sampled_token_sees_exactly_its_context(calls):
    ids, positions, has_loss = (tensor.tolist() for tensor in pack(calls))
    expected = [(prompt + sampled[:n], token) for prompt, sampled in calls for n, token in enumerate(sampled)]
    contexts = [
        ([ids[j] for j in range(i) if sees(positions, i - 1, j)], ids[i]) for i in range(len(ids)) if has_loss[i]
    ]
    assert contexts == expected


@given(CALLS.filter(lambda calls: any(sampled for _, sampled in calls)))
def test_chains_are_the_mask(calls):
    positions = pack(calls).position_ids
    paths = [(chain.stop - chain.start, chain.path.tolist()) for chain in chains(positions.numpy())]
    visible = [path[: len(path) - length + n + 1] for length, path in paths for n in range(length)]
    assert visible == [[j for j in range(i + 1) if sees(positions, i, j)] for i in range(len(positions))]


def test_an_episode_without_pops_is_a_plain_row():
    row = pack([([7, 8], [1]), ([7, 8, 1, 9], [2, 3])])
    assert row.input_ids.tolist() == [7, 8, 1, 9, 2, 3]
    assert row.position_ids.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_branch_that_starts_with_a_sampled_token_repeats_its_parent():
    row = pack([([7, 8], [1]), (torch.tensor([7, 8]), [2])])
    assert [tensor.tolist() for tensor in row] == [[7, 8, 1, 8, 2], [0, 1, 2, 1, 2], [0, 0, 1, 0, 1]]


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="Call 1 has an empty prompt"):
        pack([([1], [2]), ([], [3])])
