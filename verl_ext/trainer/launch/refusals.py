"""The settings of verl that we cannot serve, and those that this run would not heed."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import verl
from hydra.errors import InstantiationException
from omegaconf import DictConfig, OmegaConf
from verl.utils.config import omega_conf_to_dataclass

from ragen_tasks.errors import InputError, needing_extra, suggest
from verl_ext.config.readers import UNKNOWN, Reader, reader_of
from verl_ext.config.recipes import flattened, recipe_names, recipe_values, unresolved
from verl_ext.config.view import RunConfig
from verl_ext.trainer import NAME

VERL_VERSION = "0.9.1"

_NO_SEQUENCE_PARALLELISM = ((1,), "sequence parallelism bypasses the pop mask")
_FSDP_ONLY = (("fsdp", "fsdp2"), "the pop mask is in the FSDP engine")
_SAVED_AT_ONCE = ((False,), "a checkpoint would count before it is whole")

#: For each setting, the values that work and why others do not.
_SUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "model_engine": (("dp",), "the pop mask is in the FSDP engine"),
    "trainer.use_v1": ((True,), "episodes are packed by our subclass of the v1 trainer"),
    "ray_kwargs.ray_init.runtime_env.env_vars.VERL_ENGINE_VENDOR": ((NAME,), "the pop mask is in our engines"),
    "trainer.resume_mode": (("auto", "disable", "resume_path"), "verl has no such mode"),
    "actor_rollout_ref.actor.strategy": _FSDP_ONLY,
    "actor_rollout_ref.ref.strategy": _FSDP_ONLY,
    "critic.strategy": _FSDP_ONLY,
    "actor_rollout_ref.actor.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "actor_rollout_ref.ref.fsdp_config.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "critic.fsdp.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "actor_rollout_ref.actor.checkpoint.async_save": _SAVED_AT_ONCE,
    "critic.checkpoint.async_save": _SAVED_AT_ONCE,
    "critic.model.use_fused_kernels": ((False,), "they give log-probabilities, not values"),
    "actor_rollout_ref.model.lora.rank": ((0,), "that is Megatron's key, and FSDP reads model.lora_rank"),
    "actor_rollout_ref.rollout.logprobs_mode": (("processed_logprobs",), "the trainer's include the temperature"),
}


def refuse_unsupported(config: RunConfig) -> None:
    """Raise `InputError` for another verl, or for all settings of its that cannot work here."""
    if verl.__version__ != VERL_VERSION:
        raise InputError(f"verl {verl.__version__} is not supported. Run: pip install verl=={VERL_VERSION}")
    with needing_extra("train"):  # verl by itself lacks it, and only Ray's workers would notice
        import transfer_queue  # noqa: F401
    _refuse(_unsupported(config))


def _refuse(lines: Iterable[str]) -> None:
    if text := "\n".join(lines):
        raise InputError(text)


def _unsupported(config: RunConfig) -> Iterator[str]:
    if not config.is_async and (mode := config.trainer.v1.trainer_mode) not in ("sync", NAME):
        why = "it trains a mini-batch at a time, and rejection and the step's checks need the whole batch"
        why = why if mode == "separate_async" else "verl has no such mode"
        yield f"trainer.v1.trainer_mode={mode} is not supported: {why}. Use sync or colocate_async."
    if config.is_async and not config.rollout.calculate_log_probs:
        yield "colocate_async corrects by the sampler's log-probabilities. Set rollout.calculate_log_probs=true."
    if config.teacher is not None:
        yield from _unsupported_distillation(config.raw.distillation)
    for key, (values, reason) in _SUPPORTED.items():
        if (value := config.select(key, default=values[0])) not in values:
            yield f"{key}={value} is not supported: {reason}. Use {' or '.join(map(str, values))}."
    roles = ("actor_rollout_ref.actor", "actor_rollout_ref.ref", "critic")
    on_fsdp1 = [role for role in roles if config.select(f"{role}.strategy") == "fsdp"]
    if on_fsdp1 and config.device == "cpu":
        yield f"{on_fsdp1[0]}.strategy=fsdp needs GPUs. On the CPU, use fsdp2."
    if config.ext.bi_level_gae and config.algorithm.adv_estimator != "gae":
        yield "ext.bi_level_gae needs a critic's values. Set algorithm.adv_estimator=gae, or turn it off."
    dapo = config.algorithm.filter_groups
    if dapo and dapo.enable and not dapo.metric:
        yield "algorithm.filter_groups has no metric. Set algorithm.filter_groups.metric=reward."
    if dapo and dapo.enable and config.rollouts < 2:
        yield "algorithm.filter_groups compares an instance's rollouts. Raise actor_rollout_ref.rollout.n."
    if dapo and dapo.enable and dapo.metric in ("seq_reward", "seq_final_reward"):
        yield f"{dapo.metric} is a name of older verls. Set algorithm.filter_groups.metric=reward."
    if not config.ext.tasks and "ext" in config.data:
        yield "ext.tasks is empty. Name a task, or use +ext=pop_mask with a dataset of your own."
    if config.ext.tasks and "ext" not in config.data:
        yield "+ext=pop_mask is for a dataset of your own. For ext.tasks, use +ext=starpo or agentic_rag."
    if config.ext.tasks and config.reward.reward_model.enable:
        yield "reward.reward_model would read a task's packed sequence as one text. Set ext.outcome=judge in its place."
    learns_from_groups = config.ext.tasks and config.has_own_grpo and config.teacher is None
    if learns_from_groups and config.rollouts == 1 and not config.trainer.val_only:
        yield "GRPO learns nothing from the outcome of one rollout. Raise actor_rollout_ref.rollout.n."
    if config.rollout.temperature <= 0:
        yield "Greedy rollouts have no policy gradient. Raise actor_rollout_ref.rollout.temperature."


def _unsupported_distillation(section: DictConfig) -> Iterator[str]:
    if len(section.teacher_models) > 1:
        yield "distillation.teacher_models: one teacher is supported. Give it as teacher_model, and remove the others."
    elif not section.teacher_models.teacher_model.model_path:
        yield "distillation.enabled needs a model in distillation.teacher_models.teacher_model.model_path."
    try:
        if omega_conf_to_dataclass(section.distillation_loss).loss_settings.use_topk:
            yield (
                f"distillation.distillation_loss.loss_mode={section.distillation_loss.loss_mode} is not supported: "
                "our teacher scores only the sampled tokens. Use k3, or k1 with use_policy_gradient=true."
            )
    except InstantiationException as error:
        yield f"distillation.distillation_loss: {error.__cause__}"


def refuse_uneven_ranks(config: RunConfig) -> None:
    """verl finds these out only after a whole step's rollouts, or when it starts its servers."""
    ranks, rollout = config.ranks, config.rollout
    for role in config.trained_roles:
        if (rows := config.select(f"{role}.ppo_mini_batch_size") * rollout.n) % ranks:
            raise InputError(
                f"A mini-batch of {rows} episodes does not divide among {ranks} ranks. Change "
                f"{role}.ppo_mini_batch_size, data.train_batch_size or actor_rollout_ref.rollout.n."
            )
    if ranks % rollout.tensor_model_parallel_size:
        raise InputError(f"actor_rollout_ref.rollout.tensor_model_parallel_size must divide the {ranks} rank(s).")


