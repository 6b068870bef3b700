"""The checks of a `+ext=pop_mask` run's dataset, which is verl's or the user's."""

import json
from collections.abc import Iterator, Sized
from contextlib import redirect_stdout
from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.utils import create_rl_dataset
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.config import HFModelConfig

from ragen_tasks.errors import InputError
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer.launch.names import check_agent_loops


def open_own_data(config: DictConfig, split: str, model: HFModelConfig) -> Sized:
    """The `train` or `val` set, as verl's trainer will open it."""
    files, limit = config.data[f"{split}_files"], config.data[f"{split}_max_samples"]
    try:
        with redirect_stdout(None):
            dataset = create_rl_dataset(files, config.data, model.tokenizer, model.processor, split == "train", limit)
            dataset[0]
    except Exception as error:
        raise InputError(f"verl cannot read data.{split}_files={files}: {type(error).__name__}: {error}") from None
    return dataset


def check_own_data(config: DictConfig, ext: ExtSettings, dataset: Sized) -> Iterator[str]:
    """Refuse what our engines cannot train on, and say which agent loops play."""
    rollout = config.actor_rollout_ref.rollout
    for key in (config.data.image_key, config.data.video_key, config.data.audio_key):
        if any(_column(dataset, key)):
            raise InputError(f"The dataset has {key}, and the pop mask is for text. Train on it without +ext=.")
    loops = sorted(set(_column(dataset, "agent_name"))) or [rollout.agent.default_agent_loop]
    check_agent_loops(config, loops, ext)
    tools = rollout.multi_turn
    asks_for_tools = tools.enable or tools.tool_config_path or tools.function_tool_path
    if asks_for_tools and loops == ["single_turn_agent"] and isinstance(dataset, RLHFDataset):
        raise InputError(
            "actor_rollout_ref.rollout.multi_turn would have no effect on single_turn_agent. "
            "Set actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent."
        )
    reward = config.reward.custom_reward_function
    named = f"{reward.path}:{reward.name}" if reward.path else "the loop's own, or verl's for each data_source"
    yield f"agent loop: {', '.join(loops)}; reward: {named}."


def prompts_of(config: DictConfig, dataset: Sized) -> list[str]:
    """One text for each row, or none where the dataset is not verl's."""
    return [json.dumps(prompt, default=str) for prompt in _column(dataset, config.data.prompt_key)]


def _column(dataset: Sized, name: str) -> list[Any]:
    has_it = isinstance(dataset, RLHFDataset) and name in dataset.dataframe.column_names
    return list(dataset.dataframe[name]) if has_it else []  # type: ignore[attr-defined]
