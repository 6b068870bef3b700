"""What makes a run the same run: everything that shapes its training."""

import hashlib
import json
from collections.abc import Sized
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from pydantic import BaseModel, Field, JsonValue

from ragen_tasks.settings.keys import Settings, Trait, keys_with
from ragen_tasks.settings.layers import file_of
from ragen_tasks.user_code.loading import code_files
from verl_ext.config.readers import matches, reader_of
from verl_ext.config.recipes import flattened
from verl_ext.config.view import RunConfig
from verl_ext.trainer.dataset import TaskDataset

Shaping = dict[str, JsonValue]

#: These may change between restarts: the length of a run, its validation and logs, and its use of time and memory.
#: Any other key of verl's counts, so a new one errs on the safe side. The patterns are those of `readers.py`.
NOT_SHAPING = """
    ext trainer ray_kwargs transfer_queue global_profiler *._target_ *.profiler *.checkpoint ~.rollout ~.ref
    *_max_token_len_per_gpu *micro_batch_size* *use_dynamic_bsz *offload* *checkpointing *.entropy_from_logits_*
    *.use_fused_kernels *.fused_kernel_options *.use_liger *.use_torch_compile *.use_shm *.trust_remote_code *.lora
    *.reshard_after_forward *.forward_prefetch *.use_no_sync_* *.optim.total_training_steps *.model.path
    data.ext data.val* data.train_files data.*_workers data.cache_dir data.tool_config_path data.function_tool_path
    reward.num_workers algorithm.filter_groups.max_*
"""
_SHAPING_ALL_THE_SAME = """
    trainer.critic_warmup trainer.v1.sampler trainer.v1.colocate_async ~.rollout.n ~.rollout.temperature ~.rollout.top_?
    ~.rollout.seed ~.rollout.ignore_eos ~.rollout.quantization ~.rollout.multi_turn ~.rollout.agent.*agent_loop*
"""
_LENGTHS = "data.max_*_length ~.rollout.*_length"  # tasks have limits of their own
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
    settings: Shaping | None = None  # an early checkpoint has none
    #: The settings that are compared only where both runs record them, such as a new key at its default.
    optional: set[str] = Field(set(), exclude=True)

    @classmethod
    def of(cls, config: RunConfig, dataset: Sized) -> "RunIdentity":
        """The identity of a run on that training set. `config` must be as it was before the trainer changed it."""
        is_heeded, specs = cache(lambda reader: reader.is_heeded(config)), config.ext.specs()
        own, optional = _declared(config.ext, "ext.{}")
        settings = {key: value for key, value in (_of_verl(config) | own).items() if is_heeded(reader_of(key))}
        settings["ext.pop_mask"] = "off" if config.ext.pop_mask == "off" else "on"
        for spec in specs:
            own, own_optional = _declared(spec, f"ext.{{}} of {spec.task}")
            settings, optional = settings | own, optional | own_optional
        helpers: Shaping = {
            f"the helpers in {key}": found for key, value in settings.items() if (found := _helpers_of(value))
        }
        portable = {key: _portable(value) for key, value in settings.items() if value is not None}
        return cls(
            model=config.model.path,
            lora_rank=config.model.lora_rank,
            ranks=config.ranks,
            critic=config.has_critic,
            tasks=[spec.task for spec in specs],
            training_instances=len(dataset),
            instances_a_step=config.batch_size,
            settings=portable | helpers | _data(config, dataset),
            optional=optional | helpers.keys(),  # a file that has come to import helpers differs itself
        )

    def changes(self, earlier: "RunIdentity") -> dict[str, str]:
        """For each field or setting that differs from `earlier`, a phrase that says how."""
        then, now = (run.model_dump(exclude={"settings"}) for run in (earlier, self))
        if earlier.settings is not None and self.settings is not None:
            are_other_tasks = earlier.tasks != self.tasks  # then all their keys differ, which tells nothing more
            for run, values in ((earlier, then), (self, now)):
                own = run.settings or {}
                values |= {key: value for key, value in own.items() if not (are_other_tasks and " of " in key)}
        unrecorded = self.optional - (then.keys() & now.keys())
        differing = [key for key in then | now if then.get(key) != now.get(key) and key not in unrecorded]
        return {key: f"{key} {_shown(then.get(key))}, not {_shown(now.get(key))}" for key in differing}


def _of_verl(config: RunConfig) -> dict[str, Any]:
    sections = {str(name): config.raw[name] for name in config.raw if name != "hydra"}
    values = flattened(
        {name: OmegaConf.to_container(own, resolve=True) for name, own in sections.items() if OmegaConf.is_config(own)}
    )
    counted = _SHAPING_ALL_THE_SAME if config.ext.tasks else f"{_SHAPING_ALL_THE_SAME} {_LENGTHS}"
    exempt = f"{NOT_SHAPING} {_LENGTHS}"
    return {key: value for key, value in values.items() if matches(key, counted) or not matches(key, exempt)}


def _declared(settings: Settings, form: str) -> tuple[dict[str, Any], set[str]]:
    """The values of the keys that shape training, and the names of the other keys and of those at a default."""
    values, chosen = (flattened(settings.model_dump(mode="json", exclude_defaults=only)) for only in (False, True))
    exempt = " ".join(keys_with(type(settings), Trait.OPERATIONAL, Trait.RESUMABLE))
    shaping = {key: value for key, value in values.items() if not matches(key, exempt)}
    defaults = {key for key, value in shaping.items() if key not in chosen and value is not None}
    optional = defaults | (values.keys() - shaping.keys())
    return {form.format(key): value for key, value in shaping.items()}, set(map(form.format, optional))


def _helpers_of(value: Any) -> list[JsonValue]:
    files = [Path(file) for item in (value if isinstance(value, list) else [value]) if (file := file_of(item))]
    return [_file_digest(helper) for file in files if file.is_file() for helper in code_files(file)[1:]]


def _data(config: RunConfig, dataset: Sized) -> Shaping:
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
