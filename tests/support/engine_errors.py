"""Runs verl's engines on the cases in cases.jsonl, on one rank and on two, against separate passes of a plain model."""

import multiprocessing
import os
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from omegaconf import OmegaConf
from peft import get_peft_model
from torch.distributed.tensor import distribute_tensor
from transformers import AutoConfig, LlamaForCausalLM

from support import read_rows, write_rows
from support.calls import random_group, separate_outputs
from support.engines import batch_of, join_ranks, start_engine
from support.verl_runs import compose_config
from verl_ext.popmask import Row, pack

# With two ranks, the first gets more pops and tokens, and the second a row like those that verl pads a batch with.
EPISODES = [*random_group(1, size=4), *random_group(2), []]
PADDING = Row(torch.full((8,), 2), torch.arange(8), torch.zeros(8, dtype=torch.bool))
ROWS = [pack(calls) if calls else PADDING for calls in EPISODES]
TEMPERATURE, ENTROPY_BONUS = 0.7, 0.1
STOCK_FORWARD = LlamaForCausalLM.forward  # verl's fused kernels replace it in the class


def weights(engine):
    return {name: weight.detach().full_tensor().clone() for name, weight in engine.module.named_parameters()}


def plain_copy(engine, path, lora):
    """The engine's model with eager attention and no FSDP. Its adapter, if any, is first made to matter."""
    for name, weight in engine.module.named_parameters():
        if "lora_B" in name:
            drawn = 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
            weight.data.copy_(distribute_tensor(drawn, weight.device_mesh, weight.placements))
    config = AutoConfig.from_pretrained(path, num_labels=1, attn_implementation="eager")
    model = next(cls for cls in type(engine._model).__mro__ if cls.__module__.startswith("transformers"))(config)
    if lora:
        model = get_peft_model(model, engine.module.peft_config["default"])
    for name, weight in weights(engine).items():
        model.get_parameter(name).data.copy_(weight)
    return model.eval()


def expected_outputs(model, role):
    with patch.object(LlamaForCausalLM, "forward", STOCK_FORWARD):
        outputs = torch.cat([separate_outputs(model, calls) for calls in EPISODES if calls])
    if role == "critic":
        return {"values": outputs[:, 0]}
    policy = torch.distributions.Categorical(logits=outputs / TEMPERATURE)
    sampled = torch.cat([row.input_ids[row.loss_mask] for row in ROWS])
    return {"log_probs": policy.log_prob(sampled), "entropy": policy.entropy()}


def measure(config, path, mode, role, overrides=(), settings=None):
    os.environ["VERL_EXT_POP_MASK"] = mode
    config = OmegaConf.merge(config, {"actor_rollout_ref": {"model": {"path": path, **dict(overrides)}}})
    lora = config.actor_rollout_ref.model.lora_rank > 0
    torch.manual_seed(0)
    engine, loss = start_engine(config, "actor" if lora else role)
    model = plain_copy(engine, path, lora)
    without_adapter = lora and role == "reference"
    with model.disable_adapter() if without_adapter else nullcontext():
        expected = expected_outputs(model, role)

    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    mine = slice(rank * len(ROWS) // ranks, (rank + 1) * len(ROWS) // ranks)

    def my_rows(values):
        return values.detach().split([int(row.loss_mask.sum()) for row in ROWS])[mine]

    first = next(iter(expected.values()))
    targets = torch.linspace(-1, 1, len(first))
    fields = {"advantages": targets, "returns": targets, "old_log_probs": first, "values": first}
    defaults = {"temperature": TEMPERATURE, "calculate_entropy": True, "max_token_len_per_gpu": 300}
    batch = batch_of(
        ROWS[mine],
        {name: my_rows(values) for name, values in fields.items()},
        **{**defaults, "global_batch_size": len(ROWS), **(settings or {})},
    )
    shapes = []
    engine._model.get_input_embeddings().register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))
    with engine.eval_mode(), engine.disable_adapter() if without_adapter else nullcontext():
        outputs = engine.infer_batch(batch.clone(recurse=False))["model_output"]
    errors = [
        actual[:-1][row.loss_mask[1:]] - wanted
        for name, values in expected.items()
        for actual, row, wanted in zip(outputs[name].unbind(), ROWS[mine], my_rows(values), strict=True)
    ]
    result = {"outputs": torch.cat(errors).abs().max().item(), "passes": [shape.numel() for shape in shapes]}
    if role == "reference":
        return result

    before = weights(engine)
    with engine.train_mode():
        engine.train_batch(batch, loss)
    if role == "critic":
        (0.5 * (first - targets) ** 2).mean().backward()
    else:
        (-targets * first - ENTROPY_BONUS * expected["entropy"]).mean().backward()
    update = torch.cat([(before[name] - weight).flatten() for name, weight in weights(engine).items()])
    gradient = torch.cat([(0 * w if w.grad is None else w.grad).flatten() for w in map(model.get_parameter, before)])
    return {**result, "update": ((update - gradient).norm() / gradient.norm()).item()}


def run_rank(config, rank, ranks):
    join_ranks(Path.cwd(), rank, ranks)
    results = {}
    for case in read_rows(Path("cases.jsonl")):
        name = case.pop("name")
        if case.pop("ranks") == ranks:
            try:
                results[name] = measure(config, **case)
            except ValueError:
                results[name] = {"error": traceback.format_exc()}
            LlamaForCausalLM.forward = STOCK_FORWARD
    write_rows(Path(f"results-{ranks}-{rank}.jsonl"), [results])


if __name__ == "__main__":
    torch.set_num_threads(1)
    # With these the update is minus the gradient, whereas Adam's first step would keep little but its signs.
    plain_descent = ("optimizer=SGD", "lr=1.0", "weight_decay=0.0", "clip_grad=1e9")
    shared = compose_config(
        "+ext=agentic_rag",
        "ext.device=cpu",
        "actor_rollout_ref.actor.use_kl_loss=false",
        f"actor_rollout_ref.actor.entropy_coeff={ENTROPY_BONUS}",
        "+critic.model.load_tokenizer=false",
        f"critic.model.path={read_rows(Path('cases.jsonl'))[0]['path']}",
        *(f"{part}.optim.{setting}" for part in ("actor_rollout_ref.actor", "critic") for setting in plain_descent),
    )
    for places in ([(0, 1)], [(0, 2), (1, 2)]):  # forked, to import verl only once
        with multiprocessing.get_context("fork").Pool(len(places)) as pool:
            pool.starmap_async(run_rank, [(shared, *place) for place in places], chunksize=1).get(timeout=600)
