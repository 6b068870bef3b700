"""The CPU rollout server with 64 concurrent episodes, against `generate` on one request at a time, in CPU time.

    python benchmarks/rollout_server.py [--task NAME] [--max-tokens N] [--turns N]

The server plays 8 instances with 8 rollouts each. `generate` then repeats the calls of the episodes whose lengths are
nearest the mean: the same prompts and as many new tokens, with no cache between turns. Both run in fp32.
"""

import argparse
import asyncio
import math
import time
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ragen_tasks.episode import Instance, rollout
from ragen_tasks.spec import TaskSpec, load_spec
from verl_ext.cpu.server import TransformersServer
from verl_ext.sampling import SampledCall, ServerPolicy

GROUPS, ROLLOUTS = 8, 8


async def play(server: TransformersServer, tokenizer: Any, spec: TaskSpec) -> list[list[SampledCall]]:
    task = spec.open()

    async def calls_of(index: int, instance: Instance, number: int) -> list[SampledCall]:
        policy = ServerPolicy(server.generate, tokenizer, {}, {"logprobs": True}, seed=[index, number])
        await rollout(task.episode(instance, number), policy)
        return policy.calls

    instances = enumerate(task.instances("validation")[:GROUPS])
    return await asyncio.gather(*(calls_of(*pair, number) for pair in instances for number in range(ROLLOUTS)))


def lengths(calls: list[SampledCall]) -> tuple[float, float]:
    return fmean(len(call.prompt_ids) for call in calls), fmean(len(call.reply_ids) for call in calls)


@torch.inference_mode()
def largest_gap(model: Any, call: SampledCall) -> float:
    reply = call.reply_ids
    logits = model(torch.tensor([call.prompt_ids + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
    return float((logits.log_softmax(-1)[range(len(reply)), reply] - torch.tensor(call.log_probs)).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task", default="ragen_sokoban")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--repeated", type=int, default=2, help="how many episodes `generate` repeats")
    args = parser.parse_args()
    spec = load_spec(args.task, {"max_tokens": args.max_tokens, "max_turns": args.turns})
    settings = SimpleNamespace(
        dtype="float32", ignore_eos=False, max_num_seqs=256, response_length=args.max_tokens, seed=0
    )
    server = TransformersServer(settings, {"_target_": "verl.workers.config.HFModelConfig", "path": args.model})
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    start = time.process_time()
    episodes = asyncio.run(play(server, tokenizer, spec))
    calls = [call for episode in episodes for call in episode]
    ours = (time.process_time() - start) / len(calls)
    del server

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    chosen = sorted(episodes, key=lambda episode: math.dist(lengths(episode), lengths(calls)))[: args.repeated]
    repeated = [call for episode in chosen for call in episode]
    model.generate(torch.tensor([[1]]), max_new_tokens=1)  # reads the weights in
    start = time.process_time()
    for call in repeated:
        prompt, count = torch.tensor([call.prompt_ids]), len(call.reply_ids)
        model.generate(prompt, max_new_tokens=count, eos_token_id=None, do_sample=True, top_k=0)
    theirs = (time.process_time() - start) / len(repeated)

    print(f"{'':9} {'calls':>6} {'prompt tokens':>14} {'reply tokens':>13} {'CPU s a call':>13}")
    for name, own, seconds in (("server", calls, ours), ("generate", repeated, theirs)):
        prompt_tokens, reply_tokens = lengths(own)
        print(f"{name:9} {len(own):6} {prompt_tokens:14.0f} {reply_tokens:13.1f} {seconds:13.3f}")
    gap = max(largest_gap(model, episode[-1]) for episode in chosen)
    print(f"{theirs / ours:.1f}x. The largest gap in those episodes' last log-probabilities is {gap:.1e}.")


if __name__ == "__main__":
    main()
