"""The `${ext.NAME:...}` that the configs use for values which follow from others.

Hydra loads this module for every program that it starts, so what is slow to import is imported on use.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_ext.config import hardware
from verl_ext.config.view import RunConfig


def by_device(on_cuda: Any, on_cpu: Any, *, _root_: DictConfig) -> Any:
    """The value for the hardware that the run will choose."""
    return on_cpu if hardware.choose_device(_root_).device == "cpu" else on_cuda


def by_stabilize(stabilized: Any, plain: Any, *, _root_: DictConfig) -> Any:
    """The value for StarPO-S or for plain StarPO."""
    return stabilized if _root_.ext.stabilize else plain


def off_policy_weights(*, _root_: DictConfig) -> str | None:
    """Importance weights by token where earlier weights may have sampled, unless the ratio of the loss is to those."""
    return "token" if RunConfig(_root_).is_async and not _root_.algorithm.rollout_correction.bypass_mode else None


def unless_own(key: str, value: Any, *, _root_: DictConfig) -> Any:
    """A recipe's value for a key of the tasks, or null if a YAML of the user's sets it, which keeps each task's own."""
    from ragen_tasks.data.yaml_files import read_yaml
    from ragen_tasks.errors import InputError
    from ragen_tasks.spec import MAX_EXTENDS

    for task in _root_.ext.tasks if OmegaConf.is_list(_root_.ext.tasks) else ():  # the schema reports another type
        path = Path(str(task)).expanduser()
        with suppress(InputError):  # loading the task reports it
            for _ in range(MAX_EXTENDS):
                if not (path.suffix and path.is_file()):  # a built-in task, or the end
                    break
                if key in (keys := read_yaml(path)):
                    return None
                path = path.parent / Path(str(keys.get("extends", ""))).expanduser()
    return value


def if_untouched(task: str, model: str, value: Any, *, _root_: DictConfig) -> Any:
    """A recipe's `num_fewshot` for that task and model, or null once the user has changed more than the sizes."""
    from verl_ext.config.schema import task_keys

    ext, passed_over = _root_.ext, ("max_turns", "max_tokens", "num_fewshot", "env")
    given = [ext.get(key) for key in task_keys() if key not in passed_over]
    given += ext.env.values() if OmegaConf.is_dict(ext.env) else []
    run = ext.tasks, _root_.actor_rollout_ref.model.path, _root_.data.train_files
    return value if run == ([task], model, "task:train") and is_unset(*given) else None


def is_unset(*values: Any) -> bool:
    """Whether all of them are null."""
    return all(value is None for value in values)


def gpus() -> int:
    """How many GPUs a node has."""
    return hardware.local_gpus() or 8  # verl's default


def per_rank(count: int, *, _root_: DictConfig) -> int:
    """That many for each rank, in all."""
    return count * RunConfig(_root_).ranks


def fill_ranks(instances: float, *, _root_: DictConfig) -> int:
    """That many instances, rounded up until their rows fill every rank's micro-batches, and at most a step's."""
    from verl_ext.algorithms.rejection import whole_batches

    parts = _root_.actor_rollout_ref
    micro_batch = 1 if parts.actor.use_dynamic_bsz else parts.actor.ppo_micro_batch_size_per_gpu or 1
    rows = per_rank(micro_batch, _root_=_root_)
    return min(_root_.data.train_batch_size, whole_batches(instances, rows // math.gcd(rows, parts.rollout.n)))


def kept_instances(*, _root_: DictConfig) -> int:
    """How many of a step's instances rejection keeps."""
    batch, rejection = _root_.data.train_batch_size, _root_.ext.rejection
    if rejection.rule == "none" or not isinstance(rejection.keep, float):  # the schema reports what is no share
        return batch
    return fill_ranks(rejection.keep * batch, _root_=_root_)


def longest_reply(*, _root_: DictConfig) -> int:
    """The most tokens that any of the tasks allows in one reply."""
    return max(spec.max_tokens for spec in RunConfig(_root_).ext.specs())


def task_temperature(*, _root_: DictConfig) -> float:
    """What lm-eval plays the first task at."""
    return RunConfig(_root_).ext.specs()[0].temperature


def register_resolvers() -> None:
    """Make each function above known to OmegaConf as `ext.NAME`."""
    sizes = gpus, per_rank, fill_ranks, kept_instances, longest_reply
    conditions = by_device, by_stabilize, unless_own, if_untouched, is_unset
    for resolver in (*conditions, off_policy_weights, task_temperature, *sizes):
        OmegaConf.register_new_resolver(f"ext.{resolver.__name__}", resolver, replace=True)
