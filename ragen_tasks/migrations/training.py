"""The `ext.` settings of releases 0.1.0 and 0.2.0, in commands, saved configs and checkpoints."""

from typing import Any

from ragen_tasks.migrations.prompts import with_first_prompts
from ragen_tasks.migrations.task_keys import MOVED_FROM_ENV

_OF_THE_JUDGE = ("model", "timeout", "concurrency", "max_tokens")

#: Hydra takes a key without a `+` only if the recipe has it.
FORMER_KEYS = {"env": dict.fromkeys(MOVED_FROM_ENV), "rewards": {f"judge_{name}": None for name in _OF_THE_JUDGE}}


def former_env_keys(kind: str) -> tuple[str, ...]:
    """Those that `with_current_keys` translates for a kind of task."""
    return MOVED_FROM_ENV if kind == "agentic_rag" else ()


def with_current_settings(ext: dict[str, Any]) -> dict[str, Any]:
    """The `ext` section with one judge setting, and with at most one name for each of a task's keys."""
    current, env = dict(ext), dict(ext.get("env") or {})
    # The present name outranks the former, unless it has only the value of +ext=agentic_rag_paper.
    for name, recipes in {"outcome": "f1", "pop_rule": "paper"}.items():
        if env.get(name) is not None and current.get(name) is not None:
            del (current if current[name] == recipes else env)[name]
    if isinstance(ext.get("rewards"), dict):
        current["rewards"] = _with_one_judge(ext["rewards"])
    return {**current, "env": env}


def _with_one_judge(rewards: dict[str, Any]) -> dict[str, Any]:
    current = {name: value for name, value in rewards.items() if name not in FORMER_KEYS["rewards"]}
    former = {name: rewards[f"judge_{name}"] for name in _OF_THE_JUDGE if rewards.get(f"judge_{name}") is not None}
    judge = rewards.get("judge")
    if isinstance(judge, dict):
        current["judge"] = former | judge
    elif "model" in former and "://" in str(judge):
        current["judge"] = {"url": judge, "max_tokens": 256, **former}
    elif "model" in former and judge == "cross_encoder":
        current["reranker"] = former["model"]
    return current


def current_worker_command(command: str) -> str:
    """Ray's `py_executable`."""
    return command.replace(" -m verl_ext.forking ", " -m verl_ext.cpu.forking ")


def with_current_identity(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that a checkpoint records, by their dotted keys."""
    repeated = tuple(f"ext.env.{name} of {task}" for name in MOVED_FROM_ENV for task in _question_tasks(settings))
    current = {name: value for name, value in settings.items() if name not in repeated}
    judge = "ext.rewards.judge"
    model, max_tokens = current.pop(f"{judge}_model", None), current.pop(f"{judge}_max_tokens", None)
    if current.get(judge) == "a server":
        current |= {f"{judge}.url": current.pop(judge), f"{judge}.model": model, f"{judge}.max_tokens": max_tokens}
    elif current.get(judge) == "cross_encoder" and model:
        current["ext.rewards.reranker"] = model
    return with_first_prompts(current)


def _question_tasks(settings: dict[str, Any]) -> list[str]:
    kinds = {name.removeprefix("ext.kind of "): kind for name, kind in settings.items() if name.startswith("ext.kind ")}
    return [task for task, kind in kinds.items() if former_env_keys(kind)]
