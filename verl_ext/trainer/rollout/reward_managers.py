"""verl's reward function and reward manager, applied to packed sequences.

A packed sequence repeats text and holds prompts, so they are shown the sampled tokens of all calls instead.
"""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, open_dict
from transformers import PreTrainedTokenizerBase
from verl import DataProto
from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase
from verl.trainer.ppo.reward import get_custom_reward_fn, load_reward_manager, resolve_reward_manager_cls

from ragen_tasks.episode import Instance, Transcript
from verl_ext.algorithms.rewards.cases import RewardError
from verl_ext.algorithms.rewards.totals import rescore
from verl_ext.config.view import RunConfig
from verl_ext.sampling import SampledCall
from verl_ext.trainer.rollout.records import PLACEMENT_FIELD, Placement


def has_verl_reward(config: RunConfig) -> bool:
    """Whether the settings under `reward.` change an episode's score."""
    manager = config.reward.reward_manager
    return bool(config.reward.custom_reward_function.path) or (manager.source, manager.name) != ("register", "naive")


class VerlReward:
    """Scores the episodes of tasks by `reward.custom_reward_function` and `reward.reward_manager`."""

    def __init__(self, config: RunConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        function = get_custom_reward_fn(config.raw)
        self._replaces, self._hang_seconds = function is not None, config.ext.hang_seconds
        self._name = "reward.custom_reward_function" if function else "reward.reward_manager"
        manager = resolve_reward_manager_cls(config.raw)
        self._manager = manager(config=config.raw, tokenizer=tokenizer, compute_score=function or _task_score)

    async def apply(self, transcript: Transcript, instance: Instance, calls: Sequence[SampledCall]) -> dict[str, Any]:
        """Make the manager's reward the transcript's score, and return the other figures that it gave."""
        extra_info = {
            **instance.get("row", {}),
            "answer": transcript.answer,
            "score": transcript.score,
            "success": transcript.success,
            "instance": instance,
            "transcript": transcript.model_copy(deep=True),
        }
        columns = {
            "data_source": transcript.task,
            "reward_model": {"ground_truth": instance.get("answers")},
            "extra_info": extra_info,
            "__num_turns__": len(calls),
        }
        sampled = [token for call in calls for token in call.reply_ids]
        data = _one_row(calls[0].prompt_ids, sampled, {name: np.array([value]) for name, value in columns.items()})
        try:
            reward, figures = await asyncio.wait_for(self._run(data), self._hang_seconds)
        except asyncio.TimeoutError:
            raise RewardError(f"{self._name} gave no answer in {self._hang_seconds:g} s (ext.hang_seconds).") from None
        rescore(transcript, reward, self._replaces)
        return figures

    async def _run(self, data: DataProto) -> tuple[float, dict[str, Any]]:
        self._manager.loop = asyncio.get_running_loop()
        try:
            result = await self._manager.run_single(data)
            reward = float(result["reward_score"])
        except (Exception, SystemExit) as error:
            raise RewardError(f"{self._name} gave no score: {type(error).__name__}: {error}") from error
        if not math.isfinite(reward):
            raise RewardError(f"{self._name} gave the score {reward}.")
        figures = result["reward_extra_info"]
        return reward, {name: value.item() if torch.is_tensor(value) else value for name, value in figures.items()}


def use_unpacking_manager(config: RunConfig) -> None:
    """Make `UnpackingManager` the reward manager. What was set before travels to it under another key."""
    with open_dict(config.reward):
        config.reward.users_reward_manager = config.reward.reward_manager
    manager = config.reward.reward_manager
    manager.source, manager.name, manager.module.path = "importlib", UnpackingManager.__name__, f"pkg://{__name__}"


class UnpackingManager(RewardManagerBase):
    """Stands before the user's manager in verl's reward workers. Only what `packed_output` made is changed."""

    def __init__(self, config: DictConfig, tokenizer: PreTrainedTokenizerBase, compute_score: Any, **more: Any) -> None:
        super().__init__(config, tokenizer, compute_score)
        users_config = config.copy()
        users_config.reward.reward_manager = config.reward.users_reward_manager
        self._manager = load_reward_manager(users_config, tokenizer, **more)

    async def run_single(self, data: DataProto) -> dict[str, Any]:
        """The reward of one episode, and the other figures of its manager."""
        if stored := data.non_tensor_batch["tool_extra_fields"][-1].get(PLACEMENT_FIELD):
            sampled = data.batch["responses"][-1, Placement(**stored).sampled_places]
            data = _one_row(data.batch["prompts"][-1].tolist(), sampled.tolist(), data[-1:].non_tensor_batch)
        return await self._manager.run_single(data)


def _task_score(extra_info: dict[str, Any], **_: Any) -> dict[str, float]:
    return {"score": extra_info["score"]}


def _one_row(prompt_ids: Sequence[int], response_ids: Sequence[int], columns: dict[str, np.ndarray]) -> DataProto:
    """What verl's agent loop workers send to a reward manager."""
    ids = torch.tensor([[*prompt_ids, *response_ids]])
    tensors = {
        "prompts": ids[:, : len(prompt_ids)],
        "responses": ids[:, len(prompt_ids) :],
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "position_ids": torch.arange(ids.shape[1])[None],
    }
    lengths = {"prompt_len": np.array([len(prompt_ids)]), "response_len": np.array([len(response_ids)])}
    return DataProto.from_dict(tensors, {**columns, **lengths})
