"""CPU time of a five-turn greedy evaluation on lm-eval's `hf` backend, in this checkout and in other releases.

    python benchmarks/hf_evaluation.py [--against FOLDER ...] [--instances N] [--rollouts N] [--max-tokens N]

FOLDER holds another release with its entry points, as `pip install --no-deps --target FOLDER CHECKOUT` leaves it. All
run at once, each on one thread, so that they meet the same load. Imports and loading the model are not counted. The
exit code is 1 if their episodes differ.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]


def evaluate(args):
    import lm_eval
    import torch
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    torch.set_num_threads(1)
    settings = {"temperature": 0, "rollouts": args.rollouts, "max_turns": 5}
    if args.max_tokens:
        settings["max_tokens"] = args.max_tokens
    manager = TaskManager(include_defaults=False, metadata={"ragen": settings})
    model = HFLM(args.model, dtype="float32", device="cpu", batch_size=args.batch_size)
    started = time.process_time()
    with patch("lm_eval.evaluator.add_env_info"):  # which runs pip
        results = lm_eval.simple_evaluate(model, tasks=[args.task], task_manager=manager, limit=args.instances)
    seconds = time.process_time() - started
    episodes = [json.loads(text) for row in results["samples"][args.task] for text in row["filtered_resps"]]
    turns = [[turn["reply"], turn["prompt_tokens"], turn["reply_tokens"]] for own in episodes for turn in own["turns"]]
    args.write.write_text(json.dumps([seconds, turns]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", nargs="+", type=Path, default=[])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task", default="ragen_sokoban")
    parser.add_argument("--instances", type=int, default=8)
    parser.add_argument("--rollouts", type=int, default=1, help="greedy rollouts are all alike, which flatters reuse")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, help="by default the task's")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:
        return evaluate(args)

    checkouts = [ROOT, *(folder.resolve() for folder in args.against)]
    with TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.json") for number in range(len(checkouts))]
        command = [sys.executable, Path(__file__).resolve(), *sys.argv[1:], "--write"]
        runs = [
            subprocess.Popen([*command, file], env={**os.environ, "PYTHONPATH": str(checkout)})
            for checkout, file in zip(checkouts, files, strict=True)
        ]
        if any([run.wait() for run in runs]):  # noqa: C419 (waits for all)
            sys.exit("An evaluation failed.")
        (ours, turns), *others = (json.loads(file.read_text()) for file in files)
    shown, written = (sum(turn[column] for turn in turns) / len(turns) for column in (1, 2))
    print(f"{ours:.1f} s for {len(turns)} calls, with {shown:.0f} tokens a prompt and {written:.0f} a reply")
    for checkout, (seconds, own) in zip(checkouts[1:], others, strict=True):
        print(f"{checkout}: {seconds:.1f} s, {seconds / ours:.2f}x, {'the same' if own == turns else 'OTHER'} episodes")
    return int(any(own != turns for _, own in others))


if __name__ == "__main__":
    sys.exit(main())
