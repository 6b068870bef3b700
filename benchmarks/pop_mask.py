"""Checks and times the pop mask on a GPU. Needs only torch and transformers; uses FLA and TRL if they are installed.

    PYTHONPATH=. python benchmarks/pop_mask.py [--shapes SHAPE ...] [--work WORK ...] [--out FILE]

Models have random weights, in bf16 with gradient checkpointing. A time is the median of a forward and a backward pass
over all of a workload, with logits only where there is loss. The ways to do that take turns:

    separate   one sequence for each segment between two context edits, with no padding, on the same kernels as ours
    tree       our packed trees, split to the budget
    TRL        TRL's packed trees, within the same budget

Before that, each way's log-probabilities are compared with those of the stock model, which runs a segment a pass.
The figures are written as they come, as JSON. The exit code is 1 if the tree is inexact or a kernel fails its check.
"""

import argparse
import json
import time
from copy import deepcopy
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from workloads import SHAPES, end_to_end, episode, random_model, segments

from verl_ext.popmask import guard
from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.kernels.choice import failed_kernels
from verl_ext.popmask.layouts import cut, merged, picking

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WITH_TRL = DEVICE.type == "cuda" and find_spec("trl") is not None
if WITH_TRL:
    import trl_tree

#: A group's episodes, and the token budget of a pass. With None it is twice the longest context.
WORK = {
    "4 summaries": ([episode(4, 1, seed=seed) for seed in range(8)], 32768),
    "12 summaries": ([episode(12, 1, seed=seed) for seed in range(4)], 32768),
    "28 summaries": ([episode(28, 1)], 16384),
    "100 turns": ([episode(100, 8)], 16384),
    "100 turns, tight": ([episode(100, 8)], None),
    "window": ([episode(20, window=4)], 16384),
}
CHECKED = [episode(6, 1, seed=seed) for seed in range(2)]


class Ways:
    """The same weights under stock attention, under the pop mask and under TRL's."""

    def __init__(self, stock, with_trl=False):
        def sharing():
            return deepcopy(stock, {id(weight): weight for weight in stock.parameters()})

        masked = sharing()
        masked.set_attn_implementation(ATTENTION)
        guard(masked)
        self.models = {"stock": stock, "no mask": stock, "separate": masked, "tree": masked}
        if with_trl:
            self.models["TRL"] = sharing()
            trl_tree.prepare(self.models["TRL"])
        for model in self.models.values():
            model.train().gradient_checkpointing_enable({"use_reentrant": False})

    def run(self, way, work):
        """Forward and backward. Gives the log-probabilities of the tokens with loss."""
        model, log_probs = self.models[way], []
        model.zero_grad()
        for inputs, picks, labels in work:
            if way == "tree":
                with picking(model, picks):
                    logits = model(**inputs).logits[0]
            else:
                logits = model.lm_head(model.model(**inputs).last_hidden_state[0].index_select(0, picks))
            losses = cross_entropy(logits.float(), labels, reduction="none")
            ((labels % 3 - 1) * losses).sum().backward()
            log_probs.append(-losses.detach())
        return torch.cat(log_probs)

    def results(self, way, episodes, budget):
        log_probs = self.run(way, passes(way, episodes, budget))
        return log_probs, torch.cat([weight.grad.flatten() for weight in self.models[way].parameters()])


def passes(way, episodes, budget):
    """Each forward pass's inputs, the places that predict its tokens with loss, and those tokens."""
    if way == "TRL":
        return list(trl_tree.passes(segments(episodes), budget, DEVICE))
    ids, depths, wanted = end_to_end(episodes)
    if way == "no mask":
        return [on_device({"input_ids": ids[None]}, wanted, ids[wanted + 1])]
    if way == "tree":
        parts = [wanted[part] for part in cut(ids, depths, wanted, budget, replays=False)]
        return [on_device(*merged(ids, depths, part), ids[part + 1]) for part in parts]
    batches = [[]]
    for segment in segments(episodes):
        if batches[-1] and (way == "stock" or sum(len(own) for own, _ in [*batches[-1], segment]) > budget):
            batches.append([])
        batches[-1].append(segment)
    work = []
    for batch in batches:
        tokens, trained = map(np.concatenate, zip(*batch, strict=True))
        positions = np.concatenate([np.arange(len(own)) for own, _ in batch])
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        work.append(on_device(inputs, np.flatnonzero(trained) - 1, tokens[trained]))
    return work


