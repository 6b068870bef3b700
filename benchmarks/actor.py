"""Times the passes of a GRPO step in verl: our engine on packed sequences, and the stock one on separate sequences.

    PYTHONPATH=tests scripts/local-ray python benchmarks/actor.py [--work WORK ...] [--layers 30]

The model has SmolLM2-135M's shape and random weights, in fp32 on one thread. Figures are CPU seconds an episode, in a
group of 8 with one prompt. WORK is a number of rounds of pop_mask.py's episode, or `plain`: one reply of 200 tokens to
a prompt of 800. A step has the old policy's pass, the reference's, and the update's forward and backward. The
optimizer's step is the same for both, and is left out.

The stock engine shares nothing among episodes, so it runs only one. It takes its sequences one at a time, since with
SDPA several need padding or a dense mask. Half of them run before each pass of ours and half after it, so that a change
in the machine's load reaches both. Both have the allocator settings that ours makes.
"""

import argparse
import random
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from pop_mask import config_of, episode
from transformers import AutoModelForCausalLM

from support.engines import batch_of, join_ranks, start_engine
from support.verl_runs import compose_config
from verl_ext.cpu.allocator import reusing_memory
from verl_ext.popmask import pack
from verl_ext.popmask.layouts import merged
from verl_ext.trainer.engine import transformer_impl
from verl_ext.trainer.micro_batches import split
from verl_ext.trainer.on_policy import ON_POLICY, RECALL

GROUP, LAYERS = 8, 30
SHAPE = config_of("SmolLM2-135M", vocab_size=49152, tie_word_embeddings=True)
PASSES = ("reference", "update", "old policy")  # ours has the old policy's outputs from its update


def batch(rows, **settings):
    ones = [torch.ones(int(row.loss_mask.sum())) for row in rows]
    log_probs = [-11 * row for row in ones]
    fields = {"advantages": ones, "old_log_probs": log_probs, "ref_log_prob": log_probs}
    return batch_of(rows, fields, temperature=1.0, global_batch_size=len(rows), **settings)


class Arm:
    """An engine, and a stopwatch on its first layer."""

    def __init__(self, config, engine_class, **settings):
        with redirect_stdout(None):
            self.engine, self.loss = start_engine(config, "actor", engine_class)
        self.settings, self.is_ours = settings, engine_class is None
        self.times = []  # whenever a forward or backward pass enters or leaves the first layer
        decoder = self.engine.module.model
        decoder.rotary_emb.register_forward_pre_hook(self._enter)  # which gets the embeddings, just before it
        decoder.layers[1].register_forward_pre_hook(self._leave)
        self._inside = False
        for name in PASSES:  # to warm up
            self.run(name, [pack([([1], [2]), ([1], [3, 4])])])

    def _enter(self, _, args):
        self._inside = True
        self._note(args[0])

    def _leave(self, _, args):
        if self._inside:  # and not in the second layer's recomputation
            self._inside = False
            self._note(args[0])

    def _note(self, hidden):
        self.times.append(time.process_time())
        if hidden.requires_grad and torch.is_grad_enabled():
            hidden.register_hook(lambda _: self.times.append(time.process_time()))

    def run(self, name, rows):
        """CPU seconds in all and in the first layer, and any log-probabilities of each row's sampled tokens."""
        settings = {**self.settings, "calculate_entropy": name == "old policy"}
        if self.is_ours:
            settings |= {ON_POLICY: name == "update", RECALL: name == "old policy"}
        data, self.times = batch(rows, **settings), []
        with self.engine.train_mode() if name == "update" else self.engine.eval_mode(), reusing_memory():
            started = time.process_time()
            if name == "update":
                output = self.engine.forward_backward_batch(data, self.loss)
            else:
                output = self.engine.infer_batch(data)
            seconds = np.array([time.process_time() - started, sum(self.times[1::2]) - sum(self.times[::2])])
        log_probs = output["model_output"]["log_probs"].unbind() if name != "update" else []
        return seconds, [own[:-1][row.loss_mask[1:]] for own, row in zip(log_probs, rows, strict=False)]


def operations(depths, heads):
    """Of a forward pass: in the 30 layers' matrices, in their attention, and in the head at so many tokens."""
    hidden, keys = SHAPE.hidden_size, SHAPE.num_key_value_heads * SHAPE.head_dim
    matrices = 2 * hidden * (2 * hidden + 2 * keys + 3 * SHAPE.intermediate_size) * len(depths)
    attention = 4 * hidden * int((depths + 1).sum())
    return np.array([LAYERS * matrices, LAYERS * attention, 2 * hidden * SHAPE.vocab_size * heads], dtype=float)


def separate_operations(rows):
    return sum(operations(row.position_ids, len(row.input_ids)) for row in rows)


