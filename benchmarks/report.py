"""How long entries take to verify, and how quick their report is in a browser, in CPU time.

    python benchmarks/report.py CHROMIUM [ENTRY] [--tasks TASK,TASK]

Verifying is timed in a new process, with its imports. The browser's figures are the CPU time of the page's main thread.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from ragen_tasks.leaderboard.entry import read_entry

ACTIONS = {
    "Filter by outcome": lambda page: page.select_option("#outcome", "Not solved"),
    "Next episode": lambda page: page.keyboard.press("j"),
    "Next step": lambda page: page.keyboard.press("ArrowRight"),
}


def timed(*words: object) -> float:
    before = os.times()
    subprocess.run([Path(sys.executable).with_name("ragen-tasks"), *map(str, words)], check=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def with_only(source: Path, tasks: list[str], folder: Path) -> Path:
    entry = read_entry(source)
    kept = {task: entry.tasks[task] for task in tasks}
    entry = entry.model_copy(update={"tasks": kept})
    entry = entry.model_copy(update={"command": entry.own_command()})
    (shutil.copytree(source, folder) / "entry.json").write_text(entry.model_dump_json())
    return folder


def browse(chromium: str, address: str) -> dict[str, int]:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"]).new_page()
        session, milliseconds = page.context.new_cdp_session(page), {}
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy() -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        for name, action in {"Open": lambda page: page.goto(address), **ACTIONS}.items():
            before = 0 if name == "Open" else busy()
            action(page)
            page.wait_for_selector("#players[aria-busy=false]")
            page.evaluate("document.activeElement.blur(); new Promise(requestAnimationFrame)")
            milliseconds[name] = round(1000 * (busy() - before))
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chromium")
    parser.add_argument("entry", nargs="?", type=Path, default="leaderboard/random")
    parser.add_argument("--tasks", default="ragen_sokoban,ragen_frozenlake,ragen_bandit")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        entry = with_only(arguments.entry, arguments.tasks.split(","), Path(scratch, "entry"))
        report = Path(scratch, "report.html")
        print(f"verify: {timed('verify', entry):.1f} s")
        print(f"report: {timed('report', entry, '--out', report):.1f} s")
        print("browser, in ms:", json.dumps(browse(arguments.chromium, report.as_uri())))


if __name__ == "__main__":
    main()
