"""One seed of one experiment: warm start, lm-eval, the stock `main_ppo`, export, and lm-eval again."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import lm_eval
import psutil
from lm_eval.tasks import TaskManager

from ragen_tasks.envs.games.task import GameEpisode
from ragen_tasks.episode import Transcript
from ragen_tasks.spec import load_spec
from verl_ext.cli import main as verl_ext

HERE = Path(__file__).resolve().parent
LOCAL_RAY = HERE.parents[1] / "scripts/local-ray"


class Start(NamedTuple):
    """A run of `verl-ext warmup`, from nothing or from another."""

    name: str
    tasks: str
    options: str
    base: "Start | None" = None


class Experiment(NamedTuple):
    task: str
    start: Start
    overrides: str | None = None  # for main_ppo. None scores the start alone
    rollouts: int = 1  # in lm-eval


def task_file(name: str) -> Path:
    return HERE / "tasks" / f"{name}.yaml"


def command(*arguments: object) -> None:
    if verl_ext(list(map(str, arguments))):
        sys.exit(1)


def warm_start(start: Start, seed: int, out: Path) -> Path:
    folder = out / "starts" / f"{start.name}-{seed}"
    if not folder.exists():
        base = ["--model", warm_start(start.base, seed, out)] if start.base else []
        tasks = map(task_file, start.tasks.split())
        command("warmup", *tasks, *base, *start.options.split(), "--seed", seed, "--out", folder)
    return folder


def score(model: Path, experiment: Experiment) -> dict[str, float]:
    manager = TaskManager(
        include_defaults=False, include_path=str(HERE / "tasks"), metadata={"ragen": {"rollouts": experiment.rollouts}}
    )
    results = lm_eval.simple_evaluate(
        "hf", f"pretrained={model}", tasks=[experiment.task], task_manager=manager, device="cpu", batch_size=256
    )
    samples = results["samples"][experiment.task]
    episodes = [Transcript.model_validate_json(text) for sample in samples for text in sample["filtered_resps"]]
    figures = {name: results["results"][experiment.task][f"{name},none"] for name in ("success_rate", "overflow_rate")}
    return figures | {"pops": sum(turn.popped > 0 for own in episodes for turn in own.turns) / len(episodes)}


def score_on_wrong_boards(model: Path, experiment: Experiment) -> dict[str, float]:
    """Each turn shows some other instance's first context."""
    task, rng = load_spec(task_file(experiment.task)).open(), random.Random(0)
    contexts = {instance["id"]: task.start(instance, 0).messages() for instance in task.instances("validation")}

    def another(episode: GameEpisode) -> list[dict[str, str]]:
        return contexts[rng.choice([name for name in contexts if name != episode.transcript.instance])]

    with patch.object(GameEpisode, "messages", another):
        return score(model, experiment)


def train(model: Path, experiment: Experiment, seed: int, folder: Path) -> dict[str, Any]:
    """The success of each step's batch, and the memory of all processes at some steps."""
    overrides = [
        *str(experiment.overrides).split(),
        *(f"ext.tasks=[{task_file(experiment.task)}]", "ext.max_turns=null", "ext.max_tokens=null", "ext.device=cpu"),
        *(f"actor_rollout_ref.model.path={model}", f"data.seed={seed}", f"actor_rollout_ref.rollout.seed={seed}"),
        *("trainer.val_before_train=false", "trainer.test_freq=-1", "trainer.save_freq=1000000"),
        *("trainer.resume_mode=disable", "trainer.default_local_dir=run", "trainer.logger=[file]"),
    ]
    (log := folder / "metrics.jsonl").write_text("")
    started, memory = time.monotonic(), {}
    with (folder / "main_ppo.log").open("w") as output:
        run = psutil.Popen(
            [LOCAL_RAY, sys.executable, "-m", "verl.trainer.main_ppo", *overrides],
            cwd=folder,
            env={**os.environ, "VERL_FILE_LOGGER_PATH": str(log)},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        while run.poll() is None:
            with suppress(psutil.Error):
                size = sum(child.memory_full_info().pss for child in run.children(recursive=True))
                memory.setdefault(log.read_bytes().count(b"\n"), round(size / 2**20))
            with suppress(psutil.TimeoutExpired):
                run.wait(10)
    if run.returncode:
        sys.exit(f"main_ppo failed. See {folder / 'main_ppo.log'}.")
    steps = [json.loads(line)["data"] for line in log.read_text().splitlines()]
    return {
        "curve": [step["ext/success_rate"] for step in steps],
        "largest_gap": max(step["ext/logprob_gap_max"] for step in steps),
        "memory_mib": memory,
        "minutes": (time.monotonic() - started) / 60,
    }


def run(name: str, experiment: Experiment, seed: int, out: Path) -> None:
    """Writes `result.json` in the run's folder, unless that is there."""
    folder = out / f"{name}-{seed}"
    if (folder / "result.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    model = warm_start(experiment.start, 0 if experiment.overrides else seed, out)  # RL's seeds share their start
    result: dict[str, Any] = {"experiment": name, "seed": seed, "before": score(model, experiment)}
    if experiment.overrides:
        result |= train(model, experiment, seed, folder)
        command("export", folder / "run", "--out", model := folder / "model")
        result["after"] = score(model, experiment)
    if experiment.task.startswith("sokoban"):
        result["wrong_board"] = score_on_wrong_boards(model, experiment)
    (folder / "result.json").write_text(json.dumps(result))
