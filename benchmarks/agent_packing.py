"""Tokens and time of an agent's calls as one packed tree, and as one row for each broken prefix.

    PYTHONPATH=tests python benchmarks/agent_packing.py

The calls are those that smolagents' `ToolCallingAgent` really makes (examples/agents/smol.py), when a script answers
with three searches and a final answer. They are encoded with SmolLM2's tokenizer and Qwen2.5's chat template. A row
lasts while each prompt extends the last one and its reply. Times are CPU seconds for a forward and backward pass of
SmolLM2-135M's shape, with fewer layers and random weights, in fp32 on one thread. Episodes share nothing here.
"""

import argparse
import time

import torch
from transformers import AutoTokenizer
from workloads import random_model

from ragen_tasks import load_task
from ragen_tasks.episode import Script, rollout
from ragen_tasks.episode.chat.call_syntax import write_call
from ragen_tasks.episode.encoding import encode_prompt
from ragen_tasks.utils.threads import run_blocking
from support import ROOT
from support.templates import template_named
from verl_ext.popmask import pack, pack_forest


def calls_of(task, instance, tokenizer):
    queries = [f"{hop['relation']} of {hop['subject']}" for hop in instance["path"]]
    replies = [write_call("search", {"query": query}) for query in queries]
    replies.append(write_call("final_answer", {"answer": instance["answers"][0]}))
    transcript = run_blocking(rollout(task.episode(instance), Script(replies)))
    assert transcript.success, transcript.failure
    prompts = (encode_prompt(transcript.context(n), tokenizer, {}, tools=transcript.schemas(n)) for n in range(4))
    return [(own.ids, tokenizer.encode(reply + "<|im_end|>")) for own, reply in zip(prompts, replies, strict=True)]


def rows_by_prefix(calls):
    chains, so_far = [], None
    for prompt, reply in calls:
        if so_far is None or prompt[: len(so_far)] != so_far:
            chains.append([])
        chains[-1].append((prompt, reply))
        so_far = prompt + reply
    return list(map(pack, chains))


def timed(model, rows):
    """CPU seconds, and the summed log-probability of the sampled tokens."""
    started, total = time.process_time(), 0.0
    for row in rows:
        before = row.loss_mask.nonzero().flatten() - 1
        logits = model(row.input_ids[None], position_ids=row.position_ids[None], logits_to_keep=before).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, row.input_ids[row.loss_mask], reduction="sum")
        loss.backward()
        total -= loss.item()
    return time.process_time() - started, total


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=4)
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args()

    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = template_named("qwen2_5")
    model = random_model("SmolLM2-135M", num_hidden_layers=args.layers, vocab_size=len(tokenizer))
    task = load_task(ROOT / "examples/agents/smol.yaml", env={"hops": [3], "validation_size": args.episodes})
    totals, gap = {"sdpa": torch.zeros(3), "pop_mask": torch.zeros(3)}, 0.0
    for instance in task.instances("validation"):
        calls, log_probs = calls_of(task, instance, tokenizer), []
        for attention, rows in (("sdpa", rows_by_prefix(calls)), ("pop_mask", [pack_forest(calls).row])):
            model.set_attn_implementation(attention)
            seconds, log_prob = timed(model, rows)
            totals[attention] += torch.tensor([len(rows), sum(len(row.input_ids) for row in rows), seconds])
            log_probs.append(log_prob / sum(len(reply) for _, reply in calls))
        gap = max(gap, abs(log_probs[0] - log_probs[1]))
    apart, tree = (total / args.episodes for total in totals.values())
    for place, name in enumerate(("rows", "tokens", "CPU seconds")):
        print(f"{name} an episode: {apart[place]:.1f} apart, {tree[place]:.1f} packed, {(apart / tree)[place]:.2f}x")
    print(f"Mean log-probabilities differ by at most {gap:.1e}.")


if __name__ == "__main__":
    main()
