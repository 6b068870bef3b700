"""`packed_output`, on calls as verl's rollout servers answer them."""

import random

import pytest
from verl.workers.rollout.replica import TokenOutput

from verl_ext.trainer import packed_output


def answer(ids, log_probs=None, version=3):
    versions = {"min_global_steps": version, "max_global_steps": version}
    return TokenOutput(token_ids=ids, log_probs=log_probs, extra_fields=versions)


def random_calls(rng):
    """Each prompt extends a part of an earlier path, or none. No two sampled tokens share a log-probability."""
    paths, calls = [[]], []
    for number in range(rng.randint(1, 7)):
        path = rng.choice(paths)
        prompt = path[: rng.randint(0, len(path))] + rng.choices(range(3), k=rng.randint(1, 3))
        reply = rng.choices(range(3), k=rng.randint(0 if number else 1, 3))
        paths.append(prompt + reply)
        calls.append((prompt, answer(reply, [-number - i / 10 for i in range(len(reply))], number)))
    rng.shuffle(calls)
    return calls


def path_to(ids, depths, place):
    path = []
    for token, depth in zip(ids[: place + 1], depths, strict=False):
        path[depth:] = [token]
    return path


@pytest.mark.parametrize("keep_order", [False, True])
def test_the_placement_finds_every_sampled_token_in_its_context_with_its_log_probability(keep_order):
    out_of_order = 0
    for seed in range(200):
        calls = random_calls(random.Random(seed))
        output = packed_output(calls, 1.0, keep_order=keep_order)
        ids, start, places = output.prompt_ids + output.response_ids, len(output.prompt_ids), []
        for (prompt, reply), first in zip(calls, output.placement.reply_starts, strict=True):
            for i in range(len(reply.token_ids)):
                assert path_to(ids, output.depths, start + first + i) == prompt + reply.token_ids[: i + 1]
                assert output.response_logprobs[first + i] == reply.log_probs[i]
                places.append(first + i)
        assert output.placement.sampled_places == places
        assert sorted(places) == [place for place, sampled in enumerate(output.response_mask) if sampled]
        assert output.response_mask[-1] == 1
        versions = [int(-output.response_logprobs[place]) for place in sorted(places)]
        assert output.placement.weight_versions == versions and output.extra_fields["max_global_steps"] == max(versions)
        out_of_order += places != sorted(places)
    assert (out_of_order == 0) if keep_order else (out_of_order > 50)


def test_only_the_tokens_before_the_first_branch_count_as_sampled_before_a_pop():
    output = packed_output([([1], answer([2, 3])), ([1, 4], answer([5])), ([1, 2, 3, 6], answer([7]))])
    assert (output.response_ids, output.placement.sampled_before_pop) == ([2, 3, 6, 7, 4, 5], 3)
    assert output.response_logprobs is None and output.as_dict()["depths"].tolist() == [0, 1, 2, 3, 4, 1, 2]


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([], "at least one token"),
        ([([1], answer([]))], "at least one token"),
        ([([1], [2])], "what server_manager.generate returned"),
        ([([1], answer([2], [-1.0])), ([1], answer([3]))], "Call 1 has 1 sampled tokens and 0"),
    ],
)
def test_calls_that_cannot_be_trained_are_refused(calls, message):
    with pytest.raises((ValueError, TypeError), match=message):
        packed_output(calls)
