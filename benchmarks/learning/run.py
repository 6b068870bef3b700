"""The learning experiments of docs/learning.md.

    python benchmarks/learning/run.py [EXPERIMENT ...] [--seeds 0 1 2] [--out outputs/learning]

A run that is finished is not repeated. The table at the end, and curves.png, cover all the runs in the folder.
"""

import argparse
from pathlib import Path

import pipeline
import summary
from pipeline import Experiment, Start


def rl(recipe: str, steps: int, rate: float, groups: int = 16, rollouts: int = 8) -> str:
    return (
        f"+ext={recipe} trainer.total_training_steps={steps} actor_rollout_ref.actor.optim.lr={rate} "
        f"data.train_batch_size={groups} actor_rollout_ref.rollout.n={rollouts}"
    )


CHANCE = Start("chance", "bandit", "--mistakes 1 --steps 100 --batch-size 64 --width 32 --layers 1 --lr 1e-2")
SHORT = Start("short", "sokoban", "--steps 200 --lr 1e-3")
GRPO = "algorithm.adv_estimator=grpo"

EXPERIMENTS = {
    "bandit": Experiment("bandit", CHANCE, f"{rl('starpo', 200, 1e-3, 8)} critic.optim.lr=1e-3", rollouts=4),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="*", metavar="EXPERIMENT", help=f"default: {', '.join(EXPERIMENTS)}")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("outputs/learning"))
    args = parser.parse_args()
    if unknown := set(args.experiments) - set(EXPERIMENTS):
        parser.error(f"there is no experiment {unknown.pop()}. Choose from: {', '.join(EXPERIMENTS)}.")
    for seed in args.seeds:
        for name in args.experiments or EXPERIMENTS:
            pipeline.run(name, EXPERIMENTS[name], seed, args.out.absolute())
    summary.summarise(args.out, list(EXPERIMENTS))


if __name__ == "__main__":
    main()
