"""The `ragen-tasks` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from ragen_tasks import terminal
from ragen_tasks.conformance import check_task
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.spec import TaskSpec, load_spec, shipped_groups, shipped_tasks


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (InputError, ServerError) as error:
        print(f"ragen-tasks: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`; Python would try to flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ragen-tasks", description="Look at, play and check multi-turn tasks.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    settings = argparse.ArgumentParser(add_help=False)
    settings.add_argument(
        "--set", type=_settings, default={}, metavar="JSON", help="""keys of the YAML to change: '{"max_turns": 3}'"""
    )

    def command(name: str, run: Any, purpose: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.", parents=parents)
        added.set_defaults(run=run)
        return added

    command("list", _list, "show the built-in tasks and groups")

    play = command("play", _play, "play an episode in the terminal", settings)
    play.add_argument("task", help="a built-in task's name, or a YAML file")
    play.add_argument("--instance", type=int, default=0, metavar="N", help="its place in the task, from 0")
    play.add_argument("--rollout", type=int, default=0, metavar="N", help="which draw of chance, from 0")

    check = command("check", _check, "validate a task and run the conformance suite on it", settings)
    check.add_argument("task", metavar="FILE", help="a YAML file, or a built-in task's name")

    baselines = command("baselines", _baselines, "score players that need no model", settings)
    baselines.add_argument("tasks", nargs="*", default=["ragen"], help="names, groups or YAML files (default: ragen)")
    baselines.add_argument("--limit", type=int, metavar="N", help="only the first N instances, as in lm_eval")
    baselines.add_argument("--json", action="store_true", help="print JSON, not a table")
    return parser


def _settings(text: str) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"this is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise argparse.ArgumentTypeError("""give keys and values, such as '{"max_turns": 3}'""")
    return settings


def _show(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    for row in (headers, *rows):
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _list(_: argparse.Namespace) -> None:
    rows = []
    for name, path in shipped_tasks().items():
        spec, first_line = load_spec(name), path.read_text(encoding="utf-8").partition("\n")[0]
        about = first_line.removeprefix("# ") if first_line.startswith("#") else ""
        rows.append([name, *map(str, (spec.version, spec.max_turns, spec.rollouts)), about])
    _show(["Task", "Version", "Turns", "Rollouts", "About"], rows)
    print()
    _show(["Group", "Tasks"], [[group, ", ".join(members)] for group, members in shipped_groups().items()])


def _play(arguments: argparse.Namespace) -> None:
    task = load_spec(arguments.task, arguments.set).open()
    instances = task.instances("validation")
    if not 0 <= arguments.instance < len(instances):
        raise InputError(f"--instance: {arguments.task} has instances 0 to {len(instances) - 1}.")
    terminal.play(task, instances[arguments.instance], arguments.rollout)


def _check(arguments: argparse.Namespace) -> int:
    spec, faults = load_spec(arguments.task, arguments.set), 0
    for check, fault in check_task(spec):
        print(f"FAILED  {check}: {fault}" if fault else f"ok      {check}", flush=True)
        faults += bool(fault)
    print(f"{spec.task} fails {faults} of the checks." if faults else f"{spec.task} is ready for lm_eval.")
    return int(faults > 0)


def _baselines(arguments: argparse.Namespace) -> None:
    if arguments.limit is not None and arguments.limit < 1:
        raise InputError("--limit must be at least 1.")
    names = [name for asked in arguments.tasks for name in shipped_groups().get(asked, [asked])]
    specs = [load_spec(name, arguments.set) for name in dict.fromkeys(names)]
    found: list[dict[str, Any]] = []
    faults = []
    for spec in specs:
        try:
            found += _baselines_of(spec, arguments.limit)
        except InputError as error:  # one task's missing data should not cost the others' figures
            faults.append(str(error))
    if arguments.json:
        print(json.dumps(found, indent=2))
    elif found:
        rows = [[row["task"], row["player"], _scores(row["scores"]), row["method"]] for row in found]
        _show(["Task", "Player", "Success", "Method"], rows)
    if faults:
        raise InputError("\n".join(faults))


def _baselines_of(spec: TaskSpec, limit: int | None) -> list[dict[str, Any]]:
    task = spec.open()
    baselines = task.baselines(task.instances("validation")[:limit])
    if not baselines:
        raise InputError(f"{spec.task} has no scripted players: its actions are open text.")
    return [{"task": spec.task, "player": name, "scores": scores, "method": how} for name, scores, how in baselines]


def _scores(scores: dict[str, float]) -> str:
    if "success_rate" not in scores:
        return "-"
    error = f" ± {scores['success_rate_stderr']:.1%}" if "success_rate_stderr" in scores else ""
    reward = f", reward {scores['reward']:.3f}" if "reward" in scores else ""
    return f"{scores['success_rate']:.1%}{error}{reward}"
