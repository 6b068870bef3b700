"""Times a GRPO step's passes in verl on the CPU: our engine on packed trees, and the stock one on separate sequences.

    PYTHONPATH=tests scripts/local-ray python benchmarks/actor.py [--shape SHAPE] [--work WORK ...] [--memory TURNS ...]

The model has random weights and all of its layers, in fp32 with gradient checkpointing. An update is a forward and a
backward pass. A step also has the reference's pass and the old policy's, which ours takes from its update. The
optimizer's step is the same for both, and is left out.

The stock engine gets one sequence for each segment between two context edits. It takes them one at a time, since with
SDPA several need padding or a dense mask. It shares nothing among a group's episodes, which are equally long, so it
runs one of them. The engines take turns, with the same allocator settings, and times are by the clock.

`--memory` gives the process's peak resident memory in an update with Adam's step instead. It needs Linux.
"""

import argparse
import re
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from workloads import SHAPES, end_to_end, episode, random_model, segments

from support.engines import batch_of, join_ranks, start_engine
from support.verl_runs import compose_config
from verl_ext.cpu.allocator import reusing_memory
from verl_ext.popmask import Row, pack
from verl_ext.popmask.families import operations
from verl_ext.popmask.layouts import merged
from verl_ext.trainer.engine.engines import transformer_impl
from verl_ext.trainer.engine.shortcuts import ON_POLICY, RECALL


def tight_budget(group):
    """Twice the longest context."""
    return 2 * max(len(ids) for ids, _ in segments(group))


LONG = [episode(100, 8)]
UPDATE, STEP = ("update",), ("reference", "update", "old policy")
#: A group's episodes, the token budget of a pass, and what is timed.
WORK = {
    "4 summaries": ([episode(4, 1, seed=seed) for seed in range(8)], 16384, UPDATE),
    "12 summaries": ([episode(12, 1, seed=seed) for seed in range(4)], 16384, UPDATE),
    "100 turns": (LONG, tight_budget(LONG), STEP),
    "window": ([episode(10, window=4)], 16384, UPDATE),
}


def batch(rows, **settings):
    ones = [torch.ones(int(row.loss_mask.sum())) for row in rows]
    log_probs = [-11 * row for row in ones]
    fields = {"advantages": ones, "old_log_probs": log_probs, "ref_log_prob": log_probs}
    return batch_of(rows, fields, temperature=1.0, global_batch_size=len(rows), **settings)


class Arm:
    """Our engine, or one of `engine_class`."""

    def __init__(self, config, engine_class=None):
        with redirect_stdout(StringIO()):
            self.engine, self.loss = start_engine(config, "actor", engine_class)
        self.is_ours = engine_class is None
        self.run(STEP, [pack([([1], [2]), ([1], [3, 4])])], 16)  # to warm up

    def run(self, passes, rows, budget):
        """The seconds that the passes take, and the update's log-probabilities of the sampled tokens."""
        started, output = time.perf_counter(), {}
        for name in passes:
            settings = {"calculate_entropy": name == "old policy", "return_model_output": True}
            if self.is_ours:
                settings |= {ON_POLICY: name == "update", RECALL: name == "old policy", "max_token_len_per_gpu": budget}
            else:
                settings |= {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1}
            with self.engine.train_mode() if name == "update" else self.engine.eval_mode(), reusing_memory():
                if name == "update":
                    output = self.engine.forward_backward_batch(batch(rows, **settings), self.loss)
                else:
                    self.engine.infer_batch(batch(rows, **settings))
        pairs = zip(output["model_output"]["log_probs"].unbind(), rows, strict=True)
        return time.perf_counter() - started, torch.cat([own[:-1][row.loss_mask[1:]] for own, row in pairs])


