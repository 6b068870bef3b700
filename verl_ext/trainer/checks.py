"""Refusing, before Ray starts, a run that would fail late or train wrongly."""

from collections.abc import Iterator
from contextlib import closing
from heapq import nlargest
from typing import Any

import verl
from omegaconf import DictConfig, OmegaConf
from verl.utils.config import omega_conf_to_dataclass

from ragen_tasks.episode import Instance, Task
from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec
from verl_ext.config.lengths import longest_response
from verl_ext.config.schema import ExtSettings
from verl_ext.popmask.guards import unsupported_reason
from verl_ext.rewards.scorer import Scorer
from verl_ext.rewards.settings import RewardSettings
from verl_ext.trainer import NAME
from verl_ext.trainer.dataset import TaskDataset, open_tasks
from verl_ext.trainer.sampling import Prompter
from verl_ext.trainer.selection import Selector, has_critic, has_own_grpo

VERL_VERSION = "0.9.1"

_NO_SEQUENCE_PARALLELISM = ((1,), "sequence parallelism bypasses the pop mask")
_FSDP_ONLY = (("fsdp", "fsdp2"), "the pop mask is in the FSDP engine")
_SYNCHRONOUS = "episodes are packed by our subclass of the synchronous v1 trainer"

#: For each setting, the values that work and why others do not.
_SUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "trainer.use_v1": ((True,), _SYNCHRONOUS),
    "trainer.v1.trainer_mode": ((NAME,), _SYNCHRONOUS),
    "actor_rollout_ref.actor.strategy": _FSDP_ONLY,
    "actor_rollout_ref.ref.strategy": _FSDP_ONLY,
    "critic.strategy": _FSDP_ONLY,
    "actor_rollout_ref.actor.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "actor_rollout_ref.ref.fsdp_config.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "critic.fsdp.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "reward.reward_model.enable": ((False,), "episodes bring their own rewards"),
    "distillation.enabled": ((False,), "the teacher would read packed rows without the pop mask"),
}


def check_run(config: DictConfig) -> Iterator[str]:
    """Raise `InputError` for the first fault, and yield what the user should know of the run."""
    check_settings(config)
    ext = ExtSettings.of(config.ext)
    train, validation = (
        TaskDataset(config.data[f"{name}_files"], config.data, config.data[f"{name}_max_samples"])
        for name in ("train", "val")
    )
    if len(train) < config.data.train_batch_size:
        raise InputError(f"There are only {len(train)} training instances. Lower data.train_batch_size to that.")
    held_out = ", held out of data.train_files" if validation.held_out else ""
    yield f"{len(train)} training instances; {len(validation)} for validation{held_out}."

    yield check_rewards(ext.rewards)
    yield from check_rejection(config)

    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    if reason := unsupported_reason(model.hf_config):
        raise InputError(
            f"The pop mask cannot serve {model.path}: {reason}. Choose another actor_rollout_ref.model.path."
        )
    prompter = Prompter(model.tokenizer, config.data.apply_chat_template_kwargs)
    for name, (spec, task) in open_tasks(ext).items():
        instances = [instance for task_name, instance in train.items + validation.items if task_name == name]
        # Tokenising every prompt of a large set takes long; the longest are among those with the most text.
        longest = nlargest(32, instances, key=lambda i: len(i.get("question", "")))
        if not longest:
            continue
        prompt, instance = max((_check_prompt(prompter, task, i), i["id"]) for i in longest)
        if prompt > min(config.data.max_prompt_length, spec.max_context_tokens - spec.max_tokens):
            raise InputError(
                f"{name}: the first prompt of instance {instance!r} has {prompt} tokens. Shorten it, or allow it: "
                f"data.max_prompt_length needs {prompt}, and ext.max_context_tokens {prompt + spec.max_tokens}."
            )
        check_lengths(config, spec, model.hf_config.get_text_config())
        yield (
            f"{name}: up to {spec.max_turns} turns of {spec.max_tokens} tokens in a context of "
            f"{spec.max_context_tokens}; pop mask: {'off, as a control' if ext.pop_mask == 'off' else 'tree'}."
        )


