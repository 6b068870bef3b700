"""Fitting a run's config to the machines that it has: the CPU, local GPUs or a Ray cluster."""

import atexit
import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf, open_dict

from ragen_tasks.errors import InputError
from ragen_tasks.migrations.training import current_worker_command
from ragen_tasks.settings.keys import Settings, Trait, keys_with
from ragen_tasks.settings.layers import located_code
from ragen_tasks.utils.flashinfer import sampler_variables
from verl_ext.config import hardware
from verl_ext.config.view import RunConfig
from verl_ext.trainer import ASYNC_NAME, NAME, TRANSFORMERS_ROLLOUT, compat
from verl_ext.trainer.launch.faults import all_faults, blaming
from verl_ext.trainer.launch.names import join_external_modules
from verl_ext.trainer.launch.refusals import refuse_unread, refuse_unsupported

#: Where our data lies. No secret belongs here, since verl prints its settings.
_FORWARDED = ("RAGEN_WEBSHOP_DIR", "RAGEN_CACHE_DIR")
#: Beside the keys that are declared as paths.
_PATH_KEYS = (
    "ext.env.encoder",  # a folder, or a name on the Hub
    "data.train_files",
    "data.val_files",
    "actor_rollout_ref.model.path",
    "actor_rollout_ref.model.lora_adapter_path",
    "critic.model.path",
    "trainer.resume_from_path",
    "reward.custom_reward_function.path",
    "actor_rollout_ref.rollout.agent.agent_loop_config_path",
    "actor_rollout_ref.rollout.multi_turn.tool_config_path",
    "actor_rollout_ref.rollout.multi_turn.function_tool_path",
)
SAVE_EVERY = 50
#: The first Linux driver that runs each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
#: TransferQueue and vLLM's server, which check nobody, take their address from Ray.
_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,  # between the GPUs of one machine, sockets only set the links up
}


def settle_hardware(config: RunConfig, runs_here: bool = True) -> str:
    """Replace every interpolation by its value, and describe the result.

    The choice must be made here: Ray may hide the GPUs from the process that runs the trainer. Unless it
    `runs_here`, this machine need not have the run's GPUs.
    """
    with all_faults() as faults:
        with faults:
            config.ext.specs()  # a fault in the tasks reads better here than from inside a resolver
        with faults:
            refuse_unsupported(config)
        users_modules = join_external_modules(config)
        refuse_unread(config)
    device, reason = hardware.choose_device(config.raw)
    config.raw.ext.device = device
    config.trainer.v1.trainer_mode = ASYNC_NAME if config.is_async else NAME  # our subclasses of verl's two
    if config.is_recipes("save_freq") and config.trainer.save_freq <= 0 and not is_trial(config):
        config.trainer.save_freq = SAVE_EVERY
    if "hydra" in config.raw:
        HydraConfig.instance().set_config(config.raw)  # for the user's ${hydra:...}. Hydra would do it too late
    for section in config.raw:
        with blaming(str(section)):
            if section != "hydra" and OmegaConf.is_config(config.raw[section]):
                OmegaConf.resolve(config.raw[section])
    if config.ext.tasks:
        config.data.ext = "${ext}"  # the dataset's copy follows what is settled from here on
    if device == "cpu":
        _use_cpu(config)
        if users_modules:  # forked workers import them before Ray has put this folder on their path
            config.give_workers(PYTHONPATH=os.pathsep.join(filter(None, [str(Path.cwd()), os.getenv("PYTHONPATH")])))
    elif config.cluster_address:
        _use_cluster(config)
    elif runs_here:
        _check_local_gpus(config, reason)
        _offer_cpus(config)
        config.give_workers(**sampler_variables())
    return (
        f"training on {'the CPU' if device == 'cpu' else f'{config.ranks} GPU(s)'} ({reason}): {config.model.path}, "
        f"{config.rollout.name} rollouts, {config.actor.strategy}, "
        f"{config.batch_size} instances x {config.rollouts} rollouts a step."
    )


def is_trial(config: RunConfig) -> bool:
    """Whether the run takes a recipe's few steps for the CPU. Ask while they are still an interpolation."""
    return config.device == "cpu" and config.is_recipes("total_training_steps")


