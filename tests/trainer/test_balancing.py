"""How rows are dealt to ranks and split into micro-batches."""

from itertools import combinations, groupby, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, TensorDict
from transfer_queue import KVBatchMeta

from verl_ext.trainer.balancing import deal, keep_groups_together
from verl_ext.trainer.micro_batches import Cost, Rows, even_parts, split


@given(st.integers(1, 4), st.integers(1, 6), st.data())
def test_each_rank_gets_equally_many_rows_with_groups_side_by_side(ranks, each, data):
    rows = ranks * each
    groups = data.draw(st.lists(st.sampled_from("abcd"), min_size=rows, max_size=rows))
    lengths = data.draw(st.lists(st.integers(11, 99), min_size=rows, max_size=rows))
    shares = deal(groups, lengths, [10] * rows, ranks)
    assert sorted(row for share in shares for row in share) == list(range(rows))
    for share in shares:
        runs = [group for group, _ in groupby(groups[row] for row in share)]
        assert len(share) == each and len(runs) == len(set(runs))


def test_groups_are_cut_only_where_that_lightens_the_busiest_rank():
    def groups_of_ranks(lengths):
        return [{"aabb"[row] for row in share} for share in deal("aabb", lengths, [100] * 4, ranks=2)]

    assert sorted(map(sorted, groups_of_ranks([150, 150, 110, 110]))) == [["a"], ["b"]]
    assert groups_of_ranks([500, 500, 110, 110]) == [{"a", "b"}] * 2


def test_a_balanced_batch_is_regrouped_and_padding_fills_the_group_that_lost_an_episode():
    before = ["a_0_0", "b_1_0", "c_0_0", "b_0_0", "c_1_0", "d_0_0", "d_1_0"]
    keys = ["pad_0_0", *reversed(before)]
    batch = KVBatchMeta(keys, [{"seq_len": 110, "prompt_len": 100, "key": key} for key in keys], "train")
    keep_groups_together(batch, before, 2, metrics := {})
    assert [tag["key"] for tag in batch.tags] == batch.keys
    pairs = {tuple(batch.keys[start : start + 2]) for start in range(0, 8, 2)}
    assert pairs == {("b_1_0", "b_0_0"), ("c_0_0", "c_1_0"), ("d_0_0", "d_1_0"), ("a_0_0", "pad_0_0")}
    assert metrics["global_seqlen/balanced_max"] == 440


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9), st.integers(1, 3)), min_size=1, max_size=7), st.data())
def test_no_other_cut_into_as_many_micro_batches_has_a_cheaper_dearest_one(rows, data):
    costs = [Cost(prompt + own, own, width) for prompt, own, width in rows]
    costs = [cost._replace(alone=cost.added + rows[0][0]) for cost in sorted(costs, key=lambda cost: cost.width)]
    count = data.draw(st.integers(1, len(costs)))

    def dearest(parts):
        """Of those that could be cut further."""
        runs = [costs[start:stop] for start, stop in parts if stop - start > 1]
        return max(((run[0].alone + sum(c.added for c in run[1:])) * run[-1].width for run in runs), default=0)

    parts = even_parts(costs, count, limit=1000)
    assert len(parts) == count and [row for part in parts for row in range(*part)] == list(range(len(costs)))
    others = combinations(range(1, len(costs)), count - 1)
    assert dearest(parts) == min(dearest(pairwise([0, *cuts, len(costs)])) for cuts in others)


@pytest.mark.parametrize(("limit", "sizes"), [(100, [9]), (70, [3, 6]), (40, [3, 3, 3]), (27, [1, 1, 1, 2, 2, 2])])
def test_a_group_stays_in_one_micro_batch_where_it_fits(monkeypatch, limit, sizes):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: None)
    monkeypatch.setattr("verl_ext.trainer.micro_batches.get_device_name", lambda: "cpu")
    rows = [[1 + group] * 21 + [10 + rollout] * 3 for rollout in range(3) for group in range(3)]  # 30 tokens a group
    columns = {"input_ids": rows, "depths": [list(range(24))] * 9, "loss_mask": [[1] * 3] * 9}
    nested = {name: torch.nested.nested_tensor(column, layout=torch.jagged) for name, column in columns.items()}
    _, parts = split(TensorDict({**nested, "max_token_len_per_gpu": NonTensorData(limit)}, 9), True, False, None)
    assert sorted(map(len, parts)) == sizes
    assert sum(len({row % 3 for row in part}) for part in parts) == (3 if limit >= 30 else 6)


@pytest.mark.parametrize(
    ("depths", "loss_mask", "message"),
    [([0, 1], [1], "do not line up"), ([1, 2, 3], [1], "do not line up"), ([0, 1, 1], [1, 1], "follow its parent")],
)
def test_rows_that_pack_did_not_make_are_refused(depths, loss_mask, message):
    columns = {"input_ids": [5, 6, 7], "depths": depths, "loss_mask": loss_mask}
    nested = {name: torch.nested.nested_tensor([row], layout=torch.jagged) for name, row in columns.items()}
    with pytest.raises(RuntimeError, match=message):
        Rows.of(TensorDict(nested, batch_size=1), pops=True)
