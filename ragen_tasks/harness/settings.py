"""A task's spec from what lm-eval gives it: a YAML's keys, a group's, --metadata and --gen_kwargs."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ragen_tasks.data.yaml_files import read_yaml
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Trait, keys_with
from ragen_tasks.settings.layers import MERGED_KEYS, file_of
from ragen_tasks.spec import HOST_KEYS, TaskSpec, build_spec, shipped_groups
from ragen_tasks.user_code.loading import code_files

#: Every task name that lm-eval has indexed in this process.
indexed_names: set[str] = set()
#: The key under which a task's config learns the file that it came from.
YAML_PATH = "yaml_path"

#: lm-eval's other names for `max_gen_toks`.
LENGTH_ALIASES = ("max_new_tokens", "max_tokens", "max_completion_tokens")
_NO_SETTINGS = (*HOST_KEYS, YAML_PATH)


def specs_of(config: Mapping[str, Any]) -> tuple[TaskSpec, TaskSpec]:
    """The spec that the task's YAML declares, and the one that this run asks for."""
    metadata = config.get("metadata") or {}
    overrides = _overrides(metadata.get("ragen", {}), config["task"])
    source = config.get(YAML_PATH) or metadata.get("config_source", "inline")
    path = None if source == "inline" else Path(source)
    # Our reader refuses a repeated key, and lm-eval's follows `include:`.
    own = config if path is None else read_yaml(path)
    if path and "include" in own:
        from lm_eval.tasks._yaml_loader import load_yaml  # its package calls `register`, which imports this module

        own = load_yaml(path, resolve_func=False)
    # lm-eval lets a group's keys replace its members', where an `env` should be laid over theirs.
    from_group = {key: value for key, value in config.items() if key not in _NO_SETTINGS and own.get(key) != value}
    return build_spec(own, path), build_spec(own, path, from_group, *overrides)


def _overrides(settings: Any, task: str) -> list[Mapping[str, Any]]:
    """The settings under `--metadata '{"ragen": ...}'` for all tasks, then for this one's groups, then for it."""
    if not isinstance(settings, Mapping):
        raise InputError(f'--metadata: "ragen" must hold keys and values, such as {{"rollouts": 1}}, not {settings!r}.')
    by_name = {
        key: value
        for key, value in settings.items()
        if (key == task or key in indexed_names) and key not in MERGED_KEYS and isinstance(value, Mapping)
    }
    names = [*(group for group, members in shipped_groups().items() if task in members), task]
    for_all = {key: value for key, value in settings.items() if key not in by_name}
    return [for_all, *(by_name.get(name, {}) for name in names)]


def generation_kwargs(spec: TaskSpec) -> dict[str, Any]:
    """A task's sampling settings under lm-eval's names.

    There are no stop strings. lm-eval strips them, so a reply that was cut off would look like one that closed its
    tag, and a tag inside reasoning would end the reply.
    """
    return {
        "temperature": spec.temperature,
        "do_sample": spec.temperature > 0,
        "max_gen_toks": spec.max_tokens,
        "until": [],
    }


def sampling_overrides(gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The task settings that --gen_kwargs changes."""
    if gen_kwargs.get("until") or gen_kwargs.get("stop"):
        raise InputError("--gen_kwargs: multi-turn tasks cut replies themselves. Leave out `until` and `stop`.")
    if "seed" in gen_kwargs:
        raise InputError("--gen_kwargs: one `seed` would make all rollouts alike. Use --seed.")
    if gen_kwargs.get("n", 1) != 1 or gen_kwargs.get("num_return_sequences", 1) != 1:
        raise InputError(
            """--gen_kwargs: a call gives one reply. For more, use --metadata '{"ragen": {"rollouts": N}}'."""
        )
    overrides = {}
    if lengths := [gen_kwargs[key] for key in ("max_gen_toks", *LENGTH_ALIASES) if key in gen_kwargs]:
        overrides["max_tokens"] = lengths[0]
    if "temperature" in gen_kwargs:
        overrides["temperature"] = gen_kwargs["temperature"]
    if not gen_kwargs.get("do_sample", True):
        overrides["temperature"] = 0.0
    return overrides


def changed_settings(
    declared: TaskSpec, used: TaskSpec, gen_kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Each setting that can change a score, with its value in the YAML and in this run."""
    before, after = declared.model_dump(mode="json"), used.model_dump(mode="json")
    for key, value in after.items():
        is_section = key in MERGED_KEYS and value and before.get(key)
        changes = [(f"{key}.{name}", before[key].get(name), value[name]) for name in value] if is_section else []
        for change in changes or [(key, before.get(key), value)]:
            if change[0] not in keys_with(type(used), Trait.OPERATIONAL):
                yield change
    harmless = (*generation_kwargs(used), *LENGTH_ALIASES, "logprobs", "top_logprobs")
    yield from ((f"gen_kwargs.{key}", None, value) for key, value in gen_kwargs.items() if key not in harmless)


def run_digest(spec: TaskSpec) -> str:
    """A short hash of the settings, and of each file of code that they name as `file.py:name`, with its helpers."""
    files = sorted(set(_code_files(spec.model_dump(mode="json"))))
    return hashlib.sha256(b"\0".join([spec.model_dump_json().encode(), *map(Path.read_bytes, files)])).hexdigest()[:16]


def _code_files(value: Any) -> Iterator[Path]:
    if isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _code_files(inner)
    elif (file := file_of(value)) and os.path.isfile(file):  # noqa: PTH113 (`Path` raises on a long text)
        yield from code_files(Path(file))