class Unread(NamedTuple):
    """A setting without effect."""

    key: str
    value: Any
    reader: Reader


@cache
def verls_defaults() -> dict[str, Any]:
    """By their dotted keys, with interpolations unresolved."""
    text = (files("verl") / "trainer/config/_generated_ppo_trainer.yaml").read_text(encoding="utf-8")
    return flattened(unresolved(OmegaConf.create(text)))


def refuse_unread(config: RunConfig) -> None:
    """Raise `InputError` for every setting that should shape the run and would not. `config` is still unresolved."""
    settings = flattened(unresolved(config.raw))
    interpolations = " ".join(value for value in settings.values() if isinstance(value, str) and "${" in value)
    lines = []
    for unread in find_unread(config):
        if unread.reader is not UNKNOWN:
            if not unread.reader.only_tunes:
                lines.append(f"{unread.key}={unread.value} would have no effect: {unread.reader.otherwise}.")
        elif unread.key not in interpolations:
            near = suggest(unread.key, verls_defaults())
            lines.append(f"verl has no key {unread.key}. {near if near.startswith('Did') else 'Remove it.'}")
    _refuse(lines)


def idle_settings(config: RunConfig) -> Iterator[str]:
    """A warning for each cause by which settings are without effect and yet allowed."""
    keys: dict[str, list[str]] = {}
    for unread in find_unread(config):
        if unread.reader.only_tunes:
            keys.setdefault(unread.reader.otherwise, []).append(unread.key)
    for cause, idle in keys.items():
        yield f"WARNING: {', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect: {cause}."


def find_unread(config: RunConfig) -> Iterator[Unread]:
    """Compare `config` with what verl and its recipe would give, wherever `READERS` says that none reads it."""
    defaults = verls_defaults() | recipe_values("base" if "ext" in config.data else "pop_mask")
    is_heeded = cache(lambda reader: reader.is_heeded(config))
    scratch = cache(config.raw.copy)
    settings = flattened(unresolved(config.raw))
    # A recipe's own value may lie idle: the user can turn off what it is for. A saved config may not name its recipe.
    names = [config.ext.recipe] if config.ext.recipe in recipe_names() else recipe_names()
    recipes = [defaults, *map(recipe_values, names)]
    for key, written in settings.items():
        is_default = any(key in recipe and recipe[key] == written for recipe in recipes)
        if is_default or key.endswith("._target_") or is_heeded(reader_of(key)):
            continue
        value = config.select(key)
        if value != _default(scratch, key, defaults):
            yield Unread(key, value, reader_of(key))


def _default(scratch: Callable[[], DictConfig], key: str, defaults: dict[str, Any]) -> Any:
    """What `key` would come to, had it been left alone. Its default, or that of its section, may follow other keys."""
    owner = key
    while owner and owner not in defaults:
        owner = owner.rpartition(".")[0]
    if not owner:
        return None
    if "${" not in str(defaults[owner]):
        return defaults[owner] if owner == key else None
    section, _, name = owner.rpartition(".")
    parent = OmegaConf.select(scratch(), section)
    chosen = parent[name]
    parent[name] = defaults[owner]
    value = OmegaConf.select(scratch(), key)
    if parent[name] != chosen:  # other defaults follow what was chosen
        parent[name] = chosen
    return value
