"""The outputs of users' own agent loops under `+ext=pop_mask`, without Ray."""

import asyncio

import numpy as np
import pytest
import torch
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.reward import load_reward_manager
from verl.workers.rollout.replica import TokenOutput

from support.tiny_model import tiny_tokenizer
from support.verl_runs import compose_config
from verl_ext.config.view import RunConfig
from verl_ext.trainer import packed_output
from verl_ext.trainer.rollout import reward_managers
from verl_ext.trainer.rollout.records import adopt_rows, record_of


def row(mask, reward=0.5):
    scores = torch.tensor([0.0] * (len(mask) - 1) + [reward])
    return {"prompts": torch.tensor([7, 8]), "loss_mask": torch.tensor(mask), "rm_scores": scores, "extra_fields": {}}


def test_a_tool_agents_row_becomes_a_record():
    record = record_of("uid_3_0", row([1, 1, 0, 0, 1, 0]), step=1)
    assert (record.sample, record.packed_tokens, record.sampled_places) == (3, 8, [0, 1, 4])
    assert ([turn.reward for turn in record.transcript.turns], record.sampled_before_pop, record.failure) == (
        [0, 0.5],
        3,
        None,
    )


def test_a_row_without_a_number_or_a_sampled_token_fails():
    assert record_of("uid_0_0", row([1], float("nan")), step=1).failure == "its reward is nan"
    assert "no sampled token" in record_of("uid_0_0", row([0]), step=1).failure


def test_several_outputs_for_one_episode_are_refused():
    with pytest.raises(RuntimeError, match="packed_output"):
        adopt_rows(KVBatchMeta(partition_id="train", keys=["uid_0_0", "uid_0_1"], tags=[{}, {}]))


def test_the_users_reward_reads_the_replies_of_a_packed_sequence_in_the_order_of_the_calls():
    tokenizer = tiny_tokenizer(["some text"])
    texts = [("ask more", "first "), ("ask", "second")]
    calls = [(tokenizer.encode(prompt), TokenOutput(token_ids=tokenizer.encode(reply))) for prompt, reply in texts]
    output = packed_output(calls)
    config = compose_config("+ext=pop_mask", "reward.custom_reward_function.path=pkg://support.verl_rewards")
    reward_managers.use_unpacking_manager(RunConfig(config))

    async def seen(extra_fields):
        columns = {"data_source": "mine", "reward_model": {"ground_truth": "yes"}, "tool_extra_fields": extra_fields}
        columns["extra_info"] = {"answer": None, "score": None}
        columns = {name: np.array([value]) for name, value in columns.items()}
        data = reward_managers._one_row(output.prompt_ids, output.response_ids, columns)
        return (await load_reward_manager(config, tokenizer).run_single(data))["reward_extra_info"]["seen"][1]

    assert asyncio.run(seen(output.extra_fields)) == "first second"
    assert asyncio.run(seen({})) == tokenizer.decode(output.response_ids) != "first second"
