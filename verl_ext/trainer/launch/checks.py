"""Refusing, before Ray starts, a run that would fail late or train wrongly."""

from collections.abc import Iterator
from heapq import nlargest
from typing import Any

from omegaconf import DictConfig, open_dict
from transformers import PretrainedConfig
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig

from ragen_tasks.episode import Episode, Instance, Script, Task, rollout
from ragen_tasks.episode.encoding import encode_prompt
from ragen_tasks.episode.transcript import failures_in_words
from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec
from ragen_tasks.utils.threads import gather, run_blocking
from verl_ext.config.derived import has_critic, has_own_grpo
from verl_ext.config.lengths import longest_response
from verl_ext.config.schema import ExtSettings
from verl_ext.popmask.guards import longest_exact_context, unsupported_reason
from verl_ext.rewards.scorer import Scorer
from verl_ext.rewards.settings import RewardSettings
from verl_ext.sampling import check_tags
from verl_ext.trainer.buffer import users_sampler
from verl_ext.trainer.checkpoints.manifest import RunIdentity, resume_point
from verl_ext.trainer.dataset import TaskDataset, open_tasks
from verl_ext.trainer.engine import MODE_VARIABLE, unfusable_reason
from verl_ext.trainer.launch.refusals import refuse_uneven_ranks, refuse_unsupported
from verl_ext.trainer.selection import Selector


def check_run(config: DictConfig, ext: ExtSettings) -> Iterator[str]:
    """Raise `InputError` for the first fault, and yield what the user should know of the run.

    Settings that depend on the data or the model get their values here.
    """
    refuse_unsupported(config, ext)
    refuse_uneven_ranks(config)
    users_sampler(config.trainer.v1.sampler.custom_sampler)
    train, validation = (
        TaskDataset(config.data[f"{name}_files"], config.data, config.data[f"{name}_max_samples"], ext)
        for name in ("train", "val")
    )
    if len(train) < config.data.train_batch_size:
        raise InputError(f"There are only {len(train)} training instances. Lower data.train_batch_size to that.")
    held_out = ", held out of data.train_files" if validation.held_out else ""
    yield f"{len(train)} training instances; {len(validation)} for validation{held_out}."
    yield from settle_steps(config, ext, len(train))

    yield check_rewards(ext.rewards)
    yield from check_rejection(config, ext)

    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    yield settle_pop_mask(config, ext, model)
    reason = unfusable_reason(model.hf_config)
    if model.use_fused_kernels is None:
        config.actor_rollout_ref.model.use_fused_kernels = reason is None
    elif model.use_fused_kernels and reason:
        raise InputError(f"Fused kernels cannot serve {model.path}: {reason}. Turn model.use_fused_kernels off.")
    for name, (spec, task) in open_tasks(ext).items():
        instances = [instance for task_name, instance in train.items + validation.items if task_name == name]
        if not instances:
            continue
        check_first_prompts(config, model.tokenizer, task, instances)
        check_lengths(config, spec, model.hf_config)
        turns = f"{spec.max_turns} turns of {spec.max_tokens} tokens"
        yield f"{name}: up to {turns} in a context of {spec.max_context_tokens}; memory: {spec.memory}."
    # vLLM does not start unless its cache holds a context of this length, by default the model's longest.
    server = config.actor_rollout_ref.rollout
    server.max_model_len = server.max_model_len or max(spec.max_context_tokens for spec, _ in open_tasks(ext).values())


def settle_steps(config: DictConfig, ext: ExtSettings, instances: int) -> Iterator[str]:
    """Fit the number of steps to that many training instances, and say where the run resumes."""
    trainer = config.trainer
    steps = trainer.total_epochs * (instances // config.data.train_batch_size)
    if steps < (trainer.total_training_steps or 0):  # verl would stop there too, with no last checkpoint or validation
        yield f"WARNING: trainer.total_epochs={trainer.total_epochs} ends the run after {steps} steps."
        trainer.total_training_steps = steps
    if folder := resume_point(config, RunIdentity.of(config, ext, instances)):
        yield f"resuming from {folder}. For a new run, set trainer.experiment_name."


def settle_pop_mask(config: DictConfig, ext: ExtSettings, actor: HFModelConfig) -> str:
    """Choose the mode that serves the actor and the critic, give it to the workers, and say which it is."""
    models, mode = [actor], ext.pop_mask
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


def check_first_prompts(config: DictConfig, tokenizer: Any, task: Task, instances: list[Instance]) -> None:
    """Refuse a task whose longest first prompt does not fit, or none of whose sampled instances starts."""
    # Tokenising every prompt of a large set takes long; the longest are among those with the most text.
    episodes = [
        task.episode(instance) for instance in nlargest(32, instances, key=lambda i: len(i.get("question", "")))
    ]
    run_blocking(gather(rollout(episode, Script([])) for episode in episodes))
    spec, started = task.spec, [episode for episode in episodes if episode.is_started]
    if not started:
        failed = [episode.transcript for episode in episodes]
        raise InputError(f"{spec.task}: no episode starts.\n{failures_in_words(failed)}")
    for episode in started:
        check_tags(tokenizer, episode.tags)

    def length(episode: Episode) -> int:
        kwargs, tools = config.data.apply_chat_template_kwargs, episode.transcript.tool_schemas
        return len(encode_prompt(episode.messages(), tokenizer, kwargs, tools=tools).ids or ())

    prompt, instance = max((length(episode), episode.transcript.instance) for episode in started)
    if prompt > min(config.data.max_prompt_length, spec.max_context_tokens - spec.max_tokens):
        raise InputError(
            f"{spec.task}: the first prompt of instance {instance!r} has {prompt} tokens. Shorten it, or allow it: "
            f"data.max_prompt_length needs {prompt}, and ext.max_context_tokens {prompt + spec.max_tokens}."
        )


def check_rewards(rewards: RewardSettings) -> str:
    """Try the judge, and describe the rewards."""
    Scorer(rewards).check_judge()
    kinds = "".join(f", {kind} x {weight:g}" for kind, weight in rewards.weights.items())
    return f"rewards: the outcome{kinds}{f'; judge: {rewards.judge}' if rewards.needs_judge else ''}."


def check_rejection(config: DictConfig, ext: ExtSettings) -> Iterator[str]:
    """Refuse a rule that would bias the estimator, and say how much of a step is kept."""
    selector, batch, rollouts = Selector(config, ext), config.data.train_batch_size, config.actor_rollout_ref.rollout.n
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
    elif (selector.mini_batch if selector.rejection.is_top_p else selector.quota) >= batch:
        yield (
            f"WARNING: rejection drops nothing. It keeps at least {selector.rejection.keep:g} of {batch} instances "
            f"(ext.rejection.keep), in mini-batches of {selector.mini_batch} "
            "(actor_rollout_ref.actor.ppo_mini_batch_size)."
        )
    elif selector.rejection.is_top_p:
        yield f"rejection by {rule} keeps a multiple of {selector.mini_batch} of {batch} instances a step."
    else:
        yield f"rejection by {rule} keeps {selector.quota * rollouts} of {batch * rollouts} episodes a step."


def check_lengths(config: DictConfig, spec: TaskSpec, hf_config: PretrainedConfig) -> None:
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
