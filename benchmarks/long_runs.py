"""The peak memory and CPU time of `submit`, `verify`, `report` and `table` on a reasoning model's run.

    python benchmarks/long_runs.py FOLDER [--rollouts 16]

It writes what lm-eval would for `ragen_sokoban_long`, if every reply were 8,000 words drawn by Zipf's law and every
episode took all its turns. That takes about 3 GB of FOLDER. It then verifies the largest episodes allowed.
"""

import argparse
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
from itertools import accumulate, product
from pathlib import Path

from ragen_tasks import load_task
from ragen_tasks.episode import Task, Transcript
from ragen_tasks.leaderboard.entry import MAX_EPISODE_BYTES, MAX_ROLLOUTS
from ragen_tasks.leaderboard.verify import stored

TASK, STAMP = "ragen_sokoban_long", "2026-01-01T00-00-00"


def played(task: Task, instance: dict, rollout: int, reasoning: str) -> Transcript:
    episode = task.start(instance, rollout)
    while not episode.done:
        episode.step(f"<think>{rollout} {len(episode.transcript.turns)} {reasoning}</think><answer>Wait</answer>")
    return episode.transcript


def write_run(folder: Path, rollouts: int) -> None:
    task, rng = load_task(TASK, rollouts=rollouts), random.Random(0)
    words = ["".join(letters) for letters in product("etaoinshrdlu", repeat=3)]
    text = " ".join(rng.choices(words, cum_weights=list(accumulate(1 / n for n in range(1, 1729))), k=8000))
    instances = task.instances("validation")
    folder.mkdir(parents=True)
    with (folder / f"samples_{TASK}_{STAMP}.jsonl").open("w") as file:
        for number, instance in enumerate(instances):
            texts = [played(task, instance, rollout, text).model_dump_json() for rollout in range(rollouts)]
            row = {"doc_id": number, "doc": {"instance": json.dumps(instance)}, "resps": texts, "filtered_resps": texts}
            print(json.dumps(row), file=file)
    record = {"format_version": 1, "settings": task.spec.model_dump(mode="json"), "departures": {}, "resources": {}}
    results = {
        "config": {"model": "scripted"},
        "results": {},
        "configs": {TASK: {"metadata": {"ragen": record}}},
        "n-samples": {TASK: {"original": len(instances)}},
    }
    (folder / f"results_{STAMP}.json").write_text(json.dumps(results))


def write_largest_episodes(entry: Path, folder: Path) -> None:
    """One instance's 64 rollouts. One wide character makes Python take four bytes for each of a text's."""
    task, values = load_task(TASK), json.loads((entry / "entry.json").read_text())
    values["tasks"][TASK]["rollouts"] = MAX_ROLLOUTS
    folder.mkdir()
    (folder / "entry.json").write_text(json.dumps(values))
    reasoning = "\N{GRINNING FACE}" + "x" * (MAX_EPISODE_BYTES // task.spec.max_turns - 300)
    with gzip.open(folder / f"{TASK}.jsonl.gz", "wt", encoding="utf-8") as file:
        for rollout in range(MAX_ROLLOUTS):
            transcript = played(task, task.instances("validation")[0], rollout, reasoning)
            print(stored(transcript).model_dump_json(), file=file)


def measure(*words: object) -> None:
    process = subprocess.Popen([Path(sys.executable).with_name("ragen-tasks"), *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    seconds, code = usage.ru_utime + usage.ru_stime, os.waitstatus_to_exitcode(status)
    print(f"== {words[0]}: {usage.ru_maxrss / 1000:.0f} MB, {seconds:.0f} s, exit status {code}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rollouts", type=int, default=16)
    arguments = parser.parse_args()
    run, entry, largest = (arguments.folder / name for name in ("run", "entry", "largest"))
    write_run(run, arguments.rollouts)
    measure("submit", run, "--name", "Long", "--out", entry)
    measure("verify", entry)
    measure("report", run, "--out", arguments.folder / "report.html")
    measure("table", run)
    shutil.rmtree(run)
    write_largest_episodes(entry, largest)
    measure("verify", largest)  # it ends by finding that the other instances are missing


if __name__ == "__main__":
    main()
