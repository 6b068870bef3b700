"""The `ragen-tasks` command."""

import argparse
import json
import shlex
import sys
import webbrowser
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ragen_tasks import terminal
from ragen_tasks.baselines.budget import encoder_of
from ragen_tasks.commands import new_parser, run_command
from ragen_tasks.conformance import check_task
from ragen_tasks.episode.task import Encode
from ragen_tasks.errors import InputError
from ragen_tasks.leaderboard.entry import entry_folders
from ragen_tasks.leaderboard.protocol import Protocol
from ragen_tasks.leaderboard.submit import Claims, submit
from ragen_tasks.leaderboard.verify import CANNOT_PROVE, verify
from ragen_tasks.new_task import sorts, write_task
from ragen_tasks.report.export import Unit, check_destination, export
from ragen_tasks.report.leaderboard import TABLE_FILE, write_leaderboard
from ragen_tasks.report.pages import write_pages
from ragen_tasks.report.published import PAPERS
from ragen_tasks.report.runs import final_runs, read_runs, with_tasks
from ragen_tasks.report.table import beside_paper, comparison
from ragen_tasks.report.viewer import cards_of, render_report, svg_files
from ragen_tasks.spec import TaskSpec, description_of, load_spec, shipped_groups, shipped_tasks


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), argv)


def _parser() -> argparse.ArgumentParser:
    parser, commands = new_parser("ragen-tasks", "Play and check multi-turn tasks, and show their runs.")
    settings = argparse.ArgumentParser(add_help=False)
    settings.add_argument(
        "--set", type=_settings, default={}, metavar="JSON", help="""keys of the YAML to change: '{"max_turns": 3}'"""
    )

    def command(name: str, run: Any, purpose: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", parents=parents
        )
        added.set_defaults(run=run)
        return added

    command("list", _list, "show the built-in tasks and groups")

    new = command("new", _new, "write a working task to start from")
    new.formatter_class = argparse.RawDescriptionHelpFormatter
    new.epilog = "\n".join(["sorts:", *(f"  {sort:<10} {about}" for sort, about in sorts().items())])
    new.add_argument("sort", nargs="?", choices=sorts(), metavar="SORT", help="one of those below")
    new.add_argument("name", nargs="?", metavar="NAME", help="the task's name (default: my_SORT)")
    new.add_argument("-o", "--out", type=Path, metavar="DIR", help="a new folder (default: tasks/NAME)")

    play = command("play", _play, "play an episode in the terminal", settings)
    play.add_argument("task", help="a built-in task's name, or a YAML file")
    play.add_argument("--instance", type=int, default=0, metavar="N", help="its place in the task, from 0")
    play.add_argument("--rollout", type=int, default=0, metavar="N", help="which draw of chance, from 0")

    check = command("check", _check, "validate a task and run the conformance suite on it", settings)
    check.add_argument("task", metavar="FILE", help="a YAML file, or a built-in task's name")

    baselines = command("baselines", _baselines, "score players that need no model", settings)
    baselines.add_argument("tasks", nargs="*", default=["ragen"], help="names, groups or YAML files (default: ragen)")
    baselines.add_argument("--limit", type=int, metavar="N", help="only the first N instances, as in lm_eval")
    baselines.add_argument("--tokenizer", metavar="MODEL", help="hold the players to the token limits, as it counts")
    baselines.add_argument("--json", action="store_true", help="print JSON, not a table")

    runs = argparse.ArgumentParser(add_help=False)
    runs.add_argument(
        "runs", type=Path, nargs="+", metavar="DIR", help="lm-eval's output, an entry, or a training run's folder"
    )
    runs.add_argument("--tasks", type=_names, default=[], help="only these tasks or groups, as a,b")

    report = command("report", _report, "write one HTML file with the scores and episodes of some runs", runs)
    report.add_argument("-o", "--out", type=Path, default="report.html", help="the page (default: report.html)")
    report.add_argument("--svg", type=Path, metavar="DIR", help="also save each plot in this folder")
    report.add_argument("--open", action="store_true", help="also show it in the browser")

    table = command("table", _table, "print runs side by side, and write their episodes or turns as a table", runs)
    shown = table.add_mutually_exclusive_group()
    shown.add_argument("--metric", type=_names, action="extend", help="what to compare, as a,b (default: success_rate)")
    shown.add_argument(
        "--published", choices=list(PAPERS), help="lay the runs out as this paper's table, above its rows"
    )
    table.add_argument("--baseline", metavar="TASK", help="compare each task that has its instances with this one")
    table.add_argument("--latex", action="store_true", help="print LaTeX, not Markdown")
    table.add_argument(
        "--episodes", type=Path, metavar="FILE", help="write a row for each episode, as .csv or .parquet"
    )
    table.add_argument("--turns", type=Path, metavar="FILE", help="write a row for each turn, as .csv or .parquet")

    entry = command("submit", _submit, "turn lm-eval's output into a leaderboard entry")
    entry.add_argument("results", type=Path, metavar="RESULTS_DIR", help="lm_eval's --output_path, or one results file")
    entry.add_argument("--name", required=True, help="what the leaderboard calls the entry")
    entry.add_argument("-o", "--out", type=Path, required=True, help="a new folder for the entry")
    entry.add_argument(
        "--trained-on", type=_names, metavar="TASKS", help="those that the model saw in training: a,b or all or none"
    )
    entry.add_argument("--tasks", type=_names, default=[], help="only these tasks of the run, as a,b")
    entry.add_argument("--model", help="the model's public name, if the run loaded it from a folder")
    entry.add_argument("--revision", help="its commit or version, if lm-eval did not record one")
    entry.add_argument("--note", help="a line for readers, such as how the model was trained")

    replay = command("verify", _verify, "replay entries and recompute their scores, with no model")
    replay.add_argument("entries", type=Path, nargs="+", metavar="DIR", help="an entry, or a folder of entries")

    board = command("leaderboard", _leaderboard, "verify entries, and write a static site and a Markdown table")
    board.add_argument(
        "entries", type=Path, nargs="?", default="leaderboard", metavar="DIR", help="the entries (default: leaderboard)"
    )
    board.add_argument("-o", "--out", type=Path, default="site", help="the site's folder (default: site)")
    board.add_argument("--repository", metavar="URL", help="where entries are submitted, for the site to link to")
    return parser


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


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
    for name in shipped_tasks():
        spec = load_spec(name)
        rows.append([name, *map(str, (spec.version, spec.max_turns, spec.rollouts)), description_of(name)])
    _show(["Task", "Version", "Turns", "Rollouts", "About"], rows)
    print()
    _show(["Group", "Tasks"], [[group, ", ".join(members)] for group, members in shipped_groups().items()])


