"""Tasks' instances as a verl dataset."""

import gc
import json
import random
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from torch.utils.data import Dataset

from ragen_tasks.data.instances import contents
from ragen_tasks.episode import Instance, Task
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.local import close_local
from verl_ext.config.schema import ExtSettings

# The defaults of data.train_files and data.val_files, which stand for the task's own instances.
OWN_TRAIN, OWN_VALIDATION = "task:train", "task:validation"

MAX_HELD_OUT = 256


def open_tasks(ext: ExtSettings) -> dict[str, Task]:
    """The run's tasks by name, opened once a process."""
    return _open_tasks(ext.model_dump_json())


def close_tasks() -> None:
    """Let go of what the tasks hold, such as an index."""
    _open_tasks.cache_clear()
    _read.cache_clear()
    close_local()
    gc.collect()  # a task and its batcher refer to each other
    torch.cuda.empty_cache()


@lru_cache(maxsize=1)
def _open_tasks(ext_json: str) -> dict[str, Task]:
    return {spec.task: spec.open() for spec in ExtSettings.model_validate_json(ext_json).specs()}


class TaskDataset(Dataset):
    """One row an instance. The agent loop builds the prompts.

    Training on files with nothing named to validate on holds a tenth of them out, up to `MAX_HELD_OUT`. Whatever is
    validated on is left out of training.
    """

    def __init__(
        self,
        data_files: str | Sequence[str],
        config: DictConfig,
        max_samples: int = -1,
        ext: ExtSettings | None = None,
        **_: Any,
    ) -> None:
        """`config` is verl's `data` section. verl gives no `ext`, so that section holds a copy of the settings."""
        tasks = open_tasks(ext := ext or ExtSettings.of(config.ext))
        self.held_out, self.left_out = False, 0
        self.items: list[tuple[str, Instance]] = []
        #: For each task, what its instances are played with, such as a corpus.
        self.resources: dict[str, dict[str, Any]] = {}
        if len(tasks) > 1 and (config.train_files, config.val_files) != (OWN_TRAIN, OWN_VALIDATION):
            raise InputError(
                "data.train_files and data.val_files replace one task's instances. Name one in ext.tasks, or in a mix "
                "set +ext.env.train_questions.TASK=FILE for each task."
            )
        for number, (name, task) in enumerate(tasks.items()):
            needs_validation_set = config.val_files == OWN_VALIDATION and not task.spec.brings_validation_set()
            if config.train_files != OWN_TRAIN and needs_validation_set:
                self.held_out = True
                train, validation = _hold_out(_instances(task, config.train_files))
                instances = validation if data_files == OWN_VALIDATION else train
            elif data_files == config.train_files and not ext.allow_overlap:
                every = _instances(task, data_files)
                instances = _without(every, _instances(task, config.val_files))
                self.left_out += len(every) - len(instances)
                if not instances:
                    raise InputError(
                        f"{name}: every training instance is a validation instance too. Give data.val_files others, "
                        "or set ext.allow_overlap=true to validate on what is trained on."
                    )
            else:
                instances = _instances(task, data_files)
            self.resources[name] = task.resources()
            # Each task gets its share of a cap. Validation is on the same instances in every run.
            share = max(1, (max_samples + number) // len(tasks))
            if max_samples > 0 and share < len(instances):
                seed = (config.seed or 0) if data_files == config.train_files else 0
                instances = [instances[i] for i in sorted(random.Random(seed).sample(range(len(instances)), share))]
            self.items += [(name, instance) for instance in instances]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        task, instance = self.items[index]
        return {
            "index": index,
            "data_source": task,
            "instance": json.dumps(instance),
            "raw_prompt": "",  # verl counts a batch by this column
            "reward_model": {"ground_truth": instance.get("answers")},
        }


def _instances(task: Task, files: str | Sequence[str] | None) -> list[Instance]:
    if not files:
        raise InputError(f"data.train_files and data.val_files take paths, or {OWN_TRAIN} and {OWN_VALIDATION}.")
    return [instance for file in ([files] if isinstance(files, str) else files) for instance in _read(task, file)]


@cache  # the training set and the validation set each need both
def _read(task: Task, file: str) -> list[Instance]:
    if file in (OWN_TRAIN, OWN_VALIDATION):
        return task.instances("train" if file == OWN_TRAIN else "validation")
    return task.read_instances(Path(file).expanduser())


def _without(instances: list[Instance], validation: list[Instance]) -> list[Instance]:
    validated = {text for instance in validation for text in contents(instance)}
    return [instance for instance in instances if validated.isdisjoint(contents(instance))]


def _hold_out(instances: list[Instance]) -> tuple[list[Instance], list[Instance]]:
    """The same split in every run, whatever its seeds. A question that repeats is validated on once, or not at all."""
    distinct = list({tuple(contents(instance)): instance for instance in instances}.values())
    count = max(1, min(len(distinct) // 10, MAX_HELD_OUT))
    validation = [distinct[i] for i in sorted(random.Random(0).sample(range(len(distinct)), count))]
    return _without(instances, validation), validation
