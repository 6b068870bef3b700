"""Runs verl's engines on the cases in cases.jsonl, on one rank and on two, against separate passes of a plain model."""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

import torch
from omegaconf import OmegaConf
from peft import get_peft_model
from tensordict import NonTensorStack
from torch.distributed.tensor import distribute_tensor
from torch.distributions import Categorical
from transformers import AutoConfig

from support import read_rows, write_rows
from support.calls import random_group, separate_outputs
from support.engines import batch_of, join_ranks, start_engine, tensordict_utils
from support.verl_runs import compose_config
from verl_ext.popmask import Row, pack
from verl_ext.trainer.engine.passes import SKIP_ZERO_ADVANTAGE
from verl_ext.trainer.engine.shortcuts import ON_POLICY, RECALL

# With two ranks, the first gets more pops and tokens, and the second a row like those that verl pads a batch with.
EPISODES = [*random_group(1, size=4), *random_group(2), []]
PADDING = Row(torch.full((8,), 2), torch.arange(8), torch.zeros(8, dtype=torch.bool))
ROWS = [pack(calls) if calls else PADDING for calls in EPISODES]
SAMPLED = [int(row.loss_mask.sum()) for row in ROWS]
TARGETS = torch.linspace(-1, 1, sum(SAMPLED))  # advantages or returns
TEMPERATURE, ENTROPY_BONUS = 0.7, 0.1
STOCK_FORWARDS = {
    kind: kind.forward
    for family in ("llama", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "lfm2", "gpt_oss")
    for kind in vars(import_module(f"transformers.models.{family}.modeling_{family}")).values()
    if isinstance(kind, type) and issubclass(kind, torch.nn.Module)
}


@import_module("verl.trainer.ppo.core_algos").register_policy_loss("users_own")
def ratio_of_the_whole_batch(old_log_prob, log_prob, advantages, response_mask, **_):
    return ((log_prob - old_log_prob) * advantages * response_mask).sum().div(10).exp() - 1, {}


def weights(engine):
    return {name: weight.detach().full_tensor().clone() for name, weight in engine.module.named_parameters()}


@contextmanager
def stock_classes():
    """verl's patches replace forward passes in transformers' classes, for good."""
    patched = {kind: kind.forward for kind in STOCK_FORWARDS}
    for kind, forward in STOCK_FORWARDS.items():
        kind.forward = forward
    yield
    for kind, forward in patched.items():
        kind.forward = forward


def make_adapter_matter(engine):
    for name, weight in engine.module.named_parameters():
        if "lora_B" in name:
            drawn = 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
            weight.data.copy_(distribute_tensor(drawn, weight.device_mesh, weight.placements))


def oracle(engine, values, role, temperatures):
    """The outputs of a model with these weights, eager attention and no FSDP, and a way to a loss's gradient."""
    config = AutoConfig.from_pretrained(engine.model_config.path, num_labels=1, attn_implementation="eager")
    model = next(cls for cls in type(engine._model).__mro__ if cls.__module__.startswith("transformers"))(config)
    if adapter := getattr(engine.module, "peft_config", None):
        model = get_peft_model(model, adapter["default"])
    for name, weight in values.items():
        model.get_parameter(name).data.copy_(weight)
    with stock_classes(), model.disable_adapter() if adapter and role == "reference" else nullcontext():
        logits = torch.cat([separate_outputs(model.eval(), calls) for calls in EPISODES if calls])
    if role == "critic":
        outputs = {"values": logits[:, 0]}
    else:
        policy = Categorical(logits=logits / temperatures.repeat_interleave(torch.tensor(SAMPLED))[:, None])
        log_probs = policy.log_prob(torch.cat([row.input_ids[row.loss_mask] for row in ROWS]))
        outputs = {"log_probs": log_probs, "entropy": policy.entropy(), "sum_pi_squared": policy.probs.square().sum(1)}

    def gradient_of(loss):
        model.zero_grad()
        loss.backward(retain_graph=True)
        return torch.cat([(0 * w if w.grad is None else w.grad).flatten() for w in map(model.get_parameter, values)])

    return outputs, gradient_of


