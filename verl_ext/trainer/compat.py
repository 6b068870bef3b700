"""Every private name of verl, TransferQueue and Ray that we use or override, and every patch of them.

tests/trainer/test_compat.py compares `INTERNALS` with the installed packages. It also fails on a private name that is
used and not listed, and on a patch outside this file.
"""

import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from importlib import import_module
from io import StringIO
from typing import Any

import ray
import torch
import transfer_queue
from ray._private import ray_constants, services
from ray._private.utils import get_num_cpus
from torch.utils.data import DataLoader
from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.models.transformers import monkey_patch
from verl.utils import fsdp_utils
from verl.utils import model as model_utils
from verl.workers.config import FSDPEngineConfig
from verl.workers.config import model as model_config
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.rollout.base import _ROLLOUT_REGISTRY


@dataclass(frozen=True)
class Internal:
    """A name that its package does not promise to keep."""

    owner: str  # `module` or `module:Class`
    name: str
    parameters: str | None  # of a function, in order; None for anything else
    used_in: str | None = None  # the module that must use it for our change to take effect, if not the owner's


_TRAINER_MODULE = "verl.trainer.ppo.v1.trainer_base"
_TRAINER = f"{_TRAINER_MODULE}:PPOTrainer"
_ENGINE_MODULE = "verl.workers.engine.fsdp.transformer_impl"
_ENGINE = f"{_ENGINE_MODULE}:FSDPEngine"
_REPLICA = "verl.workers.rollout.replica:RolloutReplica"

