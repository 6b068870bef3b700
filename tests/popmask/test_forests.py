import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.calls import separate_log_probs
from support.tiny_model import tiny_model
from verl_ext.popmask import guard, pack, pack_forest

# Two token values make shared prefixes, repeats and every other coincidence common.
CALLS = st.lists(
    st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=6), st.lists(st.integers(0, 1), max_size=3)), max_size=8
)


def random_forest(rng):
    """Calls of every kind, each made from any earlier one, in shuffled order."""

    def tokens():
        return [rng.randrange(1, 64) for _ in range(rng.randint(1, 5))]

    calls = [(tokens(), tokens())]
    for _ in range(14):
        prompt, sampled = rng.choice(calls)
        kinds = {
            "continued": (prompt + sampled + tokens(), tokens()),
            "continued with no observation": (prompt + sampled, tokens()),
            "trimmed": (prompt[:1] + prompt[3:] + sampled, tokens()),
            "retried": (prompt, tokens()),
            "retried with the same start": (prompt, sampled[:2] + tokens()),
            "identical": (prompt, sampled),
            "sub-agent": (prompt[: rng.randint(1, len(prompt))] + tokens(), tokens()),
            "new root": (tokens(), tokens()),
            "through part of a reply": (prompt + sampled[:-1] + tokens(), tokens()),
            "samples what another was given": (prompt[:1], prompt[1:] + tokens()),
        }
        calls.append(rng.choice(list(kinds.values())))
    rng.shuffle(calls)
    return calls


def contexts(row):
    """For each token of a row, what it sees."""
    seen, path = [], ()
    for token, depth in zip(row.input_ids.tolist(), row.position_ids.tolist(), strict=True):
        assert depth <= len(path)
        path = (*path[:depth], token)
        seen.append(path)
    return seen


@pytest.mark.parametrize("seed", range(20))
def test_any_forest_in_any_order_equals_separate_passes_in_values_and_gradients(seed):
    calls = random_forest(random.Random(seed))
    stock, masked = tiny_model(attention="eager"), tiny_model(attention="pop_mask")
    guard(masked)
    (ids, positions, _), spans = pack_forest(calls)
    logits = masked(ids[None], position_ids=positions[None], use_cache=False).logits[0]
    of_tokens = logits.roll(1, 0).log_softmax(-1).gather(1, ids[:, None])[:, 0]

    def with_gradients(model, log_probs):
        (log_probs * torch.linspace(-1, 1, len(log_probs))).mean().backward()
        return log_probs, {name: weight.grad for name, weight in model.named_parameters()}

    actual = with_gradients(masked, torch.cat([of_tokens[span] for span in spans]))
    torch.testing.assert_close(actual, with_gradients(stock, separate_log_probs(stock, calls)), atol=1e-4, rtol=0)


@given(CALLS)
def test_each_call_has_loss_once_in_its_span_and_after_its_own_context(calls):
    row, spans = pack_forest(calls)
    seen, places = contexts(row), [range(span.start, span.stop) for span in spans]
    assert sorted(place for own in places for place in own) == row.loss_mask.nonzero().flatten().tolist()
    for (prompt, sampled), own in zip(calls, places, strict=True):
        assert [seen[place] for place in own] == [(*prompt, *sampled[: n + 1]) for n in range(len(sampled))]
        assert all(seen[place - 1] == seen[place][:-1] for place in own)


@given(CALLS, st.randoms())
def test_the_order_of_arrival_changes_nothing(calls, rng):
    def outcome(calls):
        row, spans = pack_forest(calls)
        return [column.tolist() for column in row], sorted(zip(calls, spans, strict=True))

    assert outcome(rng.sample(calls, len(calls))) == outcome(calls)


@given(CALLS)
def test_only_the_parent_of_a_reply_is_ever_repeated_without_loss(calls):
    row, spans = pack_forest(calls)
    seen, parents = contexts(row), {span.start - 1 for span in spans}
    for place, context in enumerate(seen):
        if not row.loss_mask[place] and place not in parents:
            assert context not in seen[:place]
            assert all(seen[other] != context for other in row.loss_mask.nonzero().flatten())


def test_an_episode_that_only_grows_packs_as_it_does_in_order():
    calls = [([7, 8], [1]), ([7, 8, 1, 9], [2, 3]), ([7, 8, 1, 9, 2, 3], [4])]
    assert all(map(torch.equal, pack_forest(calls[::-1]).row, pack(calls)))


def test_an_empty_prompt_is_refused_by_its_number_on_arrival():
    with pytest.raises(ValueError, match="Call 1 has an empty prompt"):
        pack_forest([([1], [2]), ([], [3])])