def unsplit_loss(loss, outputs, batch_for, ranks):
    """verl's own loss of each rank's whole share, on the oracle's outputs."""
    losses = []
    for rank in range(ranks):
        mine, batch = share(rank, ranks), batch_for(rank)
        tensordict_utils.assign_non_tensor(batch, dp_size=ranks, batch_num_tokens=sum(SAMPLED))
        nested = {}
        for name, values in outputs.items():
            rows = zip(ROWS[mine], values.split(SAMPLED)[mine], strict=True)
            placed = [torch.zeros(len(row.loss_mask)).masked_scatter(row.loss_mask.roll(-1), own) for row, own in rows]
            nested[name] = torch.nested.as_nested_tensor(placed, layout=torch.jagged)
        torch.manual_seed(0)
        losses.append(loss(model_output=nested, data=batch)[0])
    return losses


def share(rank, ranks):
    return slice(rank * len(ROWS) // ranks, (rank + 1) * len(ROWS) // ranks)


def measure(config, oracles, path, mode, role, overrides, settings):
    os.environ["VERL_EXT_POP_MASK"] = mode
    actor = {"fsdp_config": overrides.pop("fsdp_config", {})}
    objective = overrides.pop("objective", {})
    changes = {"actor_rollout_ref": {"model": {"path": path, **overrides}, "actor": actor}, "critic": {}}
    (changes["critic"] if role == "critic" else actor).update(objective)
    config = OmegaConf.merge(config, changes)
    lora, fused = "lora_rank" in overrides, "use_fused_kernels" in overrides
    torch.manual_seed(0)
    engine, loss = start_engine(config, "actor" if lora else role)
    make_adapter_matter(engine)
    before = weights(engine)
    by_row = settings.pop("temperature_by_row", False)
    temperatures = TEMPERATURE + by_row * torch.arange(len(ROWS)) / 10
    idle = tuple(settings.pop("without_advantage", ()))  # these cases have no entropy bonus either
    targets = torch.cat([own * (row not in idle) for row, own in enumerate(TARGETS.split(SAMPLED))])
    on_policy, skips = settings.pop("on_policy", False), settings.pop("skips", False)
    reference_first = settings.pop("reference_first", False)
    if (key := (path, role, lora, by_row)) not in oracles:
        oracles[key] = oracle(engine, before, role, temperatures)
    expected, gradient_of = oracles[key]

    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    mine, first = share(rank, ranks), next(iter(expected.values())).detach()
    # For an objective, the old policy differs by so much that some tokens, and some sequences, are clipped.
    old = first + (0.3 * (7 * TARGETS).sin() + 0.2 * (99 * TARGETS).sin() if objective and not on_policy else 0)
    defaults = {"temperature": TEMPERATURE, "max_token_len_per_gpu": 300, "global_batch_size": len(ROWS)}
    defaults |= {"calculate_entropy": True, "calculate_sum_pi_squared": not fused}

    def batch_for(rank, old=old):
        fields, own = (
            {"advantages": targets, "returns": targets, "values": old, "old_log_probs": old},
            share(rank, ranks),
        )
        return batch_of(ROWS[own], {name: v.split(SAMPLED)[own] for name, v in fields.items()}, **defaults | settings)

    batch = batch_for(rank, old * torch.nan if on_policy else old)
    if settings.get("with_image"):
        batch["multi_modal_inputs"] = NonTensorStack(*[{}] * (len(batch) - 1), {"pixel_values": torch.zeros(1)})
    if by_row:
        batch["temperature"] = temperatures[mine]

    shapes = []
    engine._model.get_input_embeddings().register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))

    def infer(info):
        with engine.eval_mode(), engine.disable_adapter() if lora and role == "reference" else nullcontext():
            outputs = engine.infer_batch(with_info(batch, info))["model_output"]
        assert role == "critic" or outputs["log_probs"].dtype == torch.float32  # as the blanks that they replace
        errors = [
            actual[:-1][row.loss_mask[1:]] - wanted
            for name, values in expected.items()
            if not ((fused or on_policy) and name == "sum_pi_squared")
            for actual, row, wanted in zip(outputs[name].unbind(), ROWS[mine], values.split(SAMPLED)[mine], strict=True)
        ]
        return {"outputs": torch.cat(errors).abs().max().item(), "passes": [shape.numel() for shape in shapes]}

    if reference_first:
        with engine.eval_mode(), engine.disable_adapter():
            engine.infer_batch(with_info(batch, {}))
    result = {} if on_policy else infer({})
    if role == "reference":
        return result
    order = list(range(len(batch)))
    shuffled = tensordict_utils.index_select_tensor_dict(batch, order if objective else order[::-1])
    info = {ON_POLICY: on_policy, SKIP_ZERO_ADVANTAGE: skips, "calculate_entropy": not idle}
    torch.manual_seed(0)
    with engine.train_mode():
        output = engine.train_batch(with_info(shuffled, info), loss)
    if objective:
        losses = unsplit_loss(loss, expected, batch_for, ranks)
        result["loss"] = abs(sum(output["loss"]) - losses[rank].item())
        gradient = gradient_of(sum(losses) / ranks)
    elif role == "critic":
        gradient = gradient_of(0.5 * (expected["values"] - targets).square().mean())
    else:
        gradient = gradient_of(
            (-targets * expected["log_probs"] - (not idle) * ENTROPY_BONUS * expected["entropy"]).mean()
        )
    result["update_passes"] = [shape.numel() for shape in shapes[len(result.get("passes", ())) :]]
    result |= infer({RECALL: True}) if on_policy else {}
    result |= {name: int(metric.aggregate()) for name, metric in output["metrics"].items() if "tokens" in name}
    update = torch.cat([(before[name] - weight).flatten() for name, weight in weights(engine).items()])
    return {**result, "update": ((update - gradient).norm() / gradient.norm().clamp(min=1e-6)).item()}


