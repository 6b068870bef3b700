"""Refusing, before Ray starts, a run that would fail late or train wrongly."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import redirect_stdout
from heapq import nlargest
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig
from verl.trainer.ppo.utils import create_rl_dataset
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.config import HFModelConfig

from ragen_tasks.data.instances import normal_form
from ragen_tasks.episode import Episode, Instance, Task
from ragen_tasks.episode.encoding import encode_prompt, with_prefill
from ragen_tasks.episode.examples import example_tokens
from ragen_tasks.episode.rollout import open_and_close
from ragen_tasks.episode.transcript import failures_in_words
from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec
from ragen_tasks.utils.threads import gather, run_blocking
from verl_ext.algorithms.rewards.scorer import Scorer
from verl_ext.config.view import RunConfig
from verl_ext.popmask.families import longest_exact_context
from verl_ext.sampling import check_tags
from verl_ext.trainer.credit.selection import Selector
from verl_ext.trainer.dataset import TaskDataset, open_tasks
from verl_ext.trainer.launch.faults import all_faults
from verl_ext.trainer.launch.models import open_model, settle_models
from verl_ext.trainer.launch.names import check_agent_loops, check_names
from verl_ext.trainer.launch.refusals import idle_settings, refuse_uneven_ranks
from verl_ext.trainer.launch.resuming import settle_steps


def check_run(config: RunConfig) -> Iterator[str]:
    """Yield what the user should know of the run, and then raise `InputError` for all problems.

    Settings that depend on the data or the model get their values here.
    """
    model = train = None
    with all_faults() as faults:
        for check in (refuse_uneven_ranks, check_names):
            with faults:
                check(config)
        yield from idle_settings(config)
        if config.is_async:
            yield describe_async(config)
        if config.ext.tasks:
            with faults:
                train, validation = (
                    TaskDataset(
                        config.data[f"{name}_files"], config.data, config.data[f"{name}_max_samples"], config.ext
                    )
                    for name in ("train", "val")
                )
                held_out = ", held out of data.train_files" if validation.held_out else ""
                yield from check_sets(config, len(train), len(validation), held_out)
                if train.left_out:
                    yield f"{train.left_out} more are validation instances too, and are left out of training."
                refuse_copies_on_gpus(config)
            with faults:
                yield check_rewards(config)
        with faults:
            yield from check_rejection(config)
        with faults:
            model = open_model(config, "actor_rollout_ref.model")
            yield from settle_models(config, model)
        if train is not None and len(train) >= config.batch_size:
            with faults:
                yield from settle_steps(config, train)
            if model is not None:
                yield from check_tasks(config, model, train.items + validation.items)
        elif not config.ext.tasks:
            refuse_absent_files(config)
            if model is None:
                return
            rows, validation_rows = (open_own_data(config, split, model) for split in ("train", "val"))
            with faults:
                yield from check_own_data(config, rows)
            if (config.trainer.val_before_train or config.trainer.test_freq > 0) and not config.ext.allow_overlap:
                with faults:
                    refuse_overlap(prompts_of(config, rows), prompts_of(config, validation_rows))
            yield from check_sets(config, len(rows), len(validation_rows))
            yield from settle_steps(config, rows)


def describe_async(config: RunConfig) -> str:
    """What the run does about stale weights and slow episodes."""
    correction, sampler = config.algorithm.rollout_correction, config.trainer.v1.sampler
    how = f"importance weights by {correction.rollout_is}" if correction.rollout_is else "no importance weights"
    drops = sampler.max_off_policy_strategy == "drop" and sampler.max_off_policy_threshold
    slow = f"groups that span over {drops} versions are dropped" if drops else "no slow episode is dropped"
    return f"asynchronous, with {'ratios to the sampler' if correction.bypass_mode else how}; {slow}."


def check_sets(config: RunConfig, training: int, validation: int, remark: str = "") -> Iterator[str]:
    """Refuse a training set that fills no step, and give the sizes of both sets."""
    if training < config.batch_size:
        raise InputError(f"There are only {training} training instances. Lower data.train_batch_size to that.")
    yield f"{training} training instances; {validation} for validation{remark}."


def refuse_overlap(training: Iterable[str], validation: Sequence[str]) -> None:
    """Each text is the prompt of a row of the user's own dataset."""
    trained = set(map(normal_form, training))
    if shared := [text for text in validation if normal_form(text) in trained]:
        raise InputError(
            f"{len(shared)} of {len(validation)} validation prompts are trained on, such as {shared[0][:80]!r}, so "
            "validation would overstate what the model has learned. Remove them, or set ext.allow_overlap=true."
        )


