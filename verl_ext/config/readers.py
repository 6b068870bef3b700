"""Who reads each of verl's settings in a `+ext=` run. verl itself accepts many that nothing reads.

tests/trainer/test_readers.py fails if a key of verl's is missing here, or if verl's source does not bear an entry out.
"""

import re
from collections.abc import Callable
from fnmatch import translate
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from verl_ext.config.view import RunConfig

Condition = Callable[[RunConfig], bool]


class Reader(NamedTuple):
    """What is known of some keys."""

    keys: str  # patterns between spaces. Each also covers the keys below it, and `~` is `actor_rollout_ref`
    is_heeded: Condition  # whether their values hold in this run
    otherwise: str = ""  # why not, and what to do
    only_tunes: bool = False  # they set no more than the speed, memory or bookkeeping of a part that is off


def always(_: RunConfig) -> bool:
    """For keys that every run reads."""
    return True


def never(_: RunConfig) -> bool:
    """For keys that no run reads."""
    return False


def _is(key: str, *values: object) -> Condition:
    return lambda config: config.select(key) in values


def _either(*conditions: Condition) -> Condition:
    return lambda config: any(condition(config) for condition in conditions)


def _equal(*keys: str) -> Condition:
    return lambda config: len({config.select(key) for key in keys}) == 1


def _has_tasks(config: RunConfig) -> bool:
    return bool(config.ext.tasks)


def _has_own_data(config: RunConfig) -> bool:
    return not config.ext.tasks


def _has_own_code(config: RunConfig) -> bool:
    """Whether code of the user's is given the config, and so may read keys that verl does not have."""
    modules = config.worker_variables.VERL_USE_EXTERNAL_MODULES
    return bool(
        "," in modules
        or config.trainer.checkpoint_callback_class
        or config.reward.reward_manager.source == "importlib"
        or config.rollout.agent.agent_loop_config_path
        or config.data.custom_cls.name not in (None, "TaskDataset")
    )


def _validation_agrees(config: RunConfig) -> bool:
    sampling = config.rollout.val_kwargs
    return sampling.do_sample == (sampling.temperature > 0)


def _discounts_turns(config: RunConfig) -> bool:
    return bool(config.ext.bi_level_gae or config.ext.gigpo)


def _has_reference(config: RunConfig) -> bool:
    """Under LoRA the actor without its adapter serves. A teacher takes the reference's settings."""
    has_kl = config.algorithm.use_kl_in_reward or config.actor.use_kl_loss
    has_lora = config.model.lora_rank > 0 or config.model.lora_adapter_path
    return config.teacher is not None or (has_kl and not has_lora)


def _estimator(*names: str) -> Condition:
    return _either(_is("algorithm.adv_estimator", *names), _has_own_code)


def _loss(name: str, keys: str) -> Reader:
    return Reader(keys, _is("~.actor.policy_loss.loss_mode", name), f"it is for actor.policy_loss.loss_mode={name}")


_V1 = "verl 0.9.1's colocated trainers never read it"
_WITH_VLLM = _is("~.rollout.name", "vllm")
_DYNAMIC = _is("~.actor.use_dynamic_bsz", True)
_HAS_CRITIC = attrgetter("has_critic")
_IS_ASYNC = attrgetter("is_async")
_TEACHER = "distillation.teacher_models.teacher_model"
_OWN_LOOP = "To train with verl's dataset and agent loops, use +ext=pop_mask"

