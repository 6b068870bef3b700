"""Peak memory of `+ext=agentic_rag` on the CPU: SmolLM2-135M, 8 episodes a step, through the stock `main_ppo`.

    python benchmarks/step_memory.py QUESTIONS [--checkouts FOLDER ...] [--steps N] [--set OVERRIDE ...]

QUESTIONS is a question file with passages, such as HotpotQA's. Each FOLDER runs in turn; for an earlier release, make
it with `pip install --no-deps --target FOLDER CHECKOUT`. Memory is the proportional set size, which counts a shared
page once, read twice a second. This needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

ROOT = Path(__file__).resolve().parents[1]


def gibibytes(processes):
    sizes = [0.0]
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            sizes.append(process.memory_full_info().pss / 2**30)
    return sizes


def measure(checkout, folder, args):
    overrides = [
        "+ext=agentic_rag",
        "ext.device=cpu",
        "ext.tasks=[agentic_rag_hotpotqa]",
        f"ext.env.questions={args.questions.resolve()}",
        f"data.train_files={args.questions.resolve()}",
        f"trainer.total_training_steps={args.steps}",
        f"trainer.default_local_dir={folder / 'run'}",
        "trainer.val_before_train=false",
        "trainer.test_freq=-1",
        "trainer.logger=[file]",
        *args.set,
    ]
    command = [ROOT / "scripts/local-ray", sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
    environment = {**os.environ, "PYTHONPATH": str(checkout), "VERL_FILE_LOGGER_PATH": str(folder / "steps.jsonl")}
    total = largest = 0.0
    with (folder / "log").open("w") as log:
        run = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while run.poll() is None:
            processes = run.children(recursive=True)
            sizes = gibibytes(processes)
            total, largest = max(total, sum(sizes)), max(largest, *sizes)
            if total > args.limit:
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                run.wait()
                return f"stopped at {total:.1f} GiB, past --limit; the largest process had {largest:.1f}"
            time.sleep(0.5)
    if run.returncode:
        raise SystemExit((folder / "log").read_text()[-5000:])
    steps = [json.loads(line)["data"] for line in (folder / "steps.jsonl").read_text().splitlines()]
    tokens = [step["perf/total_num_tokens"] for step in steps]
    seconds = [round(step["timing_s/step"]) for step in steps]
    return f"{total:.1f} GiB in all, {largest:.1f} in the largest process; steps of {tokens} tokens and {seconds} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--checkouts", nargs="+", type=Path, default=[ROOT])
    parser.add_argument("--steps", type=int, default=1, help="from the second on, Adam's state is there too")
    parser.add_argument("--limit", type=float, default=float("inf"), help="stop a run that passes this many GiB")
    parser.add_argument("--set", nargs="+", default=[], metavar="OVERRIDE")
    args = parser.parse_args()
    for checkout in args.checkouts:
        with TemporaryDirectory() as folder:
            print(f"{checkout}: {measure(checkout.resolve(), Path(folder), args)}", flush=True)


if __name__ == "__main__":
    main()