def _check_prompt(prompter: Prompter, task: Task, instance: Instance) -> int:
    """The length of an instance's first prompt."""
    with closing(task.start(instance, 0)) as episode:
        prompter.check_tags(episode.tags)
        return len(prompter.encode(episode.messages()).ids)


def check_settings(config: DictConfig) -> None:
    if verl.__version__ != VERL_VERSION:
        raise InputError(f"verl {verl.__version__} is not supported. Run: pip install verl=={VERL_VERSION}")
    for key, (values, reason) in _SUPPORTED.items():
        if (value := OmegaConf.select(config, key, default=values[0])) not in values:
            raise InputError(f"{key}={value} is not supported: {reason}. Use {' or '.join(map(str, values))}.")


def check_rewards(rewards: RewardSettings) -> str:
    Scorer(rewards).check_judge()
    kinds = "".join(f", {kind} x {weight:g}" for kind, weight in rewards.weights.items())
    return f"rewards: the outcome{kinds}{f'; judge: {rewards.judge}' if rewards.needs_judge else ''}."


def check_rejection(config: DictConfig) -> Iterator[str]:
    selector, batch, rollouts = Selector(config), config.data.train_batch_size, config.actor_rollout_ref.rollout.n
    rule = selector.rejection.rule
    if rule == "paper" and (has_critic(config) or not has_own_grpo(config)):
        raise InputError(
            "ext.rejection.rule=paper keeps single episodes by their reward, which biases a critic, and any baseline "
            "that is taken from the kept ones. Use it with algorithm.adv_estimator=grpo, no critic and "
            "algorithm.use_kl_in_reward=false, or set ext.rejection.rule=upper_bound."
        )
    if rollouts == 1 and has_own_grpo(config):
        yield "WARNING: GRPO learns nothing from the outcome of one rollout. Raise actor_rollout_ref.rollout.n."
    if not selector.rejects:
        yield f"no rejection{'' if rule == 'none' else ', since one rollout an instance has no spread'}."
    elif (selector.mini_batch if rule == "top_p" else selector.quota) >= batch:
        yield (
            f"WARNING: rejection drops nothing. It keeps at least {selector.rejection.keep:g} of {batch} instances "
            f"(ext.rejection.keep), in mini-batches of {selector.mini_batch} "
            "(actor_rollout_ref.actor.ppo_mini_batch_size)."
        )
    elif rule == "top_p":
        yield f"rejection by top_p keeps a multiple of {selector.mini_batch} of {batch} instances a step."
    else:
        yield f"rejection by {rule} keeps {selector.quota * rollouts} of {batch * rollouts} episodes a step."


def check_lengths(config: DictConfig, spec: TaskSpec, hf_config: Any) -> None:
    """Hold the longest context and the longest row against verl's limits, which otherwise assert mid-run."""
    parts = config.actor_rollout_ref
    model_length = parts.rollout.max_model_len or getattr(hf_config, "max_position_embeddings", None)
    if model_length and spec.max_context_tokens > model_length:
        raise InputError(
            f"{spec.task} allows contexts of {spec.max_context_tokens} tokens, but the model serves {model_length}. "
            f"Set ext.max_context_tokens={model_length}."
        )

    response = longest_response(spec)
    row = config.data.max_prompt_length + response
    needs = {"data.max_response_length": response}
    if parts.actor.use_dynamic_bsz:
        needs["actor_rollout_ref.actor.ppo_max_token_len_per_gpu"] = row
        needs["actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu"] = row
    if parts.ref.log_prob_use_dynamic_bsz:
        needs["actor_rollout_ref.ref.log_prob_max_token_len_per_gpu"] = row
    if has_critic(config):  # whatever its other settings say, the critic batches by this number
        needs["critic.ppo_infer_max_token_len_per_gpu"] = row
    fixes = [f"{key}={n}" for key, n in needs.items() if OmegaConf.select(config, key) < n]
    if fixes:
        raise InputError(
            f"{spec.task}: a row holds popped text too, and can reach {response} tokens after its prompt. "
            f"Set {' '.join(fixes)}, or lower ext.max_turns, ext.max_tokens or the size of observations."
        )
