"""The steps that experiments are made of. Each is one stock command, whose result is kept as a small JSON file.

All paths are relative to the output folder, which is the working directory. A stage's own folder has its name.
"""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ragen_tasks.results.lm_eval_output import Results, results_files
from ragen_tasks.spec import shipped_tasks
from ragen_tasks.utils.atomic import replacing
from verl_ext.cli import main as verl_ext

HERE = Path(__file__).resolve().parent
LOCAL_RAY = HERE.parents[1] / "scripts/local-ray"

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: For a pretrained model, on a CPU with bf16 instructions.
IN_BF16 = (
    "actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=bf16 actor_rollout_ref.rollout.dtype=bfloat16 "
    "actor_rollout_ref.model.enable_gradient_checkpointing=false"
)

Result = dict[str, Any]


@dataclass(frozen=True)
class Stage(ABC):
    """One step. `needs` are the stages whose files it reads, beside its model."""

    name: str
    needs: tuple["Stage", ...] = field(default=(), kw_only=True)

    @property
    def folder(self) -> Path:
        return Path(self.name)

    @property
    def product(self) -> Path | None:
        """The file or folder that later stages read."""
        return None

    def inputs(self) -> list["Stage"]:
        """The stages that must have run before it."""
        model = getattr(self, "model", None)
        return [*self.needs, *([model] if isinstance(model, Stage) else [])]

    @abstractmethod
    def command(self) -> list[str]:
        """What it runs. A result counts only while this stays the same."""

    @abstractmethod
    def run(self) -> Result:
        """Do the work, or go on with it after an interruption."""


@dataclass(frozen=True)
class Warmup(Stage):
    """`verl-ext warmup`, from a model or from nothing."""

    tasks: str
    options: str
    model: Stage | str | None = None

    @property
    def product(self) -> Path:
        return self.folder / "model"

    def command(self) -> list[str]:
        start = ["--model", path_of(self.model)] if self.model else []
        tasks = map(task_file, self.tasks.split())
        return ["verl-ext", "warmup", *tasks, *start, *self.options.split(), "--out", str(self.product)]

    def run(self) -> Result:
        if not self.product.exists():
            run_verl_ext(*self.command()[1:])
        return {}


@dataclass(frozen=True)
class Train(Stage):
    """The stock `main_ppo`, and the export of its last checkpoint. The result has each step's metrics."""

    tasks: str
    model: Stage | str
    overrides: str

    CURVES = ("ext/success_rate", "ext/f1", "critic/score/mean", "ext/logprob_gap_max", "timing_s/step")

    @property
    def product(self) -> Path:
        return self.folder / "model"

    def command(self) -> list[str]:
        tasks = ",".join(map(task_file, self.tasks.split()))
        return [
            *("python", "-m", "verl.trainer.main_ppo"),
            *(f"ext.tasks=[{tasks}]", "ext.max_turns=null", "ext.max_tokens=null", "ext.device=cpu"),
            *(f"actor_rollout_ref.model.path={path_of(self.model)}", f"trainer.default_local_dir={self.folder}/run"),
            *("trainer.val_before_train=false", "trainer.test_freq=-1", "trainer.max_actor_ckpt_to_keep=1"),
            *("trainer.logger=[console,file]", *self.overrides.split()),
        ]

    def run(self) -> Result:
        if not self.product.exists():
            log = self.folder / f"metrics-{time.time_ns()}.jsonl"  # verl would overwrite that of an earlier attempt
            with (self.folder / "main_ppo.log").open("a") as output:
                environment = {**os.environ, "VERL_FILE_LOGGER_PATH": str(log.absolute())}
                command = [LOCAL_RAY, sys.executable, *self.command()[1:]]
                if subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT).returncode:
                    sys.exit(f"main_ppo failed. See {Path(output.name).absolute()}.")
            run_verl_ext("export", f"{self.folder}/run", "--out", str(self.product))

        steps = {}
        for log in sorted(self.folder.glob("metrics-*.jsonl")):
            steps |= {row["step"]: row["data"] for row in map(json.loads, log.read_text().splitlines())}
        rows = [steps[step] for step in sorted(steps)]
        return {"curves": {name: [rounded(row.get(name)) for row in rows] for name in self.CURVES if name in rows[0]}}