#: The first entry that matches a key decides.
READERS = (
    # Ours. The schema refuses what it does not know.
    Reader("ext.tasks ext.device ext.pop_mask ext.max_failed_share ext.hang_seconds ext.rejection", always),
    Reader("ext.recipe ext.max_gap ext.allow_overlap", always),
    Reader("ext.turn_gamma", _discounts_turns, "it is for ext.bi_level_gae=true or ext.gigpo"),
    Reader("ext data.ext", _has_tasks, "it is for tasks, and +ext=pop_mask has none"),
    # Keys that look as if they shaped training, and that nothing reads.
    Reader("custom_reward_function sandbox_fusion reward_model", never, "it is a key of older verls. Use reward.*"),
    Reader("~.actor.grad_clip", _equal("~.actor.grad_clip", "~.actor.optim.clip_grad"), "set actor.optim.clip_grad"),
    Reader("critic.grad_clip", _equal("critic.grad_clip", "critic.optim.clip_grad"), "set critic.optim.clip_grad"),
    Reader("~.rollout.do_sample", never, "training always samples, at rollout.temperature"),
    Reader("~.rollout.val_kwargs.do_sample", _validation_agrees, "validation is greedy if val_kwargs.temperature=0"),
    Reader("~.rollout.repetition_penalty", _is("~.rollout.repetition_penalty", 1), "verl always samples with 1"),
    Reader("~.rollout.enable_rollout_routing_replay", never, "packed sequences carry no routes"),
    Reader("*.fsdp_config.dtype critic.fsdp.dtype", never, "set mixed_precision.param_dtype beside it"),
    Reader("~.model.lora.merge critic.model.lora.merge", always),
    Reader("*.model.lora", never, "it is Megatron's. FSDP reads model.lora_rank, lora_alpha and target_modules"),
    Reader("algorithm.use_pf_ppo algorithm.pf_ppo", never, "verl would give episodes the advantages of others"),
    Reader("algorithm.rollout_correction.loss_type", never, "set actor.policy_loss.rollout_correction.loss_type"),
    Reader("algorithm.gdpo_* skip ~.rollout.over_sample_rate ~.actor.freeze_vision_tower", never, "it is unsupported"),
    Reader("~.actor.rollout_n ~.ref.rollout_n critic.rollout_n", never, "set actor_rollout_ref.rollout.n"),
    Reader("trainer.device", lambda config: config.trainer.device == config.device, "set ext.device"),
    Reader("data.tokenizer", never, "set actor_rollout_ref.model.tokenizer_path"),
    Reader("*.optim.total_training_steps", never, "verl replaces it by trainer.total_training_steps"),
    Reader("~.rollout.agent.custom_async_server ~.rollout.multi_turn.num_repeat_rollouts", never, _V1),
    Reader("~.rollout.disaggregation", never, "the trainer samples on the GPUs that it trains on"),
    Reader("*.model.mtp ~.rollout.mtp", never, "multi-token prediction needs Megatron"),
    # Keys that only tune, and that nothing reads.
    Reader("reward.reward_model.rollout.disaggregation *.multi_stage_wake_up", never, _V1, True),
    Reader("reward.reward_model", _is("reward.reward_model.enable", True), "the run has no reward model", True),
    Reader("distillation.distillation_loss.*topk* distillation.*.log_prob_min_clamp", never, "it is for top-k", True),
    Reader(
        f"distillation.enabled distillation.distillation_loss {_TEACHER}.model_path {_TEACHER}.inference.temperature",
        lambda config: config.teacher is not None,
        "the run has no teacher",
        True,
    ),
    Reader("distillation", never, "a teacher has no servers or GPUs of its own, and runs as the reference does", True),
    Reader("*.use_prefix_grouper", never, "shared prefixes are always computed once", True),
    Reader("*.use_remove_padding *.pad_to_length *.pad_to_length_bucket", never, "our engines never pad", True),
    Reader("~.actor.use_fused_kernels", never, "set actor_rollout_ref.model.use_fused_kernels", True),
    Reader(
        "critic.ppo_max_token_len_per_gpu critic.forward_*", never, "set critic.ppo_infer_max_token_len_per_gpu", True
    ),
    Reader("*.turbo_config *.tiled_mlp ~.nccl_timeout ~.hybrid_engine", never, _V1, True),
    Reader(
        "~.rollout.engine_kwargs.sglang ~.rollout.engine_kwargs.trtllm",
        _is("~.rollout.name", "sglang", "trtllm"),
        "it is for another rollout server",
        True,
    ),
    Reader(
        "trainer.balance_batch trainer.esi_redundant_time trainer.ray_wait_register_center_timeout", never, _V1, True
    ),
    Reader("trainer.v1.separate_async data.return_raw_input_ids", never, _V1, True),
    Reader("trainer.v1.colocate_async trainer.v1.sampler.max_off_policy_*", _IS_ASYNC, "the run is synchronous", True),
    # The dataset, the agent loop and the reward.
    Reader(
        "data.train_files data.val_files data.*_max_samples data.*_batch_size data.shuffle data.validation_shuffle "
        "data.seed data.dataloader_num_workers data.custom_cls data.apply_chat_template_kwargs data.max_prompt_length",
        always,
    ),
    Reader(
        "data.use_shm data.prompt_key data.return_* data.filter_* data.truncation data.image_* data.video_key "
        "data.audio_key data.mm_processor_kwargs data.tool_config_path data.function_tool_path data.cache_dir "
        "data.need_tools_kwargs",
        _has_own_data,
        f"tasks read their own files, and write their own prompts. {_OWN_LOOP}",
    ),
    Reader("data.max_response_length", _has_own_data, "ext.max_tokens limits a reply, and nothing an episode", True),
    Reader("data.trust_remote_code", never, "set actor_rollout_ref.model.trust_remote_code", True),
    Reader("data.reward_fn_key", never, "verl's reward managers always read the column data_source"),
    Reader(
        "~.rollout.multi_turn",
        _has_own_data,
        f"a task has its own turns and tools. Set ext.max_turns or ext.tools. {_OWN_LOOP}",
    ),
    Reader(
        "~.rollout.response_length",
        _either(_has_own_data, _equal("~.rollout.response_length", "data.max_response_length")),
        "a task limits each reply. Set ext.max_tokens",
    ),
    Reader(
        "~.rollout.prompt_length",
        _either(_has_own_data, _equal("~.rollout.prompt_length", "data.max_prompt_length")),
        "a task limits the whole context. Set ext.max_context_tokens",
    ),
    Reader("reward.num_workers", _has_own_data, "episodes are scored where they are played", True),
    Reader(
        "reward.sandbox_fusion",
        lambda config: _has_own_data(config) and not config.reward.custom_reward_function.path,
        "only verl's built-in reward functions run code there",
    ),
    Reader("reward.custom_reward_function.path", always),
    Reader(
        "reward.custom_reward_function",
        lambda config: bool(config.reward.custom_reward_function.path),
        "set reward.custom_reward_function.path too",
    ),
    Reader(
        "reward.reward_manager.module",
        _is("reward.reward_manager.source", "importlib"),
        "set reward.reward_manager.source=importlib too",
    ),
    Reader(
        "reward.reward_kwargs",
        lambda config: config.reward.reward_manager.name != "naive",
        "the naive reward manager takes none. For DAPO's length penalty, set reward.reward_manager.name=dapo",
    ),
    Reader("reward.reward_manager", always),
    # The algorithm. A coefficient of 0 for a term that is off says the same twice.
    Reader("algorithm.gamma", _estimator("gae", "reinforce_plus_plus"), "this estimator does not discount"),
    Reader("algorithm.lam", _estimator("gae"), "it is for algorithm.adv_estimator=gae"),
    Reader(
        "algorithm.norm_adv_by_std_in_grpo",
        _estimator("grpo", "grpo_vectorized", "grpo_passk"),
        "it is for algorithm.adv_estimator=grpo",
    ),
    Reader(
        "algorithm.kl_ctrl.horizon algorithm.kl_ctrl.target_kl",
        attrgetter("has_adaptive_kl"),
        "the KL term is not adaptive",
    ),
    Reader(
        "algorithm.kl_penalty algorithm.kl_ctrl",
        _either(_is("algorithm.use_kl_in_reward", True), _is("algorithm.kl_ctrl.kl_coef", 0)),
        "it is for algorithm.use_kl_in_reward=true. The KL term in the loss has actor.kl_loss_coef",
    ),
    Reader(
        "~.actor.kl_loss_*",
        _either(_is("~.actor.use_kl_loss", True), _is("~.actor.kl_loss_coef", 0)),
        "it is for actor_rollout_ref.actor.use_kl_loss=true",
    ),
    Reader(
        "algorithm.filter_groups.enable",
        _is("trainer.v1.sampler.custom_sampler.path", None),
        "verl leaves filtering to a custom sampler",
    ),
    Reader("algorithm.filter_groups", _is("algorithm.filter_groups.enable", True), "the filter is not enabled", True),
    Reader(
        "algorithm.rollout_correction.rollout_*",
        lambda config: config.rollout.calculate_log_probs and not config.algorithm.rollout_correction.bypass_mode,
        "it needs rollout.calculate_log_probs=true and algorithm.rollout_correction.bypass_mode=false",
    ),
    Reader("algorithm.adv_estimator algorithm.use_kl_in_reward algorithm.rollout_correction.bypass_mode", always),
    Reader(
        "~.actor.clip_ratio",
        _either(
            _is("~.actor.clip_ratio_low", None),
            _is("~.actor.clip_ratio_high", None),
            _equal("~.actor.clip_ratio", "~.actor.clip_ratio_low"),
        ),
        "actor.clip_ratio_low and clip_ratio_high are used in its place. Set those",
    ),
    _loss("sapo", "~.actor.tau_*"),
    _loss("clip_cov", "~.actor.policy_loss.clip_cov_*"),
    _loss("kl_cov", "~.actor.policy_loss.kl_cov_ratio ~.actor.policy_loss.ppo_kl_coef"),
    _loss("dro", "~.actor.policy_loss.dro_beta"),
    Reader(
        "~.actor.optim.min_lr_ratio ~.actor.optim.num_cycles",
        _either(_is("~.actor.optim.lr_scheduler_type", "cosine"), _is("~.actor.optim.warmup_style", "cosine")),
        "it is for actor.optim.lr_scheduler_type=cosine",
    ),
    # Parts that a run may lack.
    Reader("critic.enable", always),
    Reader(
        "critic.optim critic.cliprange_value", _HAS_CRITIC, "the run has no critic. Set algorithm.adv_estimator=gae"
    ),
    Reader("critic trainer.max_critic_ckpt_to_keep", _HAS_CRITIC, "the run has no critic", True),
    Reader("~.ref", _has_reference, "the run loads no reference model", True),
    Reader(
        "~.model.lora_alpha ~.model.target_modules ~.model.exclude_modules",
        lambda config: config.model.lora_rank > 0,
        "the model has no LoRA. Set actor_rollout_ref.model.lora_rank",
    ),
    Reader(
        "~.actor.ppo_micro_batch_size* ~.rollout.log_prob_micro_batch_size*",
        lambda config: not _DYNAMIC(config),
        "passes are sized by actor.ppo_max_token_len_per_gpu, unless actor.use_dynamic_bsz=false",
        True,
    ),
    Reader(
        "~.rollout.name ~.rollout.mode ~.rollout.n ~.rollout.temperature ~.rollout.top_? ~.rollout.val_kwargs "
        "~.rollout.seed ~.rollout.full_determinism ~.rollout.dtype ~.rollout.ignore_eos ~.rollout.max_num_seqs "
        "~.rollout.max_model_len ~.rollout.calculate_log_probs ~.rollout.log_prob* ~.rollout.logprobs_mode "
        "~.rollout.agent ~.rollout.trace ~.rollout.n_gpus_per_node ~.rollout.tensor_model_parallel_size "
        "~.rollout.custom",
        always,
    ),
    Reader("~.rollout.quantization*", _WITH_VLLM, "only vLLM quantizes"),
    Reader("~.rollout", lambda config: not _is("~.rollout.name", "transformers")(config), "the run has no vLLM", True),
    Reader(
        "trainer.resume_from_path",
        _is("trainer.resume_mode", "resume_path"),
        "it is for trainer.resume_mode=resume_path",
        True,
    ),
    Reader(
        "trainer.v1.sampler.sampler_kwargs",
        lambda config: bool(config.trainer.v1.sampler.custom_sampler.path),
        "it is for a trainer.v1.sampler.custom_sampler",
    ),
    # verl builds these sections into dataclasses, which refuse a key that they do not have, or hands them on whole.
    Reader("~.actor ~.model global_profiler transfer_queue ray_kwargs hydra model_engine", always),
    Reader(
        "trainer.total_* trainer.project_name trainer.experiment_name trainer.logger trainer.log_val_generations "
        "trainer.*_data_dir trainer.nnodes trainer.n_gpus_per_node trainer.save_freq trainer.test_freq "
        "trainer.resume_mode trainer.checkpoint_callback_class trainer.val_before_train trainer.val_only "
        "trainer.critic_warmup trainer.default_*_dir trainer.del_local_ckpt_after_load trainer.max_actor_ckpt_to_keep "
        "trainer.remove_previous_ckpt_in_save trainer.wandb_proxy trainer.use_v1 "
        "trainer.v1.trainer_mode trainer.v1.sampler.custom_sampler trainer.v1.sampler.sync_refill_failed_groups",
        always,
    ),
)

#: For every other key.
UNKNOWN = Reader("*", _has_own_code, "verl has no such key")


@cache
def reader_of(key: str) -> Reader:
    """The entry for a dotted key."""
    return next((reader for reader in READERS if matches(key, reader.keys)), UNKNOWN)


def matches(key: str, patterns: str) -> bool:
    """Whether one of the patterns, written as in `Reader.keys`, covers the key.

    >>> matches("actor_rollout_ref.rollout.agent.num_workers", "data ~.rollout.agent"), matches("database", "data")
    (True, False)
    """
    return bool(_compiled(patterns).match(key))


@cache
def _compiled(patterns: str) -> re.Pattern[str]:
    expanded = patterns.replace("~", "actor_rollout_ref").split()
    return re.compile("|".join(translate(pattern + below) for pattern in expanded for below in ("", ".*")))