def refuse_copies_on_gpus(config: RunConfig) -> None:
    """A retriever that the trainer cannot share would be opened by every worker, each time on the same GPU."""
    for name, task in open_tasks(config.ext).items():
        device = task.spec.model_dump().get("env", {}).get("device")
        if device in (None, "cpu"):
            continue
        with task.sharing() as shared:
            if not shared or len(config.ext.tasks) > 1 or config.trainer.nnodes > 1 or config.cluster_address:
                raise InputError(
                    f"{name}: with env.device={device}, each of the workers would put a copy of the index on that GPU. "
                    f"Start `verl-ext serve CORPUS --device {device}` once, and set ext.env.retriever to its URL."
                )


def check_tasks(config: RunConfig, model: HFModelConfig, items: Sequence[tuple[str, Instance]]) -> Iterator[str]:
    """Check each task's prompts and lengths against the model, and give its limits."""
    tasks = open_tasks(config.ext)
    for name, task in tasks.items():
        spec, instances = task.spec, [instance for task_name, instance in items if task_name == name]
        if not instances:
            continue
        task.prepare(None)
        check_first_prompts(config, model.tokenizer, task, instances)
        check_lengths(config, spec, model.hf_config, _example_tokens(config, model.tokenizer, task))
        turns = f"{spec.max_turns} turns of {spec.max_tokens} tokens"
        yield f"{name}: up to {turns} in a context of {spec.max_context_tokens}; memory: {spec.memory}."
    # vLLM does not start unless its cache holds a context of this length, by default the model's longest.
    server = config.rollout
    needed = (task.spec.max_context_tokens + _example_tokens(config, model.tokenizer, task) for task in tasks.values())
    server.max_model_len = server.max_model_len or max(needed)


def _example_tokens(config: RunConfig, tokenizer: Any, task: Task) -> int:
    kwargs = config.data.apply_chat_template_kwargs
    return example_tokens(task.examples, lambda messages: encode_prompt(messages, tokenizer, kwargs))


def check_first_prompts(config: RunConfig, tokenizer: Any, task: Task, instances: list[Instance]) -> None:
    """Refuse a task whose longest first prompt does not fit, or none of whose sampled instances starts."""
    # Tokenising every prompt of a large set takes long; the longest are among those with the most text.
    episodes = [
        task.episode(instance) for instance in nlargest(32, instances, key=lambda i: len(i.get("question", "")))
    ]
    run_blocking(gather(map(open_and_close, episodes)))
    spec, started = task.spec, [episode for episode in episodes if episode.is_started]
    if not started:
        failed = [episode.transcript for episode in episodes]
        raise InputError(f"{spec.task}: no episode starts.\n{failures_in_words(failed)}")
    for episode in started:
        check_tags(tokenizer, episode.tags)

    def length(episode: Episode) -> int:
        kwargs, tools = config.data.apply_chat_template_kwargs, episode.transcript.tool_schemas
        return len(
            encode_prompt(with_prefill(episode.messages(), spec.prefill), tokenizer, kwargs, tools=tools).ids or ()
        )

    prompt, instance = max((length(episode), episode.transcript.instance) for episode in started)
    prompt -= _example_tokens(config, tokenizer, task)
    if prompt > min(config.data.max_prompt_length, spec.max_context_tokens - spec.max_tokens):
        raise InputError(
            f"{spec.task}: the first prompt of instance {instance!r} has {prompt} tokens. Shorten it, or allow it: "
            f"data.max_prompt_length needs {prompt}, and ext.max_context_tokens {prompt + spec.max_tokens}."
        )


def check_rewards(config: RunConfig) -> str:
    """Try the judge, and describe the rewards."""
    rewards = config.ext.rewards
    Scorer(rewards).check_judge()
    kinds = "".join(f", {kind} x {weight:g}" for kind, weight in rewards.weights.items())
    function, manager = config.reward.custom_reward_function, config.reward.reward_manager.name
    outcome = f"{function.path}:{function.name}" if function.path else "the outcome"
    if manager != "naive":
        outcome += f" through the reward manager {manager}"
    judge = rewards.judge if isinstance(rewards.judge, str) else rewards.judge.url
    return f"rewards: {outcome}{kinds}{f'; judge: {judge}' if rewards.needs_judge else ''}."


