"""How rows are dealt to ranks."""

from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st
from transfer_queue import KVBatchMeta

from verl_ext.trainer.engine.balancing import deal, keep_groups_together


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
