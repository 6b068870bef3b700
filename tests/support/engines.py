"""verl's engines and batches without Ray. verl settles its platform at import, so this needs a process of its own."""

import os

os.environ.update(
    VERL_PLATFORM="cpu", VERL_ENGINE_VENDOR="verl_ext", VERL_USE_EXTERNAL_MODULES="verl_ext.trainer.plugin"
)

from functools import partial

import torch
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import ppo_loss, value_loss


def join_ranks(folder, rank=0, ranks=1):
    torch.distributed.init_process_group("gloo", (folder / f"ranks-{ranks}").as_uri(), rank=rank, world_size=ranks)


def start_engine(config, role, engine_class=None):
    """An engine as verl's worker makes it from a run's config, and its loss function."""
    part = omega_conf_to_dataclass(config.critic if role == "critic" else config.actor_rollout_ref.actor)
    model = omega_conf_to_dataclass({**config.actor_rollout_ref.model, "load_tokenizer": False})
    model.model_type = "value_model" if role == "critic" else "language_model"
    part.engine.forward_only = role == "reference"
    make = engine_class or partial(EngineRegistry.new, model.model_type, "fsdp2")
    engine = make(model, part.engine, part.optim, part.checkpoint)
    engine.initialize()
    return engine, partial(value_loss if role == "critic" else ppo_loss, config=part)


def batch_of(rows, fields, **settings):
    """Packed rows as the trainer sends them. Each field has, for each row, one number a sampled token."""
    columns = {}
    for index, (ids, depths, sampled) in enumerate(rows):
        start = int(sampled.int().argmax()) or len(ids) - 1
        mask = sampled[start:]
        row = {"input_ids": ids, "depths": depths, "position_ids": torch.arange(len(ids))}
        row |= {
            "prompts": ids[:start],
            "responses": ids[start:],
            "response_mask": mask.long(),
            "loss_mask": mask.long(),
        }
        row |= {name: torch.zeros(len(mask)).masked_scatter(mask, values[index]) for name, values in fields.items()}
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    nested = {name: torch.nested.as_nested_tensor(values, layout=torch.jagged) for name, values in columns.items()}
    return tensordict_utils.get_tensordict(nested, settings)