def check_rejection(config: RunConfig) -> Iterator[str]:
    """Refuse a rule that would bias the estimator, and say how much of a step is kept."""
    selector, batch, rollouts = Selector(config), config.batch_size, config.rollouts
    rule = selector.rejection.rule
    if rule == "paper" and (config.has_critic or not config.has_own_grpo):
        raise InputError(
            "ext.rejection.rule=paper keeps single episodes by their reward, which biases a critic, and any baseline "
            "that is taken from the kept ones. Use it with algorithm.adv_estimator=grpo, no critic and "
            "algorithm.use_kl_in_reward=false, or set ext.rejection.rule=upper_bound."
        )
    if not selector.rejects:
        yield f"no rejection{'' if rule == 'none' else ', since one rollout an instance has no spread'}."
    elif (selector.mini_batch if selector.rejection.is_top_p else selector.quota) >= batch:
        yield (
            f"WARNING: rejection drops nothing. It keeps at least {selector.rejection.keep:g} of {batch} instances "
            f"(ext.rejection.keep), in mini-batches of {selector.mini_batch} "
            "(actor_rollout_ref.actor.ppo_mini_batch_size)."
        )
    elif rule == "softmax_top_p" and selector.mini_batch > (1 - selector.rejection.top_p) * batch:
        yield (
            f"WARNING: softmax_top_p drops about {1 - selector.rejection.top_p:.0%} of {batch} instances. That is "
            f"less than a mini-batch of {selector.mini_batch}, so it seldom drops any. "
            "Lower actor_rollout_ref.actor.ppo_mini_batch_size."
        )
    elif selector.rejection.is_top_p:
        yield f"rejection by {rule} keeps a multiple of {selector.mini_batch} of {batch} instances a step."
    else:
        yield f"rejection by {rule} keeps {selector.quota * rollouts} of {batch * rollouts} episodes a step."


def check_lengths(config: RunConfig, spec: TaskSpec, hf_config: PretrainedConfig, examples: int = 0) -> None:
    """Compare a task's limits, and the tokens of its examples, with those of the model and of verl."""
    served, exact = config.rollout.max_model_len, longest_exact_context(hf_config)
    limits = {
        "the model serves": served or getattr(hf_config.get_text_config(), "max_position_embeddings", None),
        "the model's RoPE changes past": exact,
    }
    for cause, limit in limits.items():
        if limit and spec.max_context_tokens + examples > limit:
            raise InputError(
                f"{spec.task} allows contexts of {spec.max_context_tokens + examples} tokens, but {cause} {limit}. "
                f"Set ext.max_context_tokens={limit - examples}."
            )
    if exact and served and served > exact:
        raise InputError(f"The model's RoPE changes past {exact}. Set actor_rollout_ref.rollout.max_model_len={exact}.")
    if config.data.max_response_length < spec.max_tokens:
        raise InputError(
            f"data.max_response_length does not limit the replies of {spec.task}, which may have {spec.max_tokens} "
            "tokens. Remove it, and set ext.max_tokens."
        )


def refuse_absent_files(config: RunConfig) -> None:
    """All that can be said of the user's own data without a tokenizer. Their own class may take any name."""
    with all_faults() as faults:
        for key in () if config.data.custom_cls.path else ("train_files", "val_files"):
            for name in [files] if isinstance(files := config.data[key], str) else files:
                if not (re.search(r"://|[*?[]", name) or Path(name).expanduser().exists()):  # a URL or a pattern
                    faults.lines.append(f"verl cannot read data.{key}={name}: there is no such file.")


def open_own_data(config: RunConfig, split: str, model: HFModelConfig) -> Sized:
    """The `train` or `val` set, as verl's trainer will open it."""
    files, limit = config.data[f"{split}_files"], config.data[f"{split}_max_samples"]
    try:
        with redirect_stdout(None):
            dataset = create_rl_dataset(files, config.data, model.tokenizer, model.processor, split == "train", limit)
            dataset[0]
    except Exception as error:
        raise InputError(f"verl cannot read data.{split}_files={files}: {type(error).__name__}: {error}") from None
    return dataset


def check_own_data(config: RunConfig, dataset: Sized) -> Iterator[str]:
    """Refuse what our engines cannot train on, and say which agent loops play."""
    rollout = config.rollout
    for key in (config.data.image_key, config.data.video_key, config.data.audio_key):
        if any(_column(dataset, key)):
            raise InputError(f"The dataset has {key}, and the pop mask is for text. Train on it without +ext=.")
    loops = sorted(set(_column(dataset, "agent_name"))) or [rollout.agent.default_agent_loop]
    check_agent_loops(config, loops)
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


def prompts_of(config: RunConfig, dataset: Sized) -> list[str]:
    """One text for each row, or none where the dataset is not verl's."""
    return [json.dumps(prompt, default=str) for prompt in _column(dataset, config.data.prompt_key)]


def _column(dataset: Sized, name: str) -> list[Any]:
    has_it = isinstance(dataset, RLHFDataset) and name in dataset.dataframe.column_names
    return list(dataset.dataframe[name]) if has_it else []  # type: ignore[attr-defined]