def count_operations(model, depths, logits):
    """Of a forward pass: in the layers' matrices and chunked delta rules, in attention, and in the head."""
    config, layers = model.config, operations(model.config)
    each = 2 * sum(part.weight.numel() for part in model.model.layers.modules() if isinstance(part, torch.nn.Linear))
    if layers["delta rule"]:
        keys, values = config.linear_key_head_dim, config.linear_value_head_dim
        each += (
            layers["delta rule"] * config.linear_num_value_heads * (128 * (3 * keys + 2 * values) + 6 * keys * values)
        )
    attention = 4 * layers["attention"] * config.num_attention_heads * config.head_dim * int((depths + 1).sum())
    return np.array([each * len(depths), attention, 2 * model.lm_head.weight.numel() * logits], dtype=float)


def ratio_of_operations(model, group, passes):
    """The stock engine's over those of an unsplit tree, with each prefix once and logits only at loss."""
    inputs, picks = merged(*end_to_end(group))
    ours = count_operations(model, inputs["position_ids"][0], len(picks))
    stock = sum(count_operations(model, np.arange(len(ids)), len(ids)) for ids, _ in segments(group))
    update = np.array([4, 4.5, 3])  # layers run again for the backward pass, and flash attention's scores once more
    return stock @ (update + 2) / (ours @ (update + 1)) if passes == STEP else stock @ update / (ours @ update)


def compare(ours, stock, name, repeats):
    group, budget, passes = WORK[name]
    separate = [Row(torch.tensor(ids), torch.arange(len(ids)), torch.tensor(own)) for ids, own in segments(group[:1])]
    ratios, limit = [], ratio_of_operations(ours.engine.module, group, passes)
    for _ in range(repeats):
        own, actual = ours.run(passes, list(map(pack, group)), budget)
        theirs, expected = stock.run(passes, separate, budget)
        ratios.append(theirs * len(group) / own)
        gap = (actual[: len(expected)] - expected).abs().max()
        print(f"  {own / len(group):.1f} s an episode against {theirs:.1f}; largest gap {gap:.1e}", flush=True)
    print(
        f"{name}, the {'step' if passes == STEP else 'update'}: {median(ratios):.2f}x ({min(ratios):.2f} to "
        f"{max(ratios):.2f}), {median(ratios) / limit:.0%} of the ratio of operations, {limit:.2f}",
        flush=True,
    )


def peak_memory(arm, turns, read):
    """Of an update on as many episodes as make 100 turns, or on one. The budget is that of 100 turns."""
    budget = tight_budget([episode(100, 8, read=read)])
    rows = [pack(episode(turns, 8, seed=seed, read=read)) for seed in range(max(1, 100 // turns))]
    with arm.engine.train_mode():  # so that Adam has its state
        arm.engine.train_batch(batch([pack([([1], [2])])], max_token_len_per_gpu=budget), arm.loss)
    Path("/proc/self/clear_refs").write_text("5")
    with arm.engine.train_mode():
        metrics = arm.engine.train_batch(batch(rows, max_token_len_per_gpu=budget), arm.loss)["metrics"]
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
    computed, largest = (int(metrics[name].aggregate()) for name in ("tokens_computed", "max_pass_tokens"))
    print(
        f"{len(rows)} x {turns} turns: {peak:.2f} GiB; {computed:,} tokens, {largest:,} in the largest pass", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="SmolLM2-135M")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", nargs="+", type=int, metavar="TURNS")
    parser.add_argument("--read", type=int, default=400, help="for --memory: the tokens that a turn reads")
    args = parser.parse_args()

    with TemporaryDirectory() as name:
        join_ranks(folder := Path(name))
        random_model(args.shape).save_pretrained(folder / "model")
        config = compose_config(
            "+ext=agentic_rag",
            "ext.device=cpu",
            f"actor_rollout_ref.model.path={folder / 'model'}",
            "actor_rollout_ref.model.enable_gradient_checkpointing=true",
            "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
        )
        ours = Arm(config)
        print(f"{args.shape}: {ours.engine.module.num_parameters():,} parameters, {torch.get_num_threads()} threads")
        for turns in args.memory or ():
            peak_memory(ours, turns, args.read)
        if not args.memory:
            stock = Arm(config, transformer_impl.FSDPEngineWithLMHead)
            for work in args.work:
                compare(ours, stock, work, args.repeats)
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
