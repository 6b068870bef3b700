"""Whole steps of `main_ppo` by the clock, on episodes with a long tail: stock verl, trees, and trees with async.

    PYTHONPATH=tests OMP_NUM_THREADS=1 python benchmarks/long_tail.py [--steps N] [--sigma S] [--tool-seconds T]

An instance's number of turns is log-normal with a median of 4, and each rollout's is within a quarter of that. The
prompt has 600 tokens. A turn samples 40 tokens, waits for a tool, and reads 400. After every second turn, a summary of
60 tokens replaces those two. The model is a small Llama with random weights, and the rewards are random.

Stock verl has its own trainer and engine, and one sequence for each segment between two summaries. It takes them one
at a time, since with SDPA several need padding. All three sample from our CPU server, through the same client. No run's
first two steps are timed. The synchronous runs play the same episodes, so stock verl is compared on the first few steps
alone. Async is compared by the model calls that were trained on in a second, since it takes episodes in another order.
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
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1",
    ],
    "trees": OURS,
    "async": [*OURS, "trainer.v1.trainer_mode=colocate_async"],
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
        *("trainer.val_before_train=false", "trainer.save_freq=-1"),
        *(
            f"actor_rollout_ref.{setting}"
            for setting in (
                *(f"model.path={folder}", "model.enable_gradient_checkpointing=false", f"rollout.n={ROLLOUTS}"),
                *("rollout.ignore_eos=true", f"actor.ppo_mini_batch_size={INSTANCES}"),
            )
        ),
    ]


def measure(folder, overrides, steps):
    """The metrics of each timed step."""
    folder.mkdir()
    path = os.pathsep.join([PYTHONPATH, str(Path(__file__).resolve().parent)])
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
    run = run_training(
        folder, [*command, f"trainer.total_training_steps={UNTIMED + steps}"], PYTHONPATH=path, **STOCK_VARIABLES
    )
    if run.code:
        sys.exit(run.output)
    return pd.DataFrame(metrics for step, metrics in run.steps.items() if step > UNTIMED).select_dtypes("number")


def show(name, run):
    print(f"{name:14} a step takes {run[STEP]:5.2f} s, of which sampling {run[SAMPLING]:5.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=16, help="timed steps of our runs")
    parser.add_argument("--stock-steps", type=int, default=4)
    parser.add_argument("--sigma", type=float, default=1.0, help="of the logarithm of an instance's turns")
    parser.add_argument("--tool-seconds", type=float, default=0.5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        recipe = write_recipe(Path(name), args)
        stock, trees, both = (
            measure(Path(name, arm), [*recipe, *own], args.stock_steps if arm == "stock" else args.steps)
            for arm, own in ARMS.items()
        )
    stock, first, trees, both = stock.mean(), trees.head(args.stock_steps).mean(), trees.mean(), both.mean()

    show("stock", stock)
    show("trees", first)
    by_trees, ratio = stock[STEP] / first[STEP], first["ext/tokens_separate"] / first["ext/tokens_computed"]
    ceiling = stock[STEP] / (stock[SAMPLING] + (stock[STEP] - stock[SAMPLING]) / ratio)
    print(f"Trees: {by_trees:.2f}x, and {ceiling:.2f}x if training fell only by the token ratio, {ratio:.2f}.\n")
    show("trees", trees)
    show("trees, async", both)
    by_async = (both[CALLS] / both[STEP]) / (trees[CALLS] / trees[STEP])
    print(f"An episode has {trees[CALLS]:.2f} and {both[CALLS]:.2f} calls. Staleness is {both['ext/staleness']:.2f}.")
    print(f"Async: {by_async:.2f}x, and {trees[STEP] / (trees[STEP] - trees[SAMPLING]):.2f}x if sampling took no time.")
    print(f"Both: {by_trees * by_async:.2f}x.")


if __name__ == "__main__":
    main()
