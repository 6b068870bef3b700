"""Try the whole training stack on this machine: rollouts, FSDP2, the pop mask's kernel, resume and export.

    python examples/accept.py [--out FOLDER] [--vllm-args ARGS] [OVERRIDE...]

It trains PPO with a reference model for four steps on Sokoban with a history window, so that every episode needs the
pop mask whatever the model writes. It kills the run with SIGKILL after step 3, resumes it from step 2, exports it, and
plays the export in lm_eval: on `hf`, and on `vllm` if the run sampled with vLLM. Overrides go to main_ppo.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ragen_tasks.episode import Transcript
from ragen_tasks.spec import load_spec
from verl_ext.trainer.monitoring.health import MAX_GAP_FP32, MAX_MEAN_GAP_16_BITS

LOCAL_RAY = Path(__file__).resolve().parents[1] / "scripts/local-ray"
VERL_EXT = [sys.executable, "-m", "verl_ext.cli"]
TASK = """\
task: accept
extends: ragen_sokoban
history: 1
max_turns: 4
max_tokens: 32
train_size: 64
rollouts: 1
temperature: 0
"""


class Trial:
    def __init__(self, folder: Path, overrides: list[str]) -> None:
        self.folder, self.task, self.run, self.failures = folder, folder / "accept.yaml", folder / "run", 0
        self.task.write_text(TASK)
        self.overrides = [
            "+ext=starpo",
            f"ext.tasks=['{self.task}']",
            f"trainer.default_local_dir='{self.run}'",
            "trainer.total_training_steps=4",
            "trainer.save_freq=2",
            "trainer.test_freq=3",
            "trainer.val_before_train=false",
            "trainer.logger=[console,file]",
            "data.val_max_samples=8",
            "actor_rollout_ref.actor.use_kl_loss=true",
            *overrides,
        ]

    def check(self, passed: bool, finding: str) -> None:
        print(f"{'PASS' if passed else 'FAIL'}  {finding}", flush=True)
        self.failures += not passed

    def start(self, name: str, command: list[Any]) -> subprocess.Popen[bytes]:
        print(f"....  {name} (log: {self.folder / name}.log)", flush=True)
        environment = {**os.environ, "VERL_FILE_LOGGER_PATH": str(self.folder / f"{name}.jsonl")}
        with (self.folder / f"{name}.log").open("w") as log:
            return subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)

    def complete(self, name: str, command: list[Any]) -> None:
        if self.start(name, command).wait():
            raise self.broken(name)

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def broken(self, name: str) -> SystemExit:
        return SystemExit("\n".join([*self.log(name).splitlines()[-20:], f"FAIL  {name}"]))

    def steps(self, name: str) -> dict[int, dict[str, Any]]:
        path = self.folder / f"{name}.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return {row["step"]: row["data"] for row in map(json.loads, whole_lines)}

    def transcripts(self, name: str) -> list[Transcript]:
        lines = (self.run / "transcripts" / f"{name}.jsonl").read_bytes().splitlines()
        return [Transcript.model_validate_json(line) for line in lines]

    def train_until_killed(self, command: list[Any]) -> None:
        wrapper = self.start("train", command)
        while 3 not in self.steps("train"):
            if wrapper.poll() is not None:
                raise self.broken("train")
            time.sleep(0.02)
        processes = psutil.Process(wrapper.pid).children(recursive=True)
        for process in reversed(processes):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wrapper.wait()
        psutil.wait_procs(processes, timeout=10)
        # What a kill in the middle of a save leaves behind.
        (self.run / "global_step_3/actor").mkdir(parents=True)
        (self.run / "latest_checkpointed_iteration.txt").write_text("")

    def sampled_with_vllm(self) -> bool:
        [name] = set(re.findall(r"verl_ext: training on .*, (\S+) rollouts,", self.log("train")))
        return name == "vllm"

    def play_export(self, backend: str, model_args: str, instances: list[str]) -> list[Transcript]:
        every = [instance["id"] for instance in load_spec(self.task).open().instances("validation")]
        samples = json.dumps({"accept": sorted(map(every.index, instances))})
        options = ["--tasks", self.task, "--samples", samples, "--batch_size", "8", "--log_samples"]
        model = ["--model", backend, "--model_args", f"pretrained={self.folder / 'model'},{model_args}"]
        scores = self.folder / "scores" / backend
        self.complete(f"lm_eval_{backend}", [sys.executable, "-m", "lm_eval", *model, *options, "-o", scores])
        [path] = scores.glob("*/samples_*.jsonl")
        rows = map(json.loads, path.read_bytes().splitlines())
        return [Transcript.model_validate_json(row["filtered_resps"][0]) for row in rows]


def replies(episodes: list[Transcript]) -> dict[str, list[str]]:
    return {episode.instance: [turn.reply for turn in episode.turns] for episode in episodes}


def check_steps(trial: Trial, steps: list[dict[str, Any]], dtype: str) -> None:
    failed, norms = sum(step["ext/failed_episodes"] for step in steps), [step["ext/grad_norm"] for step in steps]
    trial.check(failed == 0, f"rollouts: {failed:g} episodes failed")
    trial.check(all(0 < (norm or math.nan) < math.inf for norm in norms), f"updates: gradient norms {norms}")
    name, limit = ("max", MAX_GAP_FP32) if dtype == "float32" else ("mean_after_pop", MAX_MEAN_GAP_16_BITS)
    gap = max(step.get(f"ext/logprob_gap_{name}", math.inf) for step in steps)
    trial.check(gap < limit, f"gap: ext/logprob_gap_{name} is {gap:.2g} nats in {dtype}; the limit is {limit:g}")
    # Before the first update both are one model. verl's estimate of the KL is about half the square of their gap.
    kl = steps[0].get("actor/kl_loss")
    trial.check(
        kl is not None and abs(kl) < limit**2, f"reference: its KL at step 1 is {kl}; the limit is {limit**2:g}"
    )
    fallbacks = sum(step["ext/kernel_fallback"] > 0 for step in steps)
    trial.check(fallbacks == 0, f"kernel: the pop mask fell back to its portable kernel in {fallbacks} steps")


def accept(trial: Trial, vllm_args: str) -> None:
    trial.complete("doctor", [*VERL_EXT, "doctor", *trial.overrides])
    main_ppo = [LOCAL_RAY, sys.executable, "-m", "verl.trainer.main_ppo", *trial.overrides]
    trial.train_until_killed(main_ppo)
    first_draw = [episode.instance for episode in trial.transcripts("train_000003")]
    trial.complete("resume", main_ppo)
    trial.complete("export", [*VERL_EXT, "export", trial.run, "--out", trial.folder / "model"])
    dtype = json.loads((trial.folder / "model/config.json").read_text())["dtype"]

    killed, resumed = trial.steps("train"), trial.steps("resume")
    check_steps(trial, [*killed.values(), *resumed.values()], dtype)
    second_draw = [episode.instance for episode in trial.transcripts("train_000003")]
    trial.check(list(resumed) == [3, 4], f"resume: it ran the steps {list(resumed)}, after a checkpoint at 2")
    trial.check(first_draw == second_draw, "resume: step 3 is to draw the same instances both times")

    validated = replies(trial.transcripts("validation_000004"))
    check_export(trial, "hf", f"dtype={dtype}", validated, dtype)
    if not trial.sampled_with_vllm():
        print("SKIP  export on vllm: this run did not sample with vLLM")
        return
    check_export(trial, "vllm", f"dtype={dtype},max_model_len=4096,{vllm_args}", validated, dtype)


def check_export(trial: Trial, backend: str, model_args: str, validated: dict[str, list[str]], dtype: str) -> None:
    exported = replies(trial.play_export(backend, model_args, list(validated)))
    same = sum(exported.get(instance) == own for instance, own in validated.items())
    # In 16 bits, rounding parts two greedy samplers sooner or later.
    passed = same == len(validated) if dtype == "float32" else exported.keys() == validated.keys()
    trial.check(
        passed, f"export: lm_eval on {backend} repeats {same} of the trainer's {len(validated)} greedy episodes"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="a new folder (default: outputs/accept-TIME)")
    parser.add_argument("--vllm-args", default="gpu_memory_utilization=0.6", help="for lm_eval's --model_args")
    parser.add_argument("overrides", nargs="*", help="such as actor_rollout_ref.model.path=MODEL")
    args = parser.parse_intermixed_args()
    folder = (args.out or Path(time.strftime("outputs/accept-%Y%m%d-%H%M%S"))).absolute()
    if folder.exists():
        parser.error(f"{folder} exists. Give --out a new folder.")
    folder.mkdir(parents=True)
    started, trial = time.monotonic(), Trial(folder, args.overrides)
    accept(trial, args.vllm_args)
    print(f"{'Not accepted' if trial.failures else 'Accepted'}, in {(time.monotonic() - started) / 60:.1f} min.")
    return 1 if trial.failures else 0


if __name__ == "__main__":
    sys.exit(main())
