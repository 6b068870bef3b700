"""The presets of Search-R1 and AgenticRAG-R1 on a tiny model.

A teacher shows it both formats, and then the habit of answering too early. RL has to undo that habit.
"""

import json

from stages import Result, Score, Train, Warmup

SFT = Warmup("protocols/sft", "search_r1_tiny paper_tiny", "--steps 900 --episodes 4000")

TINY = (
    "ext.max_context_tokens=null data.train_batch_size=8 actor_rollout_ref.rollout.n=8 "
    "actor_rollout_ref.actor.optim.lr=1.5e-4 trainer.total_training_steps=16 trainer.save_freq=8"
)


class TrainWithCounts(Train):
    """It also records how often the sampled episodes searched and popped, and the gap before it is rounded."""

    CURVES = (*Train.CURVES, "ext/searches_per_episode", "ext/pops_per_episode")

    def run(self) -> Result:
        result = super().run()
        lines = [line for log in self.folder.glob("metrics-*.jsonl") for line in log.read_text().splitlines()]
        return result | {"largest_gap": max(json.loads(line)["data"]["ext/logprob_gap_max"] for line in lines)}


def trained(name: str, preset: str) -> TrainWithCounts:
    hasty = Warmup(f"protocols/{name}/hasty", f"{name}_tiny", "--mistakes 0.7 --steps 40 --lr 3e-4", SFT)
    return TrainWithCounts(f"protocols/{name}/rl", hasty.tasks, hasty, f"{preset} {TINY}")


def scored(run: Train) -> list[Score]:
    """Before RL, and after."""
    return [Score(f"{model.name}-test", run.tasks, model) for model in (*run.inputs(), run)]


RUNS = [trained("paper", "+ext=agentic_rag_paper ext.rewards.judge=rouge_l"), trained("search_r1", "+ext=search_r1")]

STAGES = [SFT, *(stage for run in RUNS for stage in (*run.inputs(), run, *scored(run)))]
