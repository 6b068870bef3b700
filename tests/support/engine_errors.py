"""Writes the largest error of each of verl's engines on packed rows, against separate passes with stock attention."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.engine import EngineRegistry

from support import write_rows
from support.calls import random_calls, separate_log_probs, separate_outputs
from support.verl_runs import compose_config
from verl_ext.popmask import pack


def largest_error(path, role, padding_free):
    config = compose_config("+ext=agentic_rag", "ext.device=cpu", f"actor_rollout_ref.model.path={path}")
    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    model.model_type = "value_model" if role == "critic" else "language_model"
    part = omega_conf_to_dataclass(config.critic if role == "critic" else config.actor_rollout_ref.actor)
    part.engine.forward_only = role == "reference"
    engine = EngineRegistry.new(model.model_type, "fsdp2", model, part.engine, part.optim, part.checkpoint)
    engine.initialize()

    episodes = [random_calls(seed) for seed in range(3)]
    ids, depths, masks = zip(*map(pack, episodes), strict=True)
    plain = [torch.arange(len(row)) for row in ids]
    columns = {"input_ids": ids, "depths": depths, "position_ids": plain, "loss_mask": [m.long() for m in masks]}
    batch = tensordict_utils.get_tensordict(
        {name: torch.nested.as_nested_tensor(list(rows), layout=torch.jagged) for name, rows in columns.items()},
        {"temperature": 1.0, "use_remove_padding": padding_free, "max_token_len_per_gpu": 4096},
    )
    with engine.eval_mode():
        output = engine.infer_batch(batch)["model_output"]["values" if role == "critic" else "log_probs"]
    actual = torch.cat([row[:-1][mask[1:]] for row, mask in zip(output.unbind(), masks, strict=True)])

    if role == "critic":
        stock = AutoModelForTokenClassification.from_pretrained(path, num_labels=1).eval()
        stock.load_state_dict(dict(engine.get_per_tensor_param()[0]))  # the value head is random
        expected = [separate_outputs(stock, calls)[:, 0] for calls in episodes]
    else:
        expected = [separate_log_probs(AutoModelForCausalLM.from_pretrained(path), calls) for calls in episodes]
    return (actual - torch.cat(expected)).abs().max().item()


if __name__ == "__main__":
    initialize_global_process_group_ray()
    errors = {
        f"{role} {layout}": largest_error(sys.argv[1], role, layout == "padding-free")
        for role in ("actor", "reference", "critic")
        for layout in ("padded", "padding-free")
    }
    write_rows(Path("errors.jsonl"), [errors])
