"""What makes a run the same run: everything that shapes its training."""

import hashlib
import json
from collections.abc import Sized
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel, JsonValue

from ragen_tasks.settings.layers import file_of
from ragen_tasks.user_code.loading import code_files
from verl_ext.config.derived import has_critic, rank_count
from verl_ext.config.readers import matches, reader_of
from verl_ext.config.recipes import flattened
from verl_ext.config.schema import TASK_KEYS, ExtSettings
from verl_ext.trainer.dataset import TaskDataset

Shaping = dict[str, JsonValue]

#: These may change between restarts: the length of a run, its validation and logs, and its use of time and memory.
#: Any other key counts, so a new one errs on the safe side. The patterns are those of `readers.py`.
NOT_SHAPING = """
    trainer hydra ray_kwargs transfer_queue global_profiler *._target_ *.profiler *.checkpoint ~.rollout ~.ref
    *_max_token_len_per_gpu *micro_batch_size* *use_dynamic_bsz *offload* *checkpointing *.entropy_from_logits_*
    *.use_fused_kernels *.fused_kernel_options *.use_liger *.use_torch_compile *.use_shm *.trust_remote_code *.lora
    *.reshard_after_forward *.forward_prefetch *.use_no_sync_* *.optim.total_training_steps *.model.path
    data.ext data.val* data.train_files data.*_workers data.cache_dir data.tool_config_path data.function_tool_path
    reward.num_workers algorithm.filter_groups.max_*
    ext.device ext.pop_mask ext.max_failed_share ext.hang_seconds ext.transcript_freq ext.stabilize ext.tasks
    ext.rewards.judge_timeout ext.rewards.judge_concurrency ext.step_timeout ext.env.timeout ext.env.device
    ext.collapse ext.early_stop ext.max_gap ext.allow_overlap ext.max_open_envs ext.check_server
    ext.env.questions ext.env.hub_questions ext.env.validation_size ext.env.train_questions ext.env.levels
"""
_SHAPING_ALL_THE_SAME = """
    trainer.critic_warmup trainer.v1.sampler ~.rollout.n ~.rollout.temperature ~.rollout.top_? ~.rollout.seed
    ~.rollout.ignore_eos ~.rollout.quantization ~.rollout.multi_turn ~.rollout.agent.*agent_loop*
"""
_LENGTHS = "data.max_*_length ~.rollout.*_length"  # tasks have limits of their own
_OF_TASKS = " ".join(f"ext.{key}" for key in (*TASK_KEYS, "env", "task_env"))
_HELPERS = "the helpers in "
_CODE = (".py", ".yaml", ".yml")


class RunIdentity(BaseModel):
    """What must stay the same for a run to go on."""

    model: str
    lora_rank: int
    ranks: int
    critic: bool
    tasks: list[str]
    training_instances: int
    instances_a_step: int
    settings: Shaping | None = None  # release 0.1.0 stored none

    @classmethod
    def of(cls, config: DictConfig, ext: ExtSettings, dataset: Sized, settings: Shaping) -> "RunIdentity":
        """The identity of a run on that training set. `settings` is what `shaping_settings` gave."""
        model = config.actor_rollout_ref.model
        return cls(
            model=model.path,
            lora_rank=model.lora_rank,
            ranks=rank_count(config),
            critic=has_critic(config),
            tasks=[spec.task for spec in ext.specs()],
            training_instances=len(dataset),
            instances_a_step=config.data.train_batch_size,
            settings=settings | _data(config, dataset),
        )

    def changes(self, earlier: "RunIdentity") -> dict[str, str]:
        """For each field or setting that differs from `earlier`, a phrase that says how."""
        then, now = (run.model_dump(exclude={"settings"}) for run in (earlier, self))
        if earlier.settings is not None and self.settings is not None:
            are_other_tasks = earlier.tasks != self.tasks  # then all their keys differ, which tells nothing more
            for run, values in ((earlier, then), (self, now)):
                own = run.settings or {}
                values |= {key: value for key, value in own.items() if not (are_other_tasks and " of " in key)}
        differing = [key for key in then | now if then.get(key) != now.get(key)]
        # Without these, either the checkpoint has no record of them, or the file that imports them differs too.
        differing = [key for key in differing if key in then or not key.startswith(_HELPERS)]
        return {key: f"{key} {_shown(then.get(key))}, not {_shown(now.get(key))}" for key in differing}


def shaping_settings(config: DictConfig, ext: ExtSettings) -> Shaping:
    """The settings of verl, of `ext` and of each task that shape training. Take them before the trainer changes any."""
    sections = {str(name): config[name] for name in config if name != "hydra" and OmegaConf.is_config(config[name])}
    values = flattened({name: OmegaConf.to_container(section, resolve=True) for name, section in sections.items()})
    counted = _SHAPING_ALL_THE_SAME if ext.tasks else f"{_SHAPING_ALL_THE_SAME} {_LENGTHS}"
    is_heeded = cache(lambda reader: reader.is_heeded(config))
    settings: dict[str, Any] = {"ext.pop_mask": "off" if ext.pop_mask == "off" else "on"}
    for key, value in values.items():
        counts = matches(key, counted) or not matches(key, f"{NOT_SHAPING} {_LENGTHS} {_OF_TASKS}")
        if counts and is_heeded(reader_of(key)):
            settings[key] = value
    for spec in ext.specs():
        for key, value in flattened(spec.model_dump(mode="json"), "ext.").items():
            if not matches(key, NOT_SHAPING):
                settings[f"{key} of {spec.task}"] = value
    for key, value in list(settings.items()):
        if helpers := _helpers_of(value):
            settings[f"{_HELPERS}{key}"] = [_file_digest(path) for path in helpers]
    return {key: _portable(value) for key, value in settings.items() if value is not None}


def _helpers_of(value: Any) -> list[Path]:
    files = [Path(file) for item in (value if isinstance(value, list) else [value]) if (file := file_of(item))]
    return [helper for file in files if file.is_file() for helper in code_files(file)[1:]]


def _data(config: DictConfig, dataset: Sized) -> Shaping:
    """Digests of what is trained on and searched in, since a file can change under its name."""
    if not isinstance(dataset, TaskDataset):
        files = config.data.train_files
        paths = [Path(name).expanduser() for name in ([files] if isinstance(files, str) else files)]
        return {"data.train_files": [_file_digest(path) if path.is_file() else str(path) for path in paths]}
    digest = hashlib.sha256()
    for _, instance in dataset.items:
        fields = {name: _unplaced(value) for name, value in instance.items()}
        digest.update(json.dumps(fields, sort_keys=True).encode())
    data: Shaping = {"data.train_files": f"with the digest {digest.hexdigest()[:12]}"}
    for task, resources in dataset.resources.items():
        data |= {f"{key} of {task}": _portable(value) for key, value in flattened(resources).items()}
    return data


def _portable(value: Any) -> Any:
    """A value without what changes when servers or folders move, and with the contents of the code that it names."""
    if isinstance(value, dict):
        return {key: _portable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_portable(item) for item in value]
    if not isinstance(value, str) or "\n" in value:
        return value
    if value.startswith(("http://", "https://")):
        return "a server"  # its address may also hold a key
    file = file_of(value) or value
    if file.endswith(_CODE) and Path(file).is_file():
        return f"{Path(value).name} {_file_digest(Path(file))}"
    return _unplaced(value)


def _unplaced(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return f"with the digest {digest.hexdigest()[:12]}"


def _shown(value: object) -> str:
    text = "null" if value is None else " ".join(str(value).split())
    return text if len(text) <= 80 else f"{text[:77]}..."