INTERNALS = (
    # Ray reads its variable for this on import, and has no setting that stops its dashboard's cloud metadata requests.
    Internal("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", None),
    Internal("ray._private.services", "start_ray_process", None),
    # The store at which ranks meet listens on every address, whichever it is given.
    Internal("torch.distributed.rendezvous", "TCPStore", None),
    # verl does not tell an agent loop whether it trains or validates, and no hook sees the prompts.
    Internal(_TRAINER, "_next_train_batch", "self, num_prompts"),
    # A colocated reward model scores a batch after it has left the replay buffer, and no hook follows.
    Internal(_TRAINER, "_compute_reward_colocate", "self, batch, metrics"),
    # No hook sees a batch. This is the last step that has all of it before a forward pass, and it adds the padding.
    Internal(_TRAINER, "_balance_batch", "self, batch, metrics, logging_prefix, keep_minibatch"),
    # verl compares sampler and trainer in probabilities, which hides a gap of several nats, and no hook follows.
    Internal(_TRAINER, "_compute_old_log_prob", "self, batch, metrics"),
    # A registered estimator sees neither the rejected episodes nor where actions lie.
    Internal(_TRAINER, "_compute_advantage", "self, batch, metrics"),
    # No hook lies around the update, which must be told what it may leave out, and whose outputs are read after it.
    Internal(_TRAINER, "_update_actor", "self, batch, metrics"),
    # `on_validate_end` cannot add to the metrics.
    Internal(_TRAINER, "_validate", "self"),
    # verl would log decoded packed sequences, which repeat what survives a pop. Its only switch is also ours.
    Internal(_TRAINER, "_maybe_log_val_generations", "self, inputs, outputs, scores"),
    # With several rollouts verl bootstraps each figure of each instance 1,000 times, and no setting limits that.
    Internal(
        _TRAINER,
        "_val_metrics_update",
        "self, data_sources, sample_uids, reward_extra_infos_dict, sample_turns, expected_acc_counts",
    ),
    # The checkpoint callback runs only after a save, and a folder must be marked as incomplete before it.
    Internal(_TRAINER, "_save_checkpoint", "self"),
    # The checkpoint callback has no event for loading, and no hook lies between making the dataset and loading.
    Internal(_TRAINER, "_load_checkpoint", "self"),
    # Patched by `ignoring_saved_order`: verl has no setting to resume the weights without the order of the data.
    Internal(
        "torchdata.stateful_dataloader:StatefulDataLoader", "load_state_dict", "self, state_dict", _TRAINER_MODULE
    ),
    # Patched by `ignoring_saved_episodes`: nor has it one to resume without the episodes that were under way.
    Internal("transfer_queue", "load_checkpoint", "checkpoint_dir", _TRAINER_MODULE),
    # A custom sampler inherits a loop that waits for episodes with no time limit, and calls nothing public meanwhile.
    Internal(
        "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer", "_wait_for_next_poll", "self, partition_id, last_debug_time"
    ),
    # DAPO's filter would take a failed episode for one with reward 0, and no hook sees the groups that it drops.
    Internal("verl.trainer.ppo.v1.replay_buffer:ReplayBuffer", "_dapo_filtered_keys", "self, partition_id"),
    # Agent loops have a public way into their registry, and none to look a name up.
    Internal("verl.experimental.agent_loop.agent_loop", "_agent_loop_registry", None),
    # Ray has no public way to tell, before it starts, how many CPUs it will count under a container's quota.
    Internal("ray", "_private", None),
    Internal(
        "ray._private.utils",
        "get_num_cpus",
        "override_docker_cpu_warning, truncate",
        "ray._private.resource_and_label_spec",
    ),
    # A registered engine has no public method that sees the model before LoRA and FSDP wrap it.
    Internal(_ENGINE, "_build_module", "self"),
    # Nor has it one around the wrapping itself, to which two of the patches are confined.
    Internal(_ENGINE, "_build_fsdp_module", "self, module"),
    # Patched by `without_offloading`: a forward-only model goes to pinned memory, which needs a GPU, whatever is set.
    Internal("verl.workers.config:EngineConfig", "forward_only", None, _ENGINE_MODULE),
    # Patched by `not_wrapping`: the wrap policy adds FSDP2 units, but cannot take the head out of them.
    Internal("verl.utils.fsdp_utils", "_select_fsdp2_wrap_targets", "model, fsdp_transformer_layer_cls_to_wrap"),
    # Patched by `splitting_with`: verl's split scatters a group and cannot cut a sequence, and it takes no other.
    Internal(
        _ENGINE_MODULE,
        "prepare_micro_batches",
        "data, dp_group, num_batches_divided_by, same_micro_num_in_dp, min_num_micro_batch, use_dynamic_bsz_balance",
    ),
    # Patched by `loading_critics_with`: it hard-codes flash attention.
    Internal(
        "verl.utils.model",
        "load_valuehead_model",
        "local_path, torch_dtype, model_config, trust_remote_code",
        _ENGINE_MODULE,
    ),
    # Patched by `ignore_trl`: wherever trl is installed, verl imports a class from it that current releases lack.
    Internal("verl.models.transformers.monkey_patch", "is_trl_available", ""),
    # Put back by `patched_as_in_training`: verl replaces it in the classes of a model, and keeps no original.
    Internal("verl.models.transformers.monkey_patch", "forward", None),
    # Patched by `count_positions_as_text`: no setting loads a vision model for text alone.
    Internal("verl.utils.tokenizer", "hf_processor", "name_or_path, kwargs", "verl.workers.config.model"),
    # Patched by `store_with`: verl calls it in the middle of a private method of a Ray actor, which has no subclasses.
    Internal(
        "transfer_queue",
        "async_kv_batch_put",
        "keys, partition_id, fields, tags, data_parser",
        "verl.trainer.ppo.v1.agent_loop_tq",
    ),
    # A rollout's replicas have a public registry, but the class that sends them weights has none.
    Internal("verl.workers.rollout.base", "_ROLLOUT_REGISTRY", None),
    # A replica must set this for the property `server_handle`, which has no setter.
    Internal(_REPLICA, "_server_handle", None),
    # The same holds for `server_address`.
    Internal(_REPLICA, "_server_address", None),
    # verl's agent loop workers have no method that does nothing, and Ray's state API needs its dashboard.
    Internal("ray.actor", "__ray_ready__", None),
)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def ignoring_saved_order(loader: DataLoader) -> AbstractContextManager[None]:
    """Meanwhile, loading a checkpoint leaves `loader` at the start of its data."""
    return _replaced(loader, "load_state_dict", lambda state: None)


def ignoring_saved_episodes() -> AbstractContextManager[None]:
    """Meanwhile, loading an asynchronous run's checkpoint leaves the store empty."""
    return _replaced(transfer_queue, "load_checkpoint", lambda checkpoint_dir: None)


def without_offloading(engine_config: FSDPEngineConfig) -> AbstractContextManager[None]:
    """Meanwhile, FSDP wraps a forward-only model as it does a trained one."""
    return _replaced(engine_config, "forward_only", False)


def not_wrapping(module: torch.nn.Module) -> AbstractContextManager[None]:
    """Meanwhile, FSDP2 leaves `module` in the root's unit."""
    select = fsdp_utils._select_fsdp2_wrap_targets

    def select_others(*args: Any) -> list[torch.nn.Module]:
        return [target for target in select(*args) if target is not module]

    return _replaced(fsdp_utils, "_select_fsdp2_wrap_targets", select_others)


