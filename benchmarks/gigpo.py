"""GiGPO beside GRPO on the tiny Sokoban experiment, in one process.

    verl-ext warmup benchmarks/learning/tasks/sokoban.yaml --steps 380 --lr 2e-3 --optimizer adamw --out start
    python benchmarks/gigpo.py start [--steps 80] [--seeds 0 1 2]

Episodes, advantages and rejection are the trainer's. A plain policy-gradient step takes the place of verl's, whose
start-up costs more than this model's training.
"""

import argparse
import asyncio
import json
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from hydra import compose, initialize_config_module
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

from ragen_tasks.episode import Episode, Instance, Reply, Script, Task
from ragen_tasks.spec import load_spec
from verl_ext.config.view import RunConfig
from verl_ext.trainer.credit.selection import Selector
from verl_ext.trainer.rollout.agent_loop import state_digest
from verl_ext.trainer.rollout.records import EpisodeRecord

TASK = Path(__file__).parent / "learning/tasks/sokoban.yaml"
GROUPS, ROLLOUTS, TEMPERATURE, RATE = 16, 8, 0.7, 3e-4
METHODS = {"grpo": 0, "gigpo": 1}  # ext.gigpo


class Step(NamedTuple):
    prompt_ids: torch.Tensor
    reply_ids: torch.Tensor
    state: int


def new_selector(gigpo: float) -> Selector:
    overrides = (
        f"+ext=starpo ext.device=cpu algorithm.adv_estimator=grpo ext.gigpo={gigpo} ext.rejection.keep=0.75 "
        f"data.train_batch_size={GROUPS} actor_rollout_ref.rollout.n={ROLLOUTS} "
        "actor_rollout_ref.actor.ppo_mini_batch_size=12"
    )
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides.split())
    return Selector(RunConfig(config))


async def play(model: Any, tokenizer: Any, episodes: Sequence[Episode], temperature: float) -> list[list[Step]]:
    """All episodes, a turn at a time. A prompt is one board, so all have the same length."""
    steps: dict[Episode, list[Step]] = {episode: [] for episode in episodes}
    for episode in episodes:
        await episode.reset()
    while playing := [episode for episode in episodes if not episode.done]:
        prompts = torch.tensor(tokenizer.apply_chat_template([own.messages() for own in playing])["input_ids"])
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0}
        sampled = model.generate(prompts, max_new_tokens=playing[0].settings.max_tokens, **sampling)
        for episode, prompt, reply in zip(playing, prompts, sampled[:, prompts.shape[1] :].tolist(), strict=True):
            ids = reply[: reply.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in reply else reply
            steps[episode].append(Step(prompt, torch.tensor(ids), state_digest(episode)))
            await episode.take_turn(Reply(tokenizer.decode(ids, skip_special_tokens=True)), Script(()))
    return list(steps.values())


def loss_of(model: Any, steps: Sequence[Step], advantages: Sequence[float]) -> torch.Tensor:
    """The mean over sampled tokens, which has the gradient of PPO's loss at a step's only update."""
    replies = pad_sequence([step.reply_ids for step in steps], batch_first=True, padding_value=-100)
    ids = torch.cat([torch.stack([step.prompt_ids for step in steps]), replies.clamp(min=0)], dim=1)
    logits = model(ids[:, :-1], logits_to_keep=replies.shape[1], use_cache=False).logits / TEMPERATURE
    surprise = torch.nn.functional.cross_entropy(logits.transpose(1, 2), replies, reduction="none")
    return (surprise * torch.tensor(advantages).float()[:, None]).sum() / (replies >= 0).sum()


def train(model: Any, tokenizer: Any, task: Task, batches: list[list[Instance]], selector: Selector) -> float:
    """One update a batch. Gives the success in training."""
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.01)
    schedule, successes = get_cosine_schedule_with_warmup(optimizer, 8, len(batches)), []
    for batch in batches:
        episodes = [task.episode(instance, sample) for instance in batch for sample in range(ROLLOUTS)]
        played = asyncio.run(play(model, tokenizer, episodes, TEMPERATURE))
        successes += [episode.transcript.success for episode in episodes]
        kept, _ = selector.select({str(i): _record(episodes[i], steps) for i, steps in enumerate(played)})
        steps = [step for key in kept for step in played[int(key)]]
        loss_of(model, steps, [value for own in kept.values() for value in own.outcome + own.credit]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return fmean(successes)


def _record(episode: Episode, steps: Sequence[Step]) -> EpisodeRecord:
    transcript, tokens = episode.transcript, [len(step.reply_ids) for step in steps]
    return EpisodeRecord(
        transcript=transcript,
        index=0,
        sample=transcript.rollout,
        group=transcript.instance,
        states=[step.state for step in steps],
        reply_tokens=tokens,
        packed_tokens=sum(tokens),
    )


def validate(model: Any, tokenizer: Any, task: Task) -> float:
    torch.manual_seed(0)
    episodes = [task.episode(instance, sample) for instance in task.instances("validation") for sample in range(4)]
    asyncio.run(play(model, tokenizer, episodes, task.spec.temperature))
    return fmean(episode.transcript.success for episode in episodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", help="the folder of the SFT warm start")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    # It trains on boards of at most five moves, which a weak model sometimes solves. The validation boards stay.
    task = load_spec(TASK, {"train_size": args.steps * GROUPS, "generator": {"max_moves": 5}}).open()
    tokenizer = AutoTokenizer.from_pretrained(args.start)
    instances, selectors = task.instances("train"), {name: new_selector(weight) for name, weight in METHODS.items()}
    print(
        json.dumps({"before": validate(AutoModelForCausalLM.from_pretrained(args.start), tokenizer, task)}), flush=True
    )
    for seed in args.seeds:
        order = random.Random(seed).sample(instances, len(instances))
        batches = [order[start : start + GROUPS] for start in range(0, len(order), GROUPS)]
        for method, selector in selectors.items():
            model = AutoModelForCausalLM.from_pretrained(args.start)
            torch.manual_seed(seed)
            result = {"method": method, "seed": seed, "in_training": train(model, tokenizer, task, batches, selector)}
            print(json.dumps(result | {"after": validate(model, tokenizer, task)}), flush=True)


if __name__ == "__main__":
    main()