def with_info(batch, info):
    return tensordict_utils.assign_non_tensor(batch.clone(recurse=False), **info)


def run_config():
    # With these the update is minus the gradient, whereas Adam's first step would keep little but its signs.
    plain_descent = ("optimizer=SGD", "lr=1.0", "weight_decay=0.0", "clip_grad=1e9")
    return compose_config(
        "+ext=agentic_rag",
        "ext.device=cpu",
        "actor_rollout_ref.actor.use_kl_loss=false",
        f"actor_rollout_ref.actor.entropy_coeff={ENTROPY_BONUS}",
        "+critic.model.load_tokenizer=false",
        f"critic.model.path={read_rows(Path('cases.jsonl'))[0]['path']}",
        *(f"{part}.optim.{setting}" for part in ("actor_rollout_ref.actor", "critic") for setting in plain_descent),
    )


def run_rank(rank, ranks):
    torch.set_num_threads(1)
    config = run_config()
    join_ranks(Path.cwd(), rank, ranks)
    results, oracles = {}, {}
    for case in read_rows(Path("cases.jsonl")):
        name = case.pop("name")
        if case.pop("ranks") == ranks:
            try:
                results[name] = measure(config, oracles, **case)
            except ValueError:
                results[name] = {"error": traceback.format_exc()}
            for kind, forward in STOCK_FORWARDS.items():
                kind.forward = forward
    write_rows(Path(f"results-{ranks}-{rank}.jsonl"), [results])


if __name__ == "__main__":
    for places in ([(0, 1)], [(0, 2), (1, 2)]):  # not forked: verl's imports may have started threads
        with ProcessPoolExecutor(len(places), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(run_rank, *zip(*places, strict=True)))