def _use_cpu(config: RunConfig) -> None:
    if config.trainer.nnodes > 1:
        raise InputError("The CPU backend runs on one machine. Set trainer.nnodes=1, or ext.device=cuda.")
    if (server := config.rollout.name) in ("vllm", "sglang") and find_spec(server) is None:
        raise InputError(
            f"actor_rollout_ref.rollout.name={server}, which is not installed. For the CPU backend's own server, "
            f"set {TRANSFORMERS_ROLLOUT}. To check a GPU run from here, give `verl-ext doctor` ext.device=cuda."
        )
    _offer_cpus(config)
    ray_init = config.ray_init
    with open_dict(ray_init):
        # verl schedules by GPUs, so each rank gets a logical one.
        ray_init.num_gpus = config.ranks
        ray_init.address = "local"
        # The dashboard starts many processes at once. On a few busy cores, Ray's own start then times out.
        ray_init.setdefault("include_dashboard", False)
        if command := ray_init.runtime_env.get("py_executable"):
            ray_init.runtime_env.py_executable = current_worker_command(command)
        if config.rollout.name == TRANSFORMERS_ROLLOUT:
            from verl_ext.cpu.forking import fork_workers

            fork_workers(ray_init.runtime_env)
            config.model.lora.merge = False  # the server merges adapters itself; verl rounds to bf16
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, _cores() // config.ranks)))  # Ray's default is 1
    config.give_workers(
        VERL_PLATFORM="cpu", VERL_DISABLE_FLASH_ATTN_CE="1", OMP_NUM_THREADS=threads, TQ_NUM_THREADS="2"
    )
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray refuses more GPUs, even logical ones, than this lists


def _cores() -> int:
    """Ray counts a container's quota and not the affinity, so the lesser of the two is safe."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, compat.cpus_for_ray())


def _offer_cpus(config: RunConfig) -> None:
    ray_init, needed = config.ray_init, config.reserved_cpus + 1  # Ray needs one to start an actor
    if ray_init.num_cpus is None and _cores() < needed:
        ray_init.num_cpus = needed
    elif ray_init.num_cpus is not None and ray_init.num_cpus < needed:
        raise InputError(
            f"With ray_kwargs.ray_init.num_cpus={ray_init.num_cpus} the run would wait for ever, since verl reserves "
            f"more. Remove it, or set {needed}; Ray takes more than the machine has."
        )


def _use_cluster(config: RunConfig) -> None:
    """A cluster's workers have neither this process's folder nor its environment."""
    declared: list[Settings] = [config.ext, *config.ext.specs()]
    paths, code = (
        {f"ext.{key}" for own in declared for key in keys_with(type(own), trait)} for trait in (Trait.PATH, Trait.CODE)
    )
    for keys, absolute in ((paths.union(_PATH_KEYS), _absolute_path), (code, _absolute_code)):
        for key in keys:
            if value := config.select(key):
                OmegaConf.update(config.raw, key, _mapped(absolute, value))
    config.trainer.default_local_dir = str(Path(config.trainer.default_local_dir).absolute())
    config.give_workers(**{name: _absolute_path(os.environ[name]) for name in _FORWARDED if os.environ.get(name)})


def _mapped(change: Callable[[str], str], value: Any) -> Any:
    if OmegaConf.is_list(value):
        return [_mapped(change, item) for item in value]
    if OmegaConf.is_dict(value):
        return {key: _mapped(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def _absolute_path(name: str) -> str:
    return str(Path(name).absolute()) if name and Path(name).exists() else name


def _absolute_code(reference: str) -> str:
    return located_code(reference, lambda file: Path(file).absolute())


def _check_local_gpus(config: RunConfig, reason: str) -> None:
    if config.trainer.nnodes > 1:
        raise InputError(f"trainer.nnodes={config.trainer.nnodes} needs a running Ray cluster. Set RAY_ADDRESS.")
    _check_driver()
    if not hardware.local_gpus():
        raise InputError(
            f"GPUs were chosen ({reason}), but torch can use none. Check the driver, CUDA_VISIBLE_DEVICES and that "
            "torch is a CUDA build; or set ext.device=cpu."
        )
    if config.rollout.name == "vllm" and find_spec("vllm") is None:
        raise InputError("Training on GPUs needs vLLM. Run: pip install 'ragen-agent-eval[vllm]'")


def _check_driver() -> None:
    """torch counts GPUs even under a driver that cannot run it. With NVIDIA's compatibility libraries it can."""
    needed = _DRIVERS.get(int((torch.version.cuda or "0").partition(".")[0]))
    if not (needed and shutil.which("nvidia-smi")) or torch.cuda.is_available():
        return
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.strip().partition("\n")[0]
    if (major := driver.partition(".")[0]).isdigit() and int(major) < needed:
        raise InputError(
            f"torch is built for CUDA {torch.version.cuda}, which needs NVIDIA's driver {needed} or later, and this "
            f"machine has {driver}. Update the driver, or install builds of torch and vLLM for an earlier CUDA."
        )


def stay_on_this_machine() -> None:
    """Have a run with no cluster listen on loopback alone, and report to nobody. Call this before Ray starts."""
    os.environ.update(_VARIABLES)
    # Even with usage statistics off, Ray's dashboard asks cloud metadata addresses who its host is, unless its home
    # folder has this file. So that one process gets another home.
    home = Path(tempfile.mkdtemp(prefix="verl_ext_"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").symlink_to(Path.home() / ".ray")  # its token
    compat.start_ray_on_loopback({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()})
