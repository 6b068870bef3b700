"""Checks and times the pop mask's kernels beside replay and a dense mask. Needs only torch and transformers.

    PYTHONPATH=. python benchmarks/pop_mask.py [--out FILE]

On a GPU this runs random-weight models of Qwen2.5-0.5B's and 3B's shape in bf16, with gradient checkpointing, on packed
sequences of 4k to 32k tokens. On the CPU it runs one layer of SmolLM2-135M's shape in fp32 with a small vocabulary, and
counts CPU time on one thread. It times one layer's attention alone, forward and backward, and a whole update: forward,
log-probabilities, backward and AdamW. Every way takes logits only where there is loss, so the gain is from packing and
attention alone. The figures are written as they come, as JSON. The exit code is 1 if a kernel is inexact or gives way
to the portable one.
"""

import argparse
import json
import os
import random
import time
import warnings
from copy import deepcopy
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM

from verl_ext.cpu.allocator import reusing_memory
from verl_ext.popmask import Row, guard, pack
from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.kernels.choice import KERNEL_VARIABLE, KERNELS, kernel_for
from verl_ext.popmask.plan import Plan, chains

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "SmolLM2-135M": ("llama", 576, 1536, 30, 9, 3),
    "Qwen2.5-0.5B": ("qwen2", 896, 4864, 24, 14, 2),
    "Qwen2.5-3B": ("qwen2", 2048, 11008, 36, 16, 2),
}
VOCABULARY = 1024  # of the episodes
PLAIN_SEQUENCES = 4


def config_of(shape, **changes):
    kind, *sizes = SHAPES[shape]
    return AutoConfig.for_model(kind, **{**dict(zip(SIZES, sizes, strict=True)), "use_cache": False, **changes})


def episode(rounds, seed=0):
    """A 600-token prompt. Each round samples 40 tokens, reads 400, and samples a summary of 60 that pops both."""
    rng = random.Random(seed)
    stack, calls = random.Random("prompt").choices(range(VOCABULARY), k=600), []
    for _ in range(rounds):
        search, result, summary = (rng.choices(range(VOCABULARY), k=count) for count in (40, 400, 60))
        calls += [(stack, search), (stack + search + result, summary)]
        stack = stack + summary
    return calls