@dataclass(frozen=True)
class Score(Stage):
    """The stock `lm_eval`. The result has every mean, and each instance's value of `paired`, for paired intervals."""

    tasks: str
    model: Stage | str
    paired: str = "success_rate"
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    batch_size: int = 256
    dtype: str = "float32"

    @property
    def product(self) -> Path:
        return self.folder / "output"

    def command(self) -> list[str]:
        settings = ["--metadata", json.dumps({"ragen": self.settings})] if self.settings else []
        return [
            *("lm_eval", "--model", "hf", "--model_args", f"pretrained={path_of(self.model)},dtype={self.dtype}"),
            *("--tasks", ",".join(map(task_file, self.tasks.split())), *settings),
            *("--device", "cpu", "--batch_size", str(self.batch_size), "--use_cache", f"{self.folder}/cache"),
            *("--log_samples", "--output_path", str(self.product)),
        ]

    def run(self) -> Result:
        from lm_eval.__main__ import cli_evaluate

        shutil.rmtree(self.product, ignore_errors=True)
        with patch.object(sys, "argv", self.command()):  # in this process, since the imports outlast a tiny evaluation
            cli_evaluate()
        results, tasks = self.results(), {}
        for task, record in results.records.items():
            means = {name: rounded(mean) for name, mean in results.scores(task).items() if "stderr" not in name}
            values = [rounded(value) for value in results.played(task, None).by_metric[self.paired].values()]
            tasks[task] = {"version": record["settings"]["version"], "means": means, "instances": values}
        return {"tasks": tasks}

    def results(self) -> Results:
        """What lm-eval wrote."""
        [path] = results_files(self.product)
        return Results(path)


class Runner:
    """Runs the stages that have no valid result in the folder `results`.

    A result is valid while its stage's command is the same, and its inputs' files are those that it was made from.
    So scores never outlive the model that they describe.
    """

    def __init__(self, results: Path) -> None:
        self._results = results

    def result(self, stage: Stage) -> Result | None:
        """The stage's result, if it has a valid one."""
        path, recipe = self._results / f"{stage.name}.json", self._recipe(stage)
        if recipe is None or not path.exists():
            return None
        result = json.loads(path.read_text())
        return result if recipe.items() <= result.items() else None

    def finish(self, stage: Stage, needs_files: bool = False) -> None:
        """Run it if it has no result, or if a later stage `needs_files` of it that are gone."""
        result = self.result(stage)
        if result and (not needs_files or result["digest"] == digest(stage.product)):
            return
        for earlier in stage.inputs():
            self.finish(earlier, needs_files=True)

        recipe, started_as = self._recipe(stage), stage.folder / "recipe.json"
        if started_as.exists() and json.loads(started_as.read_text()) != recipe:
            sys.exit(f"{stage.folder.absolute()} was begun with other settings or inputs. Move it away.")
        stage.folder.mkdir(parents=True, exist_ok=True)
        started_as.write_text(json.dumps(recipe))
        print(f"== {stage.name}: {shlex.join(stage.command())}", flush=True)
        started = sum(os.times()[:4])
        result = {"format_version": 1, **(recipe or {}), **stage.run(), "digest": digest(stage.product)}
        print(f"== {stage.name} took {(sum(os.times()[:4]) - started) / 60:.1f} CPU minutes", flush=True)

        path = self._results / f"{stage.name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in result.items()]
        with replacing(path) as draft:
            draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def _recipe(self, stage: Stage) -> Result | None:
        """Its command and the digests of its inputs. None while one of those has no result."""
        inputs = {}
        for earlier in stage.inputs():
            if (result := self.result(earlier)) is None:
                return None
            inputs[earlier.name] = result["digest"]
        return {"command": shlex.join(stage.command()), "inputs": inputs}


def qa_data(name: str) -> Path:
    """A file in the folder that $QA_DATA names."""
    if not (path := Path(os.environ.get("QA_DATA", ""), name)).is_file():
        sys.exit(f"Set QA_DATA to the absolute path of the folder that holds {name}.")
    return path


def task_file(name: str) -> str:
    """A built-in task's name, or the path of one of ours."""
    return name if name in shipped_tasks() else f"tasks/{name}.yaml"


def path_of(model: Stage | str) -> str:
    return model if isinstance(model, str) else str(model.product)


def run_verl_ext(*arguments: str) -> None:
    if verl_ext(arguments):
        sys.exit(1)


def digest(path: Path | None) -> str | None:
    """A short hash of a file, or of all the files in a folder."""
    if path is None or not path.exists():
        return None
    files: Sequence[Path] = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
    total = hashlib.sha256()
    for file in files:
        total.update(file.read_bytes())
    return total.hexdigest()[:16]


def rounded(value: float | None) -> float | None:
    """To four places, and with no ".0"."""
    if value is None:
        return None
    return int(value) if value == int(value) else round(value, 4)
