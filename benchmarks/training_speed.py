"""Episodes a second through the stock `main_ppo`, against a bare PyTorch loop with the same model and batch.

    python benchmarks/training_speed.py [--steps N] [--turns N] [OVERRIDE ...]

Both train a 447,000-parameter Llama on Sokoban by GRPO, 16 groups of 8 a step, with only the current board in view.
The model is first taught to write one to three random moves, so most episodes last all their turns. Neither side's
first step is timed. The CPU time of `main_ppo` is that of all its processes, Ray's included.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ragen_tasks.episode import Task
from ragen_tasks.spec import load_spec

GROUPS, ROLLOUTS, MAX_TOKENS, RATE = 16, 8, 12, 1e-4
MOVES, SYMBOLS = ["Up", "Down", "Left", "Right"], "#_OX√PS"
TASK = f"""
task: small_sokoban
extends: ragen_sokoban_paper_nothink
version: 1
history: 0
max_tokens: {MAX_TOKENS}
max_context_tokens: 256
train_size: 256
"""

Call = tuple[list[int], list[int]]  # a prompt and its reply


class Mark(NamedTuple):
    """The end of a step, in seconds."""

    wall: float
    cpu: float


def make_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each symbol, move and tag. Any other line of text is one unknown token."""
    words = [*MOVES, " || ", "<answer>", "</answer>", "<think>", "</think>", "\n", *SYMBOLS, "?", "<pad>", "<end>"]
    pattern = rf"{'|'.join(MOVES)}| \|\| |</?\w+>|\n|[{SYMBOLS}](?=[{SYMBOLS}]*\n)|.+"
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(pattern), "isolated"), decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<pad>", chat_template=template, padding_side="left"
    )


def update(model: Any, optimizer: torch.optim.Optimizer, calls: list[Call], advantages: list[float]) -> None:
    width = max(len(prompt) + len(reply) for prompt, reply in calls)
    tokens, weights = torch.zeros(len(calls), width, dtype=torch.long), torch.zeros(len(calls), width)
    for row, ((prompt, reply), advantage) in enumerate(zip(calls, advantages, strict=True)):
        tokens[row, : len(prompt) + len(reply)] = torch.tensor(prompt + reply)
        weights[row, len(prompt) : len(prompt) + len(reply)] = advantage
    sampled = sum(len(reply) for _, reply in calls)
    for rows, row_weights in zip(tokens.split(64), weights.split(64), strict=True):
        log_probs = model(rows).logits[:, :-1].log_softmax(-1).gather(2, rows[:, 1:, None])[..., 0]
        (-(log_probs * row_weights[:, 1:]).sum() / sampled).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def make_model(task: Task, tokenizer: Any) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model, rng, instances = LlamaForCausalLM(config), random.Random(0), task.instances("train")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(100):
        calls, episode = [], task.start(rng.choice(instances), 0)
        while not episode.done:
            reply = episode.format.write("answer", *rng.choices(MOVES, k=rng.randint(1, 3)))
            calls.append(
                (tokenizer.apply_chat_template(episode.messages())["input_ids"], tokenizer.encode(f"{reply}<end>"))
            )
            episode.step(reply)
        update(model, optimizer, calls, [1.0] * len(calls))
    return model


def bare_loop(task: Task, model: Any, tokenizer: Any, steps: int) -> tuple[list[Mark], float]:
    """`generate` once a turn for all live episodes, then one gradient step. Also gives the turns an episode."""
    optimizer, instances = torch.optim.AdamW(model.parameters(), lr=RATE), task.instances("train")
    ends = [tokenizer.eos_token_id]
    rng, marks, turns = random.Random(0), [], 0
    for _ in range(steps):
        episodes = [task.start(instance, i) for instance in rng.sample(instances, GROUPS) for i in range(ROLLOUTS)]
        calls, owners = [], []
        while live := [i for i, episode in enumerate(episodes) if not episode.done]:
            batch = tokenizer.apply_chat_template(
                [episodes[i].messages() for i in live], padding=True, return_tensors="pt"
            )
            rows = model.generate(**batch, max_new_tokens=MAX_TOKENS, do_sample=True, top_k=0, eos_token_id=ends)
            for i, row, mask in zip(live, rows.tolist(), batch["attention_mask"].tolist(), strict=True):
                prompt, reply = row[mask.count(0) : len(mask)], row[len(mask) :]
                reply = reply[: next((at + 1 for at, token in enumerate(reply) if token in ends), len(reply))]
                episodes[i].step(tokenizer.decode(reply, skip_special_tokens=True))
                calls.append((prompt, reply))
                owners.append(i)
        scores = torch.tensor([episode.transcript.score for episode in episodes]).view(GROUPS, ROLLOUTS)
        advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)
        update(model, optimizer, calls, advantages.flatten()[owners].tolist())
        marks.append(Mark(time.monotonic(), time.process_time()))
        turns += len(calls)
    return marks, turns / (steps * GROUPS * ROLLOUTS)