def passes(way, row, device):
    """The attention and kernel of a way to train on a row, and each forward pass's inputs and tokens with loss."""
    ids, depths, sampled = (column.to(device) for column in row)
    if way == "dense mask":
        ends, index = torch.from_numpy(Plan(depths[None], 1).ends).to(device), torch.arange(len(ids), device=device)
        mask = (index <= index[:, None]) & (index[:, None] < ends)
        inputs = {"input_ids": ids[None], "position_ids": depths[None], "attention_mask": mask[None, None]}
        return "sdpa", "auto", [(inputs, sampled.nonzero()[:, 0])]
    if way == "no mask":
        return "sdpa", "auto", [({"input_ids": ids[None]}, sampled.nonzero()[:, 0])]
    if way == "plain batch":  # of equally long sequences without pops
        return "sdpa", "auto", [({"input_ids": ids.view(PLAIN_SEQUENCES, -1)}, sampled.nonzero()[:, 0])]
    if way in KERNELS:
        return ATTENTION, way, [({"input_ids": ids[None], "position_ids": depths[None]}, sampled.nonzero()[:, 0])]

    # Replay runs each path by itself, or with no padding in passes of about 32k tokens, which keeps a GPU busier.
    batches = {}
    found = list(chains(row.position_ids.numpy()))
    for chain, total in zip(found, accumulate(len(chain.path) for chain in found), strict=True):
        batches.setdefault(total if way == "replay" else total // 32768, []).append(chain)
    result = []
    for batch in batches.values():
        path = torch.from_numpy(np.concatenate([chain.path for chain in batch])).to(device)
        own = torch.from_numpy(np.concatenate([chain.path >= chain.start for chain in batch])).to(device)
        positions = {} if way == "replay" else {"position_ids": depths[path][None]}
        result.append(({"input_ids": ids[path][None], **positions}, (sampled[path] & own).nonzero()[:, 0]))
    return ("sdpa", "auto", result) if way == "replay" else (ATTENTION, "varlen", result)


class Model:
    """The same weights under stock attention and under the pop mask."""

    def __init__(self, model):
        self.stock, self.masked = model, deepcopy(model, {id(weight): weight for weight in model.parameters()})
        self.masked.set_attn_implementation(ATTENTION)
        guard(self.masked)
        self.device = model.device
        # At a rate of 0, every way meets the same weights.
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=self.device.type == "cuda")

    def run(self, attention, kernel, batches):
        """Forward and backward. Gives the last hidden states that have loss."""
        os.environ[KERNEL_VARIABLE] = kernel
        self.stock.zero_grad()
        outputs = []
        for inputs, with_loss in batches:
            model = self.masked if attention == ATTENTION else self.stock
            hidden = model.model(**inputs).last_hidden_state.flatten(0, 1)[with_loss - 1]
            labels = inputs["input_ids"].flatten()[with_loss]
            advantages = labels % 3 - 1
            (advantages * cross_entropy(model.lm_head(hidden).float(), labels, reduction="none")).sum().backward()
            outputs.append(hidden.detach().float())
        return torch.cat(outputs)

    def results(self, way, row):
        return [self.run(*passes(way, row, self.device))], [weight.grad for weight in self.stock.parameters()]

    def update_seconds(self, way, row):
        work = passes(way, row, self.device)
        started = self._clock()
        self.run(*work)
        self.optimizer.step()
        return self._clock() - started

    def attention_seconds(self, way, row):
        """Of one layer's attention, under a kernel or with a call of stock attention for each path."""
        config, plan = self.stock.config, Plan(row.position_ids[None].to(self.device), 1)
        heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        width = config.hidden_size // config.num_attention_heads
        drawn = partial(torch.randn, device=self.device, dtype=self.stock.dtype, requires_grad=True)
        if way in KERNELS:
            os.environ[KERNEL_VARIABLE] = way
            inputs = [[drawn(len(plan.depths), count, width) for count in heads]]
            attend = partial(kernel_for(*inputs[0], False), plan=plan, window=None, scale=width**-0.5)
        else:
            shapes = [(1, len(chain.path)) for chain in plan.chains]
            if way == "plain batch":
                shapes = [(len(shapes), shapes[0][1])]
            inputs = [[drawn(rows, count, length, width) for count in heads] for rows, length in shapes]
            attend = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        for _ in range(2):  # the first works out the kernel's indices, as a model does once for all its layers
            started = self._clock()
            for own in inputs:
                output = attend(*own)
                torch.autograd.grad(output, own, output.detach())
        return self._clock() - started

    def peak_bytes(self, way, row):
        """The most that tensors take during a pass, beyond the weights."""
        self.stock.zero_grad()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.run(*passes(way, row, self.device))
            return torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.run(*passes(way, row, self.device))
        changes = [(e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"]
        return max(accumulate(size for _, size in sorted(changes)))

    def _clock(self):
        if self.device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


def check(model, kernels, rounds):
    """Each way's relative errors. An exact kernel's are at most twice those of replay in the model's own dtype."""
    row = pack(episode(rounds))
    exact = Model(deepcopy(model.stock).float()).results("replay", row)

    def norm(tensors):
        return torch.stack([tensor.norm() for tensor in tensors]).norm().item()

    print(f"Relative to replay in fp32, at {len(row.input_ids):,} tokens:")
    found = {}
    for way in ("replay", "no mask", *kernels):
        try:
            values, gradients = (
                norm(a.float() - b for a, b in zip(actual, expected, strict=True)) / norm(expected)
                for actual, expected in zip(model.results(way, row), exact, strict=True)
            )
        except RuntimeWarning as warning:
            found[way] = {"exact": False, "error": str(warning)}
            print(f"  {warning}")
        else:
            found[way] = {"values": values, "gradients": gradients}
            found[way]["exact"] = all(error <= 2 * found["replay"][name] + 1e-5 for name, error in found[way].items())
            print(f"  {way}: values off by {values:.1e}, gradients by {gradients:.1e}", flush=True)
        if way in kernels and not found[way]["exact"]:
            print(f"  {way} FAILED")
    return found


def compare(model, ways, row, repeats, deadline):
    """Each way's peak memory and least times, and its speed-ups over the fastest baseline. The ways take turns."""
    found = {}
    for turn in range(1 + repeats):  # the first compiles and warms up
        for way in list(found) if turn else ways:
            if time.monotonic() > deadline:
                break
            try:
                if not turn:
                    found[way] = {"peak_mib": round(model.peak_bytes(way, row) / 2**20)}
                    continue
                seconds = {"update": model.update_seconds(way, row)}
                if way in ("replay", "plain batch", *KERNELS):
                    seconds["attention"] = model.attention_seconds(way, row)
                for part, spent in seconds.items():
                    found[way][f"{part}_seconds"] = min(spent, found[way].get(f"{part}_seconds", spent))
            except torch.OutOfMemoryError:
                print(f"  {way}: out of memory")
    baselines = [own for way, own in found.items() if way.startswith(("replay", "plain"))]
    for way, own in found.items():
        line = f"  {way}: {own['peak_mib']:,} MiB"
        for part in ("update", "attention"):
            key = f"{part}_seconds"
            if key in own and (times := [baseline[key] for baseline in baselines if key in baseline]):
                own[f"{part}_speed_up"] = min(times) / own[key]
                line += f"; {part} {own[key]:.4f} s, {min(times) / own[key]:.3f}x"
        print(line, flush=True)
    if time.monotonic() > deadline:
        print("  ended early by --minutes")
    return found


def measure(shape, args, deadline):
    """Yields the figures of one shape, a table at a time."""
    on_gpu = torch.cuda.is_available()
    layers = {"num_hidden_layers": args.layers} if args.layers else {}
    config = config_of(shape, vocab_size=args.vocabulary, tie_word_embeddings=True, **layers)
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = Model(AutoModelForCausalLM.from_config(config, dtype=getattr(torch, args.dtype)).train())
    if args.checkpointing:
        for each in (model.stock, model.masked):
            each.gradient_checkpointing_enable({"use_reentrant": False})
    print(f"\n{shape}, {config.num_hidden_layers} layers, {args.dtype}")
    errors = check(model, args.kernels, 6 if on_gpu else 2)
    yield {"errors": errors}
    kernels = [kernel for kernel in args.kernels if errors[kernel]["exact"]]
    model.optimizer.step()  # so that its state is in no way's peak

    print(f"{PLAIN_SEQUENCES} sequences of {args.plain_tokens:,} tokens without pops:")
    one = pack([([1] * (args.plain_tokens // 2), [2] * (args.plain_tokens // 2))])
    plain = Row(*(column.repeat(PLAIN_SEQUENCES) for column in one))
    ways = compare(model, ["plain batch", *kernels[:1]], plain, args.repeats, deadline)
    yield {"rounds": 0, "tokens": len(plain.input_ids), "token_ratio": 1, "ways": ways}
    for rounds in args.rounds:
        row = pack(episode(rounds))
        ratio = sum(len(chain.path) for chain in chains(row.position_ids.numpy())) / len(row.input_ids)
        print(f"{rounds} rounds, {len(row.input_ids):,} tokens, token ratio {ratio:.2f}:")
        replays = ["replay", *(["replay, padding-free"] if "varlen" in kernels else [])] if args.repeats else []
        dense = ["dense mask"] if rounds <= args.dense_rounds else []
        ways = compare(model, [*replays, *kernels, *dense], row, args.repeats, deadline)
        yield {"rounds": rounds, "tokens": len(row.input_ids), "token_ratio": ratio, "ways": ways}


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[1:] if on_gpu else ["SmolLM2-135M"])
    parser.add_argument("--layers", type=int, default=None if on_gpu else 1)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16" if on_gpu else "float32")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=on_gpu)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=["varlen", "flex"] if on_gpu else ["blocks"])
    parser.add_argument("--rounds", nargs="+", type=int, default=[6, 13, 28, 57] if on_gpu else [12], help="57 is 32k")
    parser.add_argument("--dense-rounds", type=int, default=28, help="the most for which a dense mask runs")
    parser.add_argument("--plain-tokens", type=int, default=4096 if on_gpu else 1024, help="in a sequence without pops")
    parser.add_argument("--repeats", type=int, default=2 if on_gpu else 3, help="0 measures only memory")
    parser.add_argument("--minutes", type=float, default=7 if on_gpu else np.inf, help="no pass starts after this")
    parser.add_argument("--vocabulary", type=int, default=151936 if on_gpu else VOCABULARY, help="Qwen2.5's on a GPU")
    parser.add_argument("--out", type=Path, default=Path("outputs/pop_mask.json"))
    args = parser.parse_args()

    started, failed = time.monotonic(), False
    warnings.filterwarnings("error", "The pop mask's", RuntimeWarning)  # else the portable kernel would be timed
    torch.set_num_threads(1)
    device = torch.cuda.get_device_name() if on_gpu else "One CPU thread"
    print(f"{device}, torch {torch.__version__}")
    figures = {"version": 1, "device": device, "torch": torch.__version__, "settings": vars(args), "tables": []}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for number, shape in enumerate(args.shapes, 1):
        for table in measure(shape, args, started + 60 * args.minutes * number / len(args.shapes)):
            failed |= "errors" in table and not all(table["errors"][kernel]["exact"] for kernel in args.kernels)
            figures["tables"].append({"shape": shape, **table})
            args.out.write_text(json.dumps(figures, indent=1, default=str))
    print(f"\nThe figures are in {args.out}.")
    raise SystemExit(failed)


if __name__ == "__main__":
    with reusing_memory():  # as our engine does on the CPU, and here for every way alike
        main()
