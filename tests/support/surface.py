"""What the commands, tasks, recipes and results offer, a name a line. A release pins those that its docs show."""

import inspect
from importlib.metadata import entry_points

import gymnasium
from pydantic import BaseModel

from ragen_tasks import cli as ragen_tasks_cli
from ragen_tasks.spec import shipped_groups, shipped_tasks
from support.evaluation import over_http
from verl_ext import cli as verl_ext_cli
from verl_ext.config.recipes import declared_config, recipe_names, recipe_values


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


def recipe_keys(name):
    """With the sections, of which some are empty."""
    yield from (f"ext.{section}.{key}" for section in ("env", "rewards") for key in declared_config().ext[section])
    for key in filter(lambda key: key.startswith("ext."), recipe_values(name)):
        yield from (key, key.rpartition(".")[0])


def metrics(task):
    scores, _, _ = over_http(lambda body: "<answer>Up</answer>", task=task, ragen={"rollouts": 2})
    return (name.removesuffix(",none") for name in scores if name.endswith(",none") and "stderr" not in name)


def surface():
    yield from (line for cli in (ragen_tasks_cli, verl_ext_cli) for line in flags(cli._parser()))
    yield from (f"task {name}" for name in (*shipped_tasks(), *shipped_groups()))
    yield from (f"gymnasium {name}" for name in gymnasium.registry if name.startswith("ragen/"))
    for kind in entry_points(group="ragen_tasks.kinds"):
        yield from (f"key {key}" for key in fields(kind.load()))
    for name in set(recipe_names()) - {"core"}:  # only a part of the others
        yield from (*recipe_keys(name), f"recipe {name}")
    for task in ("ragen_sokoban", "ragen_webshop", "agentic_rag_mini", "agentic_rag_multi"):
        yield from (f"metric {name}" for name in metrics(task))