def main_ppo(folder: Path, steps: int, overrides: list[str]) -> tuple[list[Mark], list[dict[str, float]]]:
    """Also gives each step's metrics."""
    command = [
        *(Path(__file__).resolve().parents[1] / "scripts/local-ray", sys.executable, "-m", "verl.trainer.main_ppo"),
        *("+ext=starpo", "ext.device=cpu", f"ext.tasks=[{folder}/task.yaml]", "ext.max_tokens=null"),
        *("algorithm.adv_estimator=grpo", "ext.rejection.rule=none", f"data.train_batch_size={GROUPS}"),
        f"actor_rollout_ref.model.path={folder}",
        f"actor_rollout_ref.rollout.n={ROLLOUTS}",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={GROUPS}",
        f"actor_rollout_ref.actor.optim.lr={RATE}",
        *(f"trainer.total_training_steps={steps}", "trainer.val_before_train=false", "trainer.test_freq=-1"),
        *("trainer.logger=[file]", *overrides),
    ]
    (log := folder / "metrics.jsonl").touch()
    marks: list[Mark] = []
    with (folder / "output").open("w") as output:
        env = {**os.environ, "VERL_FILE_LOGGER_PATH": str(log)}
        run = psutil.Popen(command, cwd=folder, env=env, stdout=output, stderr=subprocess.STDOUT)
        while run.poll() is None:
            if len(log.read_text().splitlines()) > len(marks):
                marks.append(Mark(time.monotonic(), cpu_seconds(run)))
            time.sleep(0.02)
    if run.returncode:
        sys.exit((folder / "output").read_text())
    return marks, [json.loads(line)["data"] for line in log.read_text().splitlines()]


def cpu_seconds(root: psutil.Process) -> float:
    total = 0.0
    for process in root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def rates(marks: list[Mark]) -> Mark:
    episodes = (len(marks) - 1) * GROUPS * ROLLOUTS
    return Mark(*(episodes / (last - first) for first, last in zip(marks[0], marks[-1], strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8, help="timed steps on each side")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("overrides", nargs="*", help="for main_ppo")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), make_tokenizer()
        (folder / "task.yaml").write_text(f"{TASK}max_turns: {args.turns}")
        task = load_spec(str(folder / "task.yaml")).open()
        model = make_model(task, tokenizer)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        print(f"{model.num_parameters():,} parameters, {torch.get_num_threads()} thread(s) a process")
        marks, turns = bare_loop(task, model, tokenizer, 1 + args.steps)
        bare, started = rates(marks), time.monotonic()
        marks, metrics = main_ppo(folder, 2 + args.steps, args.overrides)  # the last step also shuts down
    ours, timed = rates(marks[:-1]), metrics[1:-1]

    def mean(key: str) -> float:
        return sum(step[key] for step in timed) / len(timed)

    print(f"{'':10} {'episodes/s':>10} {'a CPU second':>13} {'turns each':>11}")
    print(f"{'bare loop':10} {bare.wall:10.1f} {bare.cpu:13.1f} {turns:11.2f}")
    print(f"{'main_ppo':10} {ours.wall:10.1f} {ours.cpu:13.1f} {mean('ext/turns_per_episode'):11.2f}")
    print(f"{'ratio':10} {ours.wall / bare.wall:10.2f} {ours.cpu / bare.cpu:13.2f}")
    print(f"The first step of main_ppo ended after {marks[0].wall - started:.0f} s, or {marks[0].cpu:.0f} CPU seconds.")
    parts = [key for key in timed[0] if key.startswith("timing_s/")]
    print("Seconds a step:", ", ".join(f"{key.removeprefix('timing_s/')} {mean(key):.2f}" for key in parts))


if __name__ == "__main__":
    main()