def _new(arguments: argparse.Namespace) -> None:
    if arguments.sort is None:
        _show(["Sort", "About"], list(sorts().items()))
        print("\nWrite one with: ragen-tasks new SORT [NAME]")
        return
    name = arguments.name or f"my_{arguments.sort}"
    path = write_task(arguments.sort, name, arguments.out or Path("tasks", name))
    print(f"Wrote {', '.join(sorted(file.name for file in path.parent.iterdir()))} in {path.parent}. Next:")
    for step in ("ragen-tasks check", "ragen-tasks play", "lm_eval --model ... --tasks"):
        print(f"  {step} {shlex.quote(str(path))}")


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
    faults, encode = [], encoder_of(arguments.tokenizer) if arguments.tokenizer else None
    for spec in specs:
        try:
            found += _baselines_of(spec, arguments.limit, encode)
        except InputError as error:  # one task's missing data should not cost the others' figures
            faults.append(str(error))
    if arguments.json:
        print(json.dumps(found, indent=2))
    elif found:
        rows = [[row["task"], row["player"], _scores(row["scores"]), row["method"]] for row in found]
        _show(["Task", "Player", "Success", "Method"], rows)
    if faults:
        raise InputError("\n".join(faults))


def _baselines_of(spec: TaskSpec, limit: int | None, encode: Encode | None) -> list[dict[str, Any]]:
    task = spec.open()
    task.encode = encode
    baselines = task.baselines(task.instances("validation")[:limit])
    if not baselines:
        raise InputError(f"{spec.task} has no scripted players: its actions are open text.")
    return [{"task": spec.task, "player": name, "scores": scores, "method": how} for name, scores, how in baselines]