def splitting_with(split: Callable[..., Any]) -> AbstractContextManager[None]:
    """Meanwhile, FSDP engines take their passes from `split`."""
    return _replaced(transformer_impl, "prepare_micro_batches", split)


def loading_critics_with(load: Callable[..., torch.nn.Module]) -> AbstractContextManager[None]:
    """Meanwhile, FSDP engines get their value models from `load`."""
    return _replaced(model_utils, "load_valuehead_model", load)


@contextmanager
def patched_as_in_training(model: torch.nn.Module, removes_padding: bool, fused: bool) -> Iterator[None]:
    """Meanwhile, the model's classes have the forward passes that verl's engine gives them for good."""
    with ExitStack() as changes:
        for kind in _classes_patched_with(model):
            changes.enter_context(_replaced(kind, "forward", kind.forward))
        with _replaced(monkey_patch, "is_trl_available", lambda: False), redirect_stdout(StringIO()):
            monkey_patch.apply_monkey_patch(model, 1, removes_padding, fused, fused_kernels_backend="torch")
        yield


def _classes_patched_with(model: Any) -> set[Any]:
    """Its own, and those of its dense or mixture-of-experts twin."""
    kinds, stem = {type(part) for part in model.modules()}, model.config.model_type.removesuffix("_moe")
    for name in {stem, f"{stem}_moe"} & {"qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"}:
        members = vars(import_module(f"transformers.models.{name}.modeling_{name}")).values()
        kinds |= {kind for kind in members if isinstance(kind, type) and issubclass(kind, torch.nn.Module)}
    return kinds


def ignore_trl() -> None:
    """From now on, verl builds models as if trl were not installed. Our critic does not use its value head."""
    monkey_patch.is_trl_available = lambda: False


def count_positions_as_text() -> None:
    """From now on, verl gives the tokens of a vision model plain positions, as it does for a processor with no rule.

    Its positions for images fail an episode in which the model writes an image's token, and a batch of equally long
    sequences. Our engines take depths in their place.
    """
    load = model_config.hf_processor

    def without_positions(*args: Any, **kwargs: Any) -> Any:
        if processor := load(*args, **kwargs):
            vars(processor).pop("get_rope_index", None)
        return processor

    model_config.hf_processor = without_positions


def store_with(put: Callable[..., Awaitable[None]]) -> None:
    """From now on, verl stores this process's episodes by `put`."""
    transfer_queue.async_kv_batch_put = put


def register_weight_sender(rollout: str, class_path: str) -> None:
    """Name the class by which training workers reach the servers of `rollout.name=<rollout>`."""
    _ROLLOUT_REGISTRY[rollout, "async"] = class_path


def rollout_names() -> list[str]:
    """What `rollout.name` can be."""
    return [name for name, _ in _ROLLOUT_REGISTRY]


def agent_loops() -> Mapping[str, Mapping[str, Any]]:
    """The registered agent loops by name, each as Hydra's arguments."""
    return _agent_loop_registry


def cpus_for_ray() -> int:
    """How many CPUs a Ray that starts here will have."""
    return int(get_num_cpus(override_docker_cpu_warning=True))


def ping(actor: ray.actor.ActorHandle) -> ray.ObjectRef:
    """A call that any living actor answers as soon as it is free."""
    return actor.__ray_ready__.remote()


def start_ray_on_loopback(dashboard_variables: Mapping[str, str]) -> None:
    """Have the Ray that this process starts take a loopback address, and give its dashboard these variables."""
    stock = services.start_ray_process

    def start(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            options["env_updates"] = {**(options.get("env_updates") or {}), **dashboard_variables}
        return stock(command, process_type, *args, **options)

    ray_constants.ENABLE_RAY_CLUSTER = False
    services.start_ray_process = start


def keep_rendezvous_on_loopback() -> None:
    """Where ranks are to meet at 127.0.0.1, have torch listen there alone."""
    rendezvous: Any = import_module("torch.distributed.rendezvous")
    stock = rendezvous.TCPStore

    def store(*args: Any, **options: Any) -> Any:
        if options.get("is_master") and options.get("host_name") == "127.0.0.1":
            with suppress(OSError):  # this process already has a store there, which torch will share
                options["master_listen_fd"] = socket.create_server(("127.0.0.1", options["port"])).detach()
        return stock(*args, **options)

    rendezvous.TCPStore = store
