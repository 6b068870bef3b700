"""Checks and times the pop mask's kernels beside replay and a dense mask. Needs only torch and transformers.

    PYTHONPATH=. python benchmarks/pop_mask.py

On a GPU this runs random-weight decoders of Qwen2.5-0.5B's and 3B's shape in bf16, with gradient checkpointing, on
rows of 4k to 32k tokens. On the CPU it runs one layer of SmolLM2-135M's shape in fp32, and counts CPU time on one
thread. A pass is forward and backward. There is no head, so the gain is from packing and attention alone.
The exit code is 1 if a kernel is inexact or gives way to the portable one.
"""

import argparse
import os
import random
import time
import warnings
from copy import deepcopy
from itertools import accumulate

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from verl_ext.cpu.allocator import reusing_memory
from verl_ext.popmask import guard, pack
from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.kernels.choice import KERNEL_VARIABLE, KERNELS
from verl_ext.popmask.plan import Plan, chains

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "SmolLM2-135M": ("llama", 576, 1536, 30, 9, 3),
    "Qwen2.5-0.5B": ("qwen2", 896, 4864, 24, 14, 2),
    "Qwen2.5-3B": ("qwen2", 2048, 11008, 36, 16, 2),
}
VOCABULARY = 1024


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


class Decoder:
    """The same weights under stock attention and under the pop mask."""

    def __init__(self, model):
        self.stock, self.masked = model, deepcopy(model, {id(weight): weight for weight in model.parameters()})
        self.masked.set_attn_implementation(ATTENTION)
        guard(self.masked)
        self.device = model.device
        self.direction = torch.linspace(-1, 1, model.config.hidden_size, device=self.device)

    def run(self, attention, kernel, batches):
        os.environ[KERNEL_VARIABLE] = kernel
        self.stock.zero_grad()
        outputs = []
        for inputs, with_loss in batches:
            model = self.masked if attention == ATTENTION else self.stock
            hidden = model(**inputs).last_hidden_state[0, with_loss - 1].float()
            (hidden @ self.direction).tanh().sum().backward()
            outputs.append(hidden.detach())
        return torch.cat(outputs)

    def results(self, way, row):
        return [self.run(*passes(way, row, self.device))], [weight.grad for weight in self.stock.parameters()]

    def seconds(self, way, row):
        work = passes(way, row, self.device)
        started = self._clock()
        self.run(*work)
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


def exact_kernels(decoder, kernels, rounds):
    """Those that are at most twice as far from replay in fp32 as replay in the model's own dtype is."""
    row = pack(episode(rounds))
    exact = Decoder(deepcopy(decoder.stock).float()).results("replay", row)

    def errors(way):
        def norm(tensors):
            return torch.stack([tensor.norm() for tensor in tensors]).norm().item()

        found = [
            norm(a.float() - b for a, b in zip(actual, expected, strict=True)) / norm(expected)
            for actual, expected in zip(decoder.results(way, row), exact, strict=True)
        ]
        print(f"  {way}: values off by {found[0]:.1e}, gradients by {found[1]:.1e}", flush=True)
        return found

    print(f"Relative to replay in fp32, at {len(row.input_ids):,} tokens:")
    allowed, passed = [2 * error + 1e-5 for error in errors("replay")], []
    errors("no mask")
    for kernel in kernels:
        try:
            if all(error <= limit for error, limit in zip(errors(kernel), allowed, strict=True)):
                passed.append(kernel)
                continue
        except RuntimeWarning as warning:
            print(f"  {warning}")
        print(f"  {kernel} FAILED")
    return passed


def compare(decoder, ways, row, repeats, deadline):
    """Prints each way's peak memory and least time, and its speed-up over the fastest baseline."""
    peaks, seconds = {}, {}
    for turn in range(1 + repeats):  # the first compiles and warms up
        for way in list(peaks) if turn else ways:
            if time.monotonic() > deadline:
                break
            try:
                if not turn:
                    peaks[way] = decoder.peak_bytes(way, row)
                else:
                    seconds[way] = min(seconds.get(way, np.inf), decoder.seconds(way, row))
            except torch.OutOfMemoryError:
                print(f"  {way}: out of memory")
    baselines = [time for way, time in seconds.items() if way.startswith(("replay", "no mask"))]
    for way, peak in peaks.items():
        speed = f", {seconds[way]:.3f} s, {min(baselines) / seconds[way]:.3f}x" if baselines and way in seconds else ""
        print(f"  {way}: {peak / 2**20:,.0f} MiB{speed}", flush=True)
    if time.monotonic() > deadline:
        print("  cut short by --minutes")


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[1:] if on_gpu else ["SmolLM2-135M"])
    parser.add_argument("--layers", type=int, default=None if on_gpu else 1)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16" if on_gpu else "float32")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=on_gpu)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=["varlen", "flex"] if on_gpu else ["blocks"])
    parser.add_argument("--rounds", nargs="+", type=int, default=[6, 13, 28, 57] if on_gpu else [12], help="57 is 32k")
    parser.add_argument("--dense-rounds", type=int, default=57, help="the most for which a dense mask runs")
    parser.add_argument("--plain-tokens", type=int, default=8192 if on_gpu else 2048, help="of the row without pops")
    parser.add_argument("--repeats", type=int, default=2 if on_gpu else 3, help="0 measures only memory")
    parser.add_argument("--minutes", type=float, default=7.5 if on_gpu else np.inf, help="no pass starts after this")
    args = parser.parse_args()

    started, failed = time.monotonic(), False
    warnings.filterwarnings("error", "The pop mask's", RuntimeWarning)  # else the portable kernel would be timed
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'One CPU thread'}, torch {torch.__version__}")
    for number, shape in enumerate(args.shapes, 1):
        deadline = started + 60 * args.minutes * number / len(args.shapes)
        config = config_of(shape, vocab_size=VOCABULARY, **({"num_hidden_layers": args.layers} if args.layers else {}))
        torch.manual_seed(0)
        with torch.device("cuda" if on_gpu else "cpu"):
            model = AutoModel.from_config(config, dtype=getattr(torch, args.dtype)).train()
        decoder = Decoder(model)
        if args.checkpointing:
            for each in (decoder.stock, decoder.masked):
                each.gradient_checkpointing_enable({"use_reentrant": False})
        print(f"\n{shape}, {config.num_hidden_layers} layers, {model.dtype}")
        kernels = exact_kernels(decoder, args.kernels, 6 if on_gpu else 2)
        failed |= kernels != args.kernels

        print(f"A row of {args.plain_tokens:,} tokens without pops:")
        plain = pack([([1] * (args.plain_tokens // 2), [2] * (args.plain_tokens // 2))])
        compare(decoder, ["no mask", *kernels[:1]], plain, 3 * args.repeats, deadline)
        for rounds in args.rounds:
            row = pack(episode(rounds))
            replayed = sum(len(chain.path) for chain in chains(row.position_ids.numpy()))
            print(f"{rounds} rounds, {len(row.input_ids):,} tokens, token ratio {replayed / len(row.input_ids):.2f}:")
            replays = ["replay", *(["replay, padding-free"] if "varlen" in kernels else [])] if args.repeats else []
            dense = ["dense mask"] if rounds <= args.dense_rounds else []
            compare(decoder, [*replays, *kernels, *dense], row, args.repeats, deadline)
    raise SystemExit(failed)


if __name__ == "__main__":
    with reusing_memory():  # as our engine does on the CPU, and here for every way alike
        main()
