"""What the commands, tasks, recipes and results offer, a name a line. A release pins those that its docs show."""

import inspect
from importlib.metadata import entry_points

import gymnasium
from omegaconf import OmegaConf
from pydantic import BaseModel

from ragen_tasks import cli as ragen_tasks_cli
from ragen_tasks.spec import shipped_groups, shipped_tasks
from support import ROOT
from support.evaluation import over_http
from verl_ext import cli as verl_ext_cli

RECIPES = ROOT / "verl_ext/config/ext"


def flags(parser):
    for name, command in parser._subparsers._group_actions[0].choices.items():
        for action in command._actions:
            for flag in {*action.option_strings} - {"-h", "--help"}:
                yield from (f"{parser.prog} {name} {flag} {value}".strip() for value in action.choices or [""])
        yield f"{parser.prog} {name}"


def fields(model):
    for name, field in model.model_fields.items():
        nested = inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel)
        yield from (f"{name}.{inner}" for inner in fields(field.annotation)) if nested else [name]


def keys(node):
    for name, value in node.items():
        yield from (f"{name}.{inner}" for inner in keys(value)) if value and isinstance(value, dict) else [name]


def recipe_keys(name):
    recipe = OmegaConf.to_container(OmegaConf.load(RECIPES / f"{name}.yaml"))
    yield from keys(recipe.get("ext", {}))
    for included in recipe.get("defaults", []):
        if isinstance(included, str) and included != "_self_":
            yield from recipe_keys(included)


def metrics(task):
    scores, _, _ = over_http(lambda body: "<answer>Up</answer>", task=task, ragen={"rollouts": 2})
    return (name.removesuffix(",none") for name in scores if name.endswith(",none") and "stderr" not in name)


def surface():
    yield from (line for cli in (ragen_tasks_cli, verl_ext_cli) for line in flags(cli._parser()))
    yield from (f"task {name}" for name in (*shipped_tasks(), *shipped_groups()))
    yield from (f"gymnasium {name}" for name in gymnasium.registry if name.startswith("ragen/"))
    for kind in entry_points(group="ragen_tasks.kinds"):
        yield from (f"key {key}" for key in fields(kind.load()))
    for path in RECIPES.glob("*.yaml"):
        if path.stem != "core":  # only a part of the others
            yield from (f"ext.{key}" for key in recipe_keys(path.stem))
            yield f"recipe {path.stem}"
    for task in ("ragen_sokoban", "ragen_webshop", "agentic_rag_mini", "agentic_rag_multi"):
        yield from (f"metric {name}" for name in metrics(task))