def ceilings(group, separate, checkpointing):
    """For the update and the step: the ratio of operations, if each prefix ran once and logits only at loss."""
    ids, depths, sampled = (torch.cat(column).numpy() for column in zip(*map(pack, group), strict=True))
    inputs, picks = merged(ids, depths, np.flatnonzero(sampled) - 1)
    ours, stock = operations(inputs["position_ids"][0], len(picks)) / GROUP, separate_operations(separate)
    update = np.array([3 + checkpointing, 3.5 + checkpointing, 3])  # flash attention computes its scores again
    return stock @ update / (ours @ update), stock @ (update + 2) / (ours @ (update + 1))


def group_of(work):
    if work != "plain":
        return [episode(int(work), seed) for seed in range(GROUP)]
    prompt = random.Random("prompt").choices(range(1024), k=800)
    return [[(prompt, random.Random(seed).choices(range(1024), k=200))] for seed in range(GROUP)]


def spread_over(items, count):
    """So many of the items, evenly spaced."""
    count = min(count or len(items), len(items))
    return [items[len(items) * (2 * i + 1) // (2 * count)] for i in range(count)]


def sequences(rounds, unit):
    """One for each round, which has no pop inside it, or for each call."""
    return [pack(calls) for calls in rounds] if unit == "segment" else [pack([c]) for calls in rounds for c in calls]


def compare(ours, stock, work, args):
    group = group_of(work)
    _, parts = split(batch(list(map(pack, group)), max_token_len_per_gpu=args.tokens), True, False, None)
    chosen = [group[row] for part in parts[: args.micro_batches] for row in part]
    rounds = [chosen[0][i : i + 2] for i in range(0, len(chosen[0]), 2)]
    timed = spread_over(range(len(rounds)), args.sample)
    halves = [[rounds[number] for number in timed[half::2]] for half in (0, 1)]

    seconds, outputs = defaultdict(float), {}

    def run_stock(name, half):
        for unit in args.against if half else ():
            spent, outputs[unit] = stock.run(name, sequences(half, unit))
            seconds[unit, name] += spent

    for name in PASSES:
        run_stock(name, halves[1])
        spent, outputs["ours"] = ours.run(name, list(map(pack, chosen)))
        seconds["ours", name] = spent / len(chosen)
        run_stock(name, halves[0])
    actual = torch.cat([outputs["ours"][0].view(len(rounds), -1)[number] for number in timed[::2]])
    gap = max((actual - torch.cat(outputs[unit])).abs().max() for unit in args.against)

    how = "as timed" if args.layers == LAYERS else f"scaled from {args.layers} layers"
    print(f"{work}, {how}: {len(parts[0])} episodes a micro-batch; the stock engine ran {len(timed)} of", end=" ")
    print(f"{len(rounds)} segments; log-probabilities differ by at most {gap:.1e}")
    at_full_depth = np.array([1, LAYERS - args.layers])
    own = {name: seconds["ours", name] @ at_full_depth for name in PASSES}
    print("  ours: " + ", ".join(f"{name} {spent:.1f} s" for name, spent in own.items()))
    for unit in args.against:
        every = sequences(rounds, unit)
        share = separate_operations(sequences(halves[0] + halves[1], unit)).sum() / separate_operations(every).sum()
        theirs = {name: seconds[unit, name] @ at_full_depth / share for name in PASSES}
        print(f"  stock, a sequence a {unit}: " + ", ".join(f"{name} {spent:.1f} s" for name, spent in theirs.items()))
        ratios = theirs["update"] / own["update"], sum(theirs.values()) / sum(own.values())
        limits = ceilings(group, every, args.checkpointing)
        for what, ratio, limit in zip(("update", "step"), ratios, limits, strict=True):
            print(f"    {what}: {ratio:.2f}x; by operation count {limit:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", nargs="+", default=["4", "12", "plain"])
    parser.add_argument("--against", nargs="+", choices=["segment", "turn"], default=["segment"])
    parser.add_argument("--layers", type=int, default=2, help="at least 2; the first one's time stands for the rest")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tokens", type=int, default=16384, help="in a micro-batch; verl's default")
    parser.add_argument("--micro-batches", type=int, help="run only this many of the group's")
    parser.add_argument("--sample", type=int, help="the stock engine runs this many segments, scaled by operations")
    args = parser.parse_args()

    torch.set_num_threads(1)
    with TemporaryDirectory() as name:
        join_ranks(folder := Path(name))
        SHAPE.num_hidden_layers = args.layers
        AutoModelForCausalLM.from_config(SHAPE).save_pretrained(folder / "model")
        overrides = [
            "+ext=agentic_rag",
            "ext.device=cpu",
            f"actor_rollout_ref.model.path={folder / 'model'}",
            f"actor_rollout_ref.model.enable_gradient_checkpointing={args.checkpointing}",
            "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
        ]
        config = compose_config(*overrides)
        ours = Arm(config, None, max_token_len_per_gpu=args.tokens)
        stock = Arm(config, transformer_impl.FSDPEngineWithLMHead, use_dynamic_bsz=False, micro_batch_size_per_gpu=1)
        for work in args.work:
            compare(ours, stock, work, args)
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
