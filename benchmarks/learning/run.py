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
SHORT = Start("short", "sokoban", "--steps 380 --lr 2e-3 --optimizer adamw")
WIDE = Start("wide", "sokoban", "--steps 340 --lr 1e-3 --optimizer adamw --width 96 --layers 4")
LONG = Start("long", "sokoban_many", "--steps 2000")
COSINE = "actor_rollout_ref.actor.optim.lr_scheduler_type=cosine"
PUSHING = (
    f"actor_rollout_ref.actor.optim.lr_warmup_steps=8 {COSINE} "
    "actor_rollout_ref.rollout.temperature=0.7 ext.rejection.keep=0.75 actor_rollout_ref.actor.ppo_mini_batch_size=12"
)
GRPO = f"{PUSHING} algorithm.adv_estimator=grpo algorithm.norm_adv_by_std_in_grpo=false"
PPO = f"{PUSHING} critic.optim.lr=1e-3"

COPIER = Start("copier", "search_easy search_one", "--steps 1200")
READER = Start("reader", "search_one search", "--steps 900 --lr 2e-3 --optimizer muon", COPIER)
HURRY = "--mistakes 0.7 --steps 60 --lr 3e-4"
HASTY, HASTY_LIMITED = Start("hasty", "search", HURRY, READER), Start("hasty-limit", "limit", HURRY, READER)
HASTY_UNAIDED = Start("hasty-no-memory", "limit_no_memory", HURRY, READER)

LIMITED = rl("agentic_rag", 16, 1e-4, groups=8)
ABLATIONS = {
    "no-process-rewards": "ext.rewards.format=0 ext.rewards.retrieval=0 ext.rewards.memory=0",
    "mask-off": "ext.pop_mask=off",
    **{f"rejection-{rule}": f"ext.rejection.rule={rule}" for rule in ("none", "paper", "spread", "top_p")},
}

EXPERIMENTS = {
    "bandit": Experiment("bandit", CHANCE, f"{rl('starpo', 30, 1e-3, groups=8)} critic.optim.lr=1e-3", rollouts=4),
    "sokoban-grpo": Experiment("sokoban_near", SHORT, f"{rl('starpo', 234, 3e-4)} {GRPO}", rollouts=4),
    "sokoban-ppo": Experiment("sokoban_near", SHORT, f"{rl('starpo', 234, 3e-4)} {PPO}", rollouts=4),
    "sokoban-wide": Experiment("sokoban_near", WIDE, f"{rl('starpo', 234, 2e-4)} {GRPO}", rollouts=4),
    "sokoban-cloning": Experiment("sokoban", LONG, rollouts=4),
    "search-cloning": Experiment("search", READER),
    "search": Experiment("search", HASTY, f"{rl('agentic_rag', 64, 1.5e-4)} {COSINE}"),
    "limit": Experiment("limit", HASTY_LIMITED, LIMITED),
    "limit-no-memory": Experiment("limit_no_memory", HASTY_UNAIDED, LIMITED),
    **{f"limit-{name}": Experiment("limit", HASTY_LIMITED, f"{LIMITED} {more}") for name, more in ABLATIONS.items()},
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
