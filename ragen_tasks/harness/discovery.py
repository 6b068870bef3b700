"""Making lm-eval find our tasks, and recognise users' own."""

import os
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ragen_tasks.harness.secrecy import filter_the_log
from ragen_tasks.harness.settings import YAML_PATH, indexed_names
from ragen_tasks.harness.task import MultiTurnTask
from ragen_tasks.spec import TASK_CONFIGS
from ragen_tasks.utils.flashinfer import sampler_variables


def register() -> None:
    """Make every new `TaskManager` find our tasks.

    An ordinary install does this by itself. Call it after `pip install --target`, or in a notebook that was started
    before the install.
    """
    from lm_eval.tasks import manager

    stock_build = manager.TaskIndex.build
    if stock_build.__module__ == __name__:
        return
    stock_folder = Path(manager.__file__).parent

    # No public seam adds a folder to a TaskManager that lm-eval's command line makes.
    def build(paths: Iterable[Path], **options: Any) -> dict[str, Any]:
        folders = list(paths)
        # The folder is there already once lm-eval reads our entry point, or under a user's --include_path.
        if not any(TASK_CONFIGS.is_relative_to(Path(folder).resolve()) for folder in folders):
            folders.insert(int(stock_folder in folders), TASK_CONFIGS)  # later folders win, so users' tasks do
        index = stock_build(folders, **options)
        indexed_names.update(index)
        return index

    manager.TaskIndex.build = staticmethod(build)
    if find_spec("vllm"):  # lm-eval starts the model before it loads any task, so there is no later chance
        os.environ.update(sampler_variables())
    _mark_our_yamls()
    _name_missing_extras()
    filter_the_log()


def _mark_our_yamls() -> None:
    """Supply a missing `class:`, and the path that lm-eval forgets when --tasks names a file or a folder."""
    from lm_eval.tasks import _factory, _yaml_loader

    stock_load = _yaml_loader.load_yaml

    def load_yaml(path: str | Path, *, resolve_func: bool = True, **options: Any) -> dict[str, Any]:
        config = stock_load(path, resolve_func=resolve_func, **options)
        implied = MultiTurnTask if "task" in config and {"extends", "env_id"} & set(config) else None
        if resolve_func and config.get("class", implied) is MultiTurnTask:
            return {**config, "class": MultiTurnTask, YAML_PATH: str(Path(path).expanduser().resolve())}
        return config

    _yaml_loader.load_yaml = _factory.load_yaml = load_yaml


def _name_missing_extras() -> None:
    """The base install has no torch, and lm-eval would say only which import failed."""
    from lm_eval.api import registry

    stock_get = registry.get_model

    def get_model(model_name: str) -> Any:
        try:
            return stock_get(model_name)
        except ModuleNotFoundError as error:
            if model_name in ("hf", "vllm"):
                error.msg = f"{error.msg}. Run: pip install 'ragen-agent-eval[{model_name}]'"
            raise

    registry.get_model = get_model
