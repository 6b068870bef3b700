"""A tiny model under the `openai` agent of examples/agents, which trims its contexts and runs two sub-agents at once.

A question asks for the colour of a ship's flag or sail, which only a search tells. The teacher searches for one
of eight parts at random, and answers with what the first sub-agent found. It teaches to copy, and RL what to ask.
"""

import csv
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

from stages import HERE, Result, Score, Stage, Train

from ragen_tasks import load_task
from ragen_tasks.episode import Episode, Policy, Reply, rollout
from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.utils.threads import gather, run_blocking

PARTS = ["flag", "sail", "mast", "hull", "deck", "bow", "keel", "rope"]
COLOURS = ["red", "blue", "green", "white", "black", "grey", "brown", "gold"]


@dataclass(frozen=True)
class Questions(Stage):
    """Random ships, and the agent beside the task's YAML."""

    @property
    def product(self) -> Path:
        return self.folder / "files"

    def command(self) -> list[str]:
        return ["ships", *PARTS, *COLOURS]

    def run(self) -> Result:
        shutil.copy(HERE.parents[1] / "examples/agents/researcher.py", "tasks")
        self.product.mkdir(exist_ok=True)
        rng = random.Random(0)
        for split, size in (("train", 512), ("test", 128)):
            with (self.product / f"{split}.csv").open("w") as file:
                rows = csv.writer(file)
                rows.writerow(["id", "question", "answer", *PARTS])
                for number in range(size):
                    asked, colours = rng.randrange(2), rng.choices(COLOURS, k=len(PARTS))
                    rows.writerow([f"{split}-{number}", f"What colour is the {PARTS[asked]}", colours[asked], *colours])
        return {}


class Teacher(Policy):
    """Its queries are random."""

    async def reply(self, prompt: Prompt, episode: Episode) -> Reply:
        last = prompt.messages[-1]["content"]
        if last.endswith("Answer:"):
            return Reply(last.partition("\n")[0])
        return Reply(random.Random(f"{episode.transcript.instance} {prompt.key}").choice(PARTS))


@dataclass(frozen=True)
class Imitation(Stage):
    """SFT from nothing on the teacher's episodes under the agent."""

    episodes: int
    steps: int

    @property
    def product(self) -> Path:
        return self.folder / "model"

    def command(self) -> list[str]:
        return ["imitate", str(self.episodes), str(self.steps)]

    def run(self) -> Result:
        import torch

        from verl_ext.warmup import cloning, tiny

        task = load_task("tasks/lookout.yaml")
        episodes = map(task.episode, task.instances("train")[: self.episodes])
        transcripts = run_blocking(gather(rollout(episode, Teacher()) for episode in episodes))
        tokenizer = tiny.new_tokenizer(transcripts)
        torch.manual_seed(0)
        model = tiny.new_model(tokenizer, width=48, layers=2, context=task.spec.max_context_tokens)
        rows = [cloning.to_row(transcript, task.spec, tokenizer)[0] for transcript in transcripts]
        loss = cloning.fit(model, rows, self.steps, batch_size=8, rate=3e-3, muon=True, seed=0)
        model.save_pretrained(self.product)
        tokenizer.save_pretrained(self.product)
        return {"teacher": sum(transcript.success for transcript in transcripts) / len(transcripts), "loss": loss}


QUESTIONS = Questions("agent/questions")
SFT = Imitation("agent/sft", episodes=192, steps=300, needs=(QUESTIONS,))
OVERRIDES = (
    "+ext=agentic_rag ext.rewards.format=0 ext.rewards.retrieval=0 ext.rewards.memory=0 ext.rejection.rule=none "
    "actor_rollout_ref.actor.use_kl_loss=false data.train_batch_size=4 actor_rollout_ref.actor.ppo_mini_batch_size=4 "
    "actor_rollout_ref.rollout.n=12 actor_rollout_ref.actor.optim.lr=1e-3 trainer.save_freq=10"
)
RL = Train("agent/rl", "lookout", SFT, f"{OVERRIDES} trainer.total_training_steps=30")
UNMASKED = Train("agent/unmasked", "lookout", SFT, f"{OVERRIDES} trainer.total_training_steps=1 ext.pop_mask=off")

STAGES = [QUESTIONS, SFT, Score("agent/sft-test", "lookout", SFT), RL, Score("agent/rl-test", "lookout", RL), UNMASKED]