def on_device(inputs, *indices):
    inputs = {name: torch.as_tensor(array, device=DEVICE) for name, array in inputs.items()}
    return inputs, *(torch.as_tensor(array, device=DEVICE) for array in indices)


def check(ways):
    """Gaps to the stock model's passes, and errors against fp32. An exact way's are at most twice the stock model's."""
    exact, exact_gradient = Ways(deepcopy(ways.models["stock"]).float()).results("separate", CHECKED, 0)
    found, alone = {}, None
    for name in [*ways.models, "split tree"]:
        log_probs, gradient = ways.results(name.removeprefix("split "), CHECKED, 0 if "split" in name else 16384)
        alone = log_probs if alone is None else alone
        own = found[name] = {
            "mean_gap": (log_probs - alone).abs().mean().item(),
            "largest_gap": (log_probs - alone).abs().max().item(),
            "mean_error": (log_probs - exact).abs().mean().item(),
            "gradient_error": ((gradient - exact_gradient).norm() / exact_gradient.norm()).item(),
        }
        figures = ", ".join(f"{key.replace('_', ' ')} {value:.2g}" for key, value in own.items())
        own["exact"] = all(own[key] <= 2 * found["stock"][key] + 1e-5 for key in ("mean_error", "gradient_error"))
        print(f"  {name}: {figures}{'' if own['exact'] else '; INEXACT'}", flush=True)
    return found


def clock():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(ways, episodes, budget, repeats):
    """Each way's tokens, times and peak memory, and its speed-up over separate sequences."""
    lengths = [len(ids) for ids, _ in segments(episodes)]
    budget, ratio = budget or 2 * max(lengths), sum(lengths) / merged(*end_to_end(episodes)).tokens
    names = [way for way in ways.models if way not in ("stock", "no mask")]
    work = {way: passes(way, episodes, budget) for way in names}
    found = {way: {"passes": [inputs["input_ids"].numel() for inputs, *_ in work[way]], "seconds": []} for way in names}
    for turn in range(1 + repeats):  # the first compiles and warms up
        for way, own in found.items():
            if DEVICE.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            started = clock()
            ways.run(way, work[way])
            own["seconds"] += [clock() - started] if turn else []
            own["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    baseline = median(found["separate"]["seconds"])
    print(f"  budget {budget:,}, longest context {max(lengths):,}, token ratio {ratio:.2f} unsplit")
    for way, own in found.items():
        own["speed_up"] = baseline / median(own["seconds"])
        print(
            f"  {way}: {sum(own['passes']):,} tokens in {len(own['passes'])}, {median(own['seconds']):.3f} s "
            f"({min(own['seconds']):.3f} to {max(own['seconds']):.3f}), {own['peak_gib']:.1f} GiB, "
            f"{own['speed_up']:.2f}x, {own['speed_up'] / ratio:.0%} of the ratio",
            flush=True,
        )
    return {"budget": budget, "token_ratio": ratio, "ways": found}


def measure(shape, args):
    """Yields the figures of one shape, a table at a time."""
    with DEVICE:
        ways = Ways(random_model(shape, torch.bfloat16), WITH_TRL)
    print(f"\n{shape}: gaps and errors of log-probabilities in nats, and the gradient's relative error")
    yield {"errors": check(ways)}
    for name in args.work:
        print(f"{shape}, {name}")
        yield {"work": name, **compare(ways, *WORK[name], args.repeats)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["Qwen2.5-3B", "Qwen3.5-2B"])
    parser.add_argument("--work", nargs="*", choices=WORK, default=list(WORK))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("outputs/pop_mask.json"))
    args = parser.parse_args()

    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length of the stock model's
    setup = {"device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"}
    packages = {"torch": "torch", "transformers": "transformers", "triton": "triton", "fla": "fla-core", "trl": "trl"}
    setup |= {name: version(name) for module, name in packages.items() if find_spec(module)}
    setup |= {"TRL's attention": trl_tree.ATTENTION_KERNEL} if WITH_TRL else {}
    print(", ".join(f"{name}: {value}" for name, value in setup.items()))
    figures, inexact = {"version": 2, **setup, "tables": []}, False
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for shape in args.shapes:
        for table in measure(shape, args):
            inexact |= any(not own["exact"] for way, own in table.get("errors", {}).items() if "tree" in way)
            figures["tables"].append({"shape": shape, **table})
            args.out.write_text(json.dumps(figures, indent=1))
    print(f"\nThe figures are in {args.out}.")
    raise SystemExit(inexact or bool(failed_kernels()))


if __name__ == "__main__":
    main()
