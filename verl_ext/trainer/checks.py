"""Refusing, before Ray starts, a run that would fail late or train wrongly."""

from collections.abc import Iterator
from contextlib import closing
from heapq import nlargest
from typing import Any

from omegaconf import DictConfig, open_dict
from verl.utils.config import omega_conf_to_dataclass

from ragen_tasks.episode import Instance, Task
from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec
from verl_ext.config.lengths import longest_response
from verl_ext.config.schema import ExtSettings
from verl_ext.popmask.guards import longest_exact_context, unsupported_reason
from verl_ext.rewards.scorer import Scorer
from verl_ext.rewards.settings import RewardSettings
from verl_ext.sampling import Prompter
from verl_ext.trainer.checkpoints import RunIdentity, resume_point
from verl_ext.trainer.dataset import TaskDataset, open_tasks
from verl_ext.trainer.engine import MODE_VARIABLE, unfusable_reason
from verl_ext.trainer.refusals import refuse_uneven_ranks, refuse_unsupported
from verl_ext.trainer.selection import Selector, has_critic, has_own_grpo


def check_run(config: DictConfig) -> Iterator[str]:
    """Raise `InputError` for the first fault, and yield what the user should know of the run.

    Settings that depend on the data or the model get their values here.
    """
    refuse_unsupported(config)
    refuse_uneven_ranks(config)
    ext = ExtSettings.of(config.ext)
    train, validation = (
        TaskDataset(config.data[f"{name}_files"], config.data, config.data[f"{name}_max_samples"])
        for name in ("train", "val")
    )
    if len(train) < config.data.train_batch_size:
        raise InputError(f"There are only {len(train)} training instances. Lower data.train_batch_size to that.")
    held_out = ", held out of data.train_files" if validation.held_out else ""
    yield f"{len(train)} training instances; {len(validation)} for validation{held_out}."
    yield from settle_steps(config, len(train))

    yield check_rewards(ext.rewards)
    yield from check_rejection(config)

    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    yield settle_pop_mask(config, model)
    reason = unfusable_reason(model.hf_config)
    if model.use_fused_kernels is None:
        config.actor_rollout_ref.model.use_fused_kernels = reason is None
    elif model.use_fused_kernels and reason:
        raise InputError(f"Fused kernels cannot serve {model.path}: {reason}. Turn model.use_fused_kernels off.")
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
        check_lengths(config, spec, model.hf_config)
        turns = f"{spec.max_turns} turns of {spec.max_tokens} tokens"
        yield f"{name}: up to {turns} in a context of {spec.max_context_tokens}."
    # vLLM does not start unless its cache holds a context of this length, by default the model's longest.
    rollout = config.actor_rollout_ref.rollout
    rollout.max_model_len = rollout.max_model_len or max(
        spec.max_context_tokens for spec, _ in open_tasks(ext).values()
    )


def settle_steps(config: DictConfig, instances: int) -> Iterator[str]:
    trainer = config.trainer
    steps = trainer.total_epochs * (instances // config.data.train_batch_size)
    if steps < (trainer.total_training_steps or 0):  # verl would stop there too, with no last checkpoint or validation
        yield f"WARNING: trainer.total_epochs={trainer.total_epochs} ends the run after {steps} steps."
        trainer.total_training_steps = steps
    if folder := resume_point(config, RunIdentity.of(config, instances)):
        yield f"resuming from {folder}. For a new run, set trainer.experiment_name."


def settle_pop_mask(config: DictConfig, actor: Any) -> str:
    models, mode = [actor], ExtSettings.of(config.ext).pop_mask
    if has_critic(config) and config.critic.model.path != actor.path:
        models.append(omega_conf_to_dataclass(config.critic.model))
    obstacle = next((f"{m.path}: {reason}" for m in models if (reason := unsupported_reason(m.hf_config))), None)
    if obstacle and mode in ("tree", "off"):
        raise InputError(f"The pop mask cannot serve {obstacle}. Set ext.pop_mask=auto or replay.")
    if mode == "auto":
        mode = "replay" if obstacle else "tree"
    config.ext.pop_mask = mode
    with open_dict(config):
        config.ray_kwargs.ray_init.runtime_env.env_vars[MODE_VARIABLE] = mode  # an engine sees no `ext`
    why = f", since no mask can serve {obstacle}" if obstacle else ", as a control" if mode == "off" else ""
    return f"pop mask: {mode}{why}."


def _check_prompt(prompter: Prompter, task: Task, instance: Instance) -> int:
    """The length of an instance's first prompt."""
    with closing(task.start(instance, 0)) as episode:
        prompter.check_tags(episode.tags)
        return len(prompter.encode(episode.messages()).ids)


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
    """Hold the longest context against the model, and the longest row against verl's limit."""
    served, exact = config.actor_rollout_ref.rollout.max_model_len, longest_exact_context(hf_config)
    limits = {
        "the model serves": served or getattr(hf_config.get_text_config(), "max_position_embeddings", None),
        "the model's RoPE changes past": exact,
    }
    for cause, limit in limits.items():
        if limit and spec.max_context_tokens > limit:
            raise InputError(
                f"{spec.task} allows contexts of {spec.max_context_tokens} tokens, but {cause} {limit}. "
                f"Set ext.max_context_tokens={limit}."
            )
    if exact and served and served > exact:
        raise InputError(f"The model's RoPE changes past {exact}. Set actor_rollout_ref.rollout.max_model_len={exact}.")
    if (response := longest_response(spec)) > config.data.max_response_length:
        raise InputError(
            f"{spec.task}: a row holds popped text too, and can reach {response} tokens after its prompt. "
            f"Set data.max_response_length={response}, or lower ext.max_turns or ext.max_tokens."
        )
