"""Times the actor's forward and backward in verl: our engine on packed rows, and the stock one on a row a segment.

    PYTHONPATH=tests scripts/local-ray python benchmarks/actor.py

The model has SmolLM2-135M's shape and random weights, in fp32 on one thread. Figures are CPU seconds an episode.
The episodes are those of pop_mask.py, in a group of 8 with one prompt. The stock engine shares nothing among them, so
it runs only one. It takes its rows one at a time, since with SDPA several rows need padding or a dense mask. Both
engines have the allocator settings that ours makes.
"""

import argparse
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from pop_mask import config_of, episode
from transformers import AutoModelForCausalLM

from support.engines import batch_of, join_ranks, start_engine
from support.verl_runs import compose_config
from verl_ext.popmask import pack
from verl_ext.trainer.engine import transformer_impl
from verl_ext.trainer.micro_batches import split

GROUP, LAYERS = 8, 30


def batch(rows, **settings):
    ones = [torch.ones(int(row.loss_mask.sum())) for row in rows]
    fields = {"advantages": ones, "old_log_probs": [-11 * row for row in ones]}
    return batch_of(rows, fields, temperature=1.0, global_batch_size=len(rows), return_model_output=True, **settings)


def watch_layers(decoder):
    """A list that gets the time whenever a forward or backward pass enters or leaves the layers."""
    times = []

    def note(_, args):
        times.append(time.process_time())
        args[0].register_hook(lambda _: times.append(time.process_time()))

    decoder.rotary_emb.register_forward_pre_hook(note)  # which gets the embeddings, just before the first layer
    decoder.norm.register_forward_pre_hook(note)
    return times


def timed(config, engine_class, rows, **settings):
    """CPU seconds in all and in the layers, and the log-probabilities of the sampled tokens."""
    with redirect_stdout(None):
        engine, loss = start_engine(config, "actor", engine_class)
    with engine.train_mode():
        engine.forward_backward_batch(batch([pack([([1], [2]), ([1], [3, 4])])], **settings), loss)  # to warm up
        data, times = batch(rows, **settings), watch_layers(engine.module.model)
        started = time.process_time()
        output = engine.forward_backward_batch(data, loss)["model_output"]["log_probs"]
        seconds = torch.tensor([time.process_time() - started, sum(times[1::2]) - sum(times[::2])])
    return seconds, torch.cat([out[:-1][row.loss_mask[1:]] for out, row in zip(output.unbind(), rows, strict=True)])


def compare(folder, rounds, args):
    shape = config_of("SmolLM2-135M", num_hidden_layers=args.layers, vocab_size=49152, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder / "model")
    config = compose_config(
        "+ext=agentic_rag",
        "ext.device=cpu",
        "actor_rollout_ref.actor.use_kl_loss=false",
        f"actor_rollout_ref.model.path={folder / 'model'}",
        f"actor_rollout_ref.model.enable_gradient_checkpointing={args.checkpointing}",
        "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    )
    group = [episode(rounds, seed) for seed in range(GROUP)]
    _, parts = split(batch(list(map(pack, group)), max_token_len_per_gpu=args.tokens), True, False, None)
    chosen = [row for part in parts[: args.micro_batches] for row in part]
    ours, actual = timed(config, None, [pack(group[i]) for i in chosen], max_token_len_per_gpu=args.tokens)
    calls = group[chosen[0]]
    segments = [pack(calls[i : i + 2]) for i in range(0, len(calls), 2)]
    stock, expected = timed(
        config, transformer_impl.FSDPEngineWithLMHead, segments, use_dynamic_bsz=False, micro_batch_size_per_gpu=1
    )
    gap = (actual[: len(expected)] - expected).abs().max()
    print(f"{rounds} rounds, {len(parts[0])} rows a micro-batch; log-probabilities differ by at most {gap:.1e}")
    for layers in sorted({args.layers, LAYERS}):
        a, b = (total + inside * (layers / args.layers - 1) for total, inside in (stock, ours / len(chosen)))
        how = "timed" if layers == args.layers else "scaled"
        print(f"  {layers} layers, {how}: stock {a:.1f} s, ours {b:.1f} s, {a / b:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", nargs="+", type=int, default=[4, 12])
    parser.add_argument("--layers", type=int, default=2, help="the time spent in them is scaled up to 30")
    parser.add_argument("--checkpointing", action="store_true", help="without it, 30 layers need over 20 GB")
    parser.add_argument("--tokens", type=int, default=16384, help="in a micro-batch; verl's default")
    parser.add_argument("--micro-batches", type=int, help="run only this many of the group's")
    args = parser.parse_args()

    torch.set_num_threads(1)
    with TemporaryDirectory() as name:
        join_ranks(folder := Path(name))
        for rounds in args.rounds:
            compare(folder, rounds, args)
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