def _scores(scores: dict[str, float]) -> str:
    if "success_rate" not in scores:
        return "-"
    error = f" ± {scores['success_rate_stderr']:.1%}" if "success_rate_stderr" in scores else ""
    reward = f", reward {scores['reward']:.3f}" if "reward" in scores else ""
    answers = f", EM {scores['em']:.3f}, F1 {scores['f1']:.3f}" if "f1" in scores else ""
    return f"{scores['success_rate']:.1%}{error}{reward}{answers}"


def _report(arguments: argparse.Namespace) -> None:
    runs = with_tasks(read_runs(arguments.runs, needs_episodes=False), arguments.tasks)
    out = arguments.out / "report.html" if arguments.out.is_dir() else arguments.out
    cards = cards_of(runs)
    plots = svg_files(cards, arguments.svg) if arguments.svg else {}
    if arguments.svg and not plots:
        raise InputError("--svg: nothing is plotted. Give a training run, or two runs or tasks on the same instances.")
    write_pages({out: render_report(runs, cards), **plots})
    episodes = sum(len(played.episodes) for run in runs for played in run.tasks.values())
    print(f"Wrote {out}: {episodes:,} episodes, {out.stat().st_size / 1e6:.1f} MB.")
    for path in plots:
        print(f"Wrote {path}.")
    if arguments.open and not webbrowser.open(out.resolve().as_uri()):
        print("No browser is set up here. The file needs nothing else, so copy it to a machine that has one.")


def _table(arguments: argparse.Namespace) -> None:
    asked: dict[Unit, Path | None] = {"episodes": arguments.episodes, "turns": arguments.turns}
    files = {unit: path for unit, path in asked.items() if path}
    if len(set(files.values())) < len(files):
        raise InputError("--episodes and --turns name the same file. Give each its own.")
    if arguments.published and arguments.baseline:
        raise InputError("--published compares runs with the first one. Remove --baseline.")
    for unit, path in files.items():
        check_destination(path, unit)
    runs = with_tasks(read_runs(arguments.runs, with_transcripts=bool(files)), arguments.tasks)
    if arguments.published:
        table = beside_paper(final_runs(runs), PAPERS[arguments.published])
    else:
        table = comparison(final_runs(runs), arguments.metric or ["success_rate"], arguments.baseline)
    print(table.latex() if arguments.latex else table.markdown())
    for unit, path in files.items():
        print(export(runs, unit, path), file=sys.stderr)


def _submit(arguments: argparse.Namespace) -> None:
    claims = Claims(*(getattr(arguments, field) for field in Claims._fields))
    entry, remarks = submit(arguments.results, arguments.out, claims, arguments.tasks)
    rows = [[task, str(result.rollouts), _scores(result.scores)] for task, result in entry.tasks.items()]
    _show(["Task", "Rollouts", "Success"], rows)
    print("", *remarks, f"Wrote {arguments.out}. It publishes this command:", entry.command, sep="\n")


def _verify(arguments: argparse.Namespace) -> int:
    open_protocol, refused = cache(Protocol), 0
    for folder in [folder for path in arguments.entries for folder in entry_folders(path)]:
        try:
            tasks = verify(folder, open_protocol).tasks
        except InputError as error:
            print(f"REFUSED  {error}", file=sys.stderr, flush=True)
            refused += 1
            continue
        for task, played in tasks.items():
            print(f"ok       {folder}: {task}, {len(played.episodes):,} episodes, {_scores(played.scores())}")
            for note in played.notes:
                print(f"         marked: {note}")
    if not refused:
        print(CANNOT_PROVE)
    return int(refused > 0)


def _leaderboard(arguments: argparse.Namespace) -> None:
    write_leaderboard(arguments.entries, arguments.out, arguments.repository)
    print(f"Wrote {arguments.out / 'index.html'} and {arguments.out / TABLE_FILE}.")
