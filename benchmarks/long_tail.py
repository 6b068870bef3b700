"""Whole steps of `main_ppo` by the clock, on episodes with a long tail: stock verl, trees, and trees with async.

    PYTHONPATH=tests OMP_NUM_THREADS=1 python benchmarks/long_tail.py [--steps N] [--sigma S] [--tool-seconds T]

An instance's number of turns is log-normal with a median of 4, and each rollout's is within a quarter of that. The
prompt has 600 tokens. A turn samples 40 tokens, waits for a tool, and reads 400. After every second turn, a summary of
60 tokens replaces those two. The model is a small Llama with random weights, and the rewards are random.

Stock verl has its own trainer and engine, and one sequence for each segment between two summaries. All three sample
from our CPU server, through the same client. A rate is the model's calls that were trained on, by the time of all
steps but the first two. So the episodes that are under way when an asynchronous run ends count against it.
"""

import argparse
import math
import os
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from support.tiny_model import tiny_model, tiny_tokenizer
from support.verl_runs import MODULES, PYTHONPATH, STOCK_ON_A_CPU, STOCK_VARIABLES, run_training

INSTANCES, ROLLOUTS, UNTIMED, MEDIAN_TURNS = 8, 4, 2, 4
STEP, SAMPLING, CALLS = "timing_s/step", "timing_s/gen", "num_turns/mean"
OURS = ["+ext=pop_mask", "ext.device=cpu", f"{MODULES}=long_tail_loop", "ext.allow_overlap=true"]
ARMS = {
    "stock": [
        *STOCK_ON_A_CPU,
        f"+{MODULES}='verl_ext.trainer.plugin,long_tail_loop'",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2",
    ],
    "trees": OURS,
    "trees, async": [*OURS, "trainer.v1.trainer_mode=colocate_async"],
}


def write_recipe(folder, args):
    rng = random.Random(args.seed)
    turns = [
        rng.lognormvariate(math.log(MEDIAN_TURNS), args.sigma) for _ in range(INSTANCES * (args.steps + UNTIMED + 2))
    ]
    row = {"prompt": [{"role": "user", "content": "text"}], "data_source": "long_tail", "agent_name": "long_tail"}
    plans = [{"index": index, "turns": own, "tool_seconds": args.tool_seconds} for index, own in enumerate(turns)]
    pd.DataFrame([{**row, "extra_info": plan} for plan in plans]).to_parquet(folder / "train.parquet")
    tokenizer = tiny_tokenizer(["text"])
    shape = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16, "max_position_embeddings": 8192}
    tiny_model(vocab_size=len(tokenizer), **shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"Instances have {sum(turns) / len(turns):.1f} turns on average, and up to {max(turns):.0f}.")
    return [
        *(f"data.{split}_files={folder}/train.parquet" for split in ("train", "val")),
        *(f"data.train_batch_size={INSTANCES}", "data.shuffle=false", "algorithm.adv_estimator=grpo"),
        *(f"trainer.total_training_steps={args.steps + UNTIMED}", "trainer.val_before_train=false"),
        "trainer.save_freq=-1",
        *(
            f"actor_rollout_ref.{setting}"
            for setting in (
                *(f"model.path={folder}", "model.enable_gradient_checkpointing=false", f"rollout.n={ROLLOUTS}"),
                *("rollout.ignore_eos=true", f"actor.ppo_mini_batch_size={INSTANCES}"),
            )
        ),
    ]


def measure(folder, overrides):
    """Each metric's sum over the timed steps."""
    folder.mkdir()
    path = os.pathsep.join([PYTHONPATH, str(Path(__file__).resolve().parent)])
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
    run = run_training(folder, command, PYTHONPATH=path, **STOCK_VARIABLES)
    if run.code:
        sys.exit(run.output)
    steps = pd.DataFrame(metrics for step, metrics in run.steps.items() if step > UNTIMED)
    return steps.select_dtypes("number").sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=12, help="timed steps of each run")
    parser.add_argument("--sigma", type=float, default=1.0, help="of the logarithm of an instance's turns")
    parser.add_argument("--tool-seconds", type=float, default=0.5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        recipe = write_recipe(Path(name), args)
        runs = {arm: measure(Path(name, str(n)), [*recipe, *own]) for n, (arm, own) in enumerate(ARMS.items())}
    stock, trees, both = runs.values()
    calls = [trees[CALLS], trees[CALLS], both[CALLS]]  # the synchronous runs play the same episodes
    rates = [INSTANCES * ROLLOUTS * count / run[STEP] for count, run in zip(calls, runs.values(), strict=True)]
    print(f"{'':14}{'calls/s':>9}{'step, s':>9}{'sampling':>10}{'staleness':>11}")
    for (arm, run), rate in zip(runs.items(), rates, strict=True):
        step, sampling, staleness = (run.get(key, 0) / args.steps for key in (STEP, SAMPLING, "ext/staleness"))
        print(f"{arm:14}{rate:9.1f}{step:9.2f}{sampling:10.2f}{staleness:11.2f}")
    ratio = trees["ext/tokens_separate"] / trees["ext/tokens_computed"]
    of_trees = stock[STEP] / (stock[SAMPLING] + (stock[STEP] - stock[SAMPLING]) / ratio)
    of_async = trees[STEP] / (trees[STEP] - trees[SAMPLING])
    print(f"Trees: {rates[1] / rates[0]:.2f}x, and {of_trees:.2f}x if training took 1/{ratio:.2f}, as its tokens do.")
    print(f"Async: {rates[2] / rates[1]:.2f}x, and {of_async:.2f}x if sampling took no time.")
    print(f"Both: {rates[2] / rates[0]:.2f}x.")


if __name__ == "__main__":
    main()
