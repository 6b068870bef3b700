"""From a sharded checkpoint to a folder that transformers, vLLM and lm-eval load."""

import json
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from torch.distributed.tensor import DTensor, Shard
from transformers import AutoTokenizer
from verl.model_merger.base_model_merger import ModelMergerConfig
from verl.model_merger.fsdp_model_merger import FSDPModelMerger

from ragen_tasks.errors import InputError
from ragen_tasks.utils.atomic import new_folder
from verl_ext.processors import copy_processor
from verl_ext.trainer.checkpoints import manifest

ADAPTER = "adapter"
_NEEDED = ("actor/model_", "actor/huggingface/", "actor/fsdp_config", "actor/lora_")


def export(path: Path, out: Path, dtype: str | None = None, trust_remote_code: bool = False) -> str:
    """Write the actor of a checkpoint, or of a run's latest one, with any LoRA merged in. Says what was done."""
    folder = _locate(path)
    state = manifest.read_state(folder, _NEEDED)
    if not any(name.startswith("actor/model_") for name in state.files):
        raise InputError(f"{folder} holds no weights. Train with `model` in actor.checkpoint.save_contents.")
    is_lora = bool(state.run.lora_rank or state.lora_adapter_path)
    dtype = dtype or ("float32" if is_lora else state.dtype)  # 16 bits round most of a small update away
    with new_folder(out) as draft:
        settings = ModelMergerConfig(
            operation="merge",
            backend="fsdp",
            local_dir=str(folder / "actor"),
            hf_model_config_path=str(folder / "actor/huggingface"),
            target_dir=str(draft.parent),
            trust_remote_code=trust_remote_code,
        )
        merger = FSDPModelMerger(settings)
        _merged_model(merger, state, draft / ADAPTER).to(getattr(torch, dtype)).save_pretrained(draft)
        merger.save_generation_config(draft)
        tokenizer = AutoTokenizer.from_pretrained(settings.hf_model_config_path, trust_remote_code=trust_remote_code)
        tokenizer.save_pretrained(draft)
        copy_processor(settings.hf_model_config_path, draft)
    lora = (
        f", with its LoRA merged in. A server that rounds to 16 bits needs the base model and {out / ADAPTER} instead"
    )
    return f"{out} holds step {state.step} in {dtype}{lora if is_lora else ''}."


def _locate(path: Path) -> Path:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run's folder under checkpoints/, or a global_step_N in it.")
    path = path.resolve()
    folder = path.parent if path.name == "actor" else path
    if (folder / "actor").exists() or (folder / manifest.STATE).exists():
        return folder
    if found := manifest.latest(folder, _NEEDED):
        return found
    runs = sorted({str(state.parents[1]) for state in path.glob(f"*/**/global_step_*/{manifest.STATE}")})
    fix = f"Give one of: {', '.join(runs)}" if runs else "Train with trainer.save_freq above 0."
    raise InputError(f"{path} holds no checkpoint. {fix}")


def _merged_model(merger: FSDPModelMerger, state: manifest.CheckpointState, adapter_folder: Path) -> Any:
    """In fp32, so that a LoRA is added before anything is rounded. The LoRA alone is saved in `adapter_folder`.

    verl's `merge_and_save` casts to bf16, and leaves a LoRA beside the base weights, where lm-eval would not see it.
    """
    weights = read_weights(Path(merger.config.local_dir))
    adapter = merger.save_lora_adapter(weights)  # takes its tensors out of the others
    options = {"dtype": torch.float32, "trust_remote_code": merger.config.trust_remote_code}
    auto_class = merger.get_transformers_auto_model_class()
    if weights:
        with torch.device("meta"):
            model_class = type(auto_class.from_config(merger.model_config, **options))
        model, report = model_class.from_pretrained(
            None, config=merger.model_config, state_dict=weights, dtype=torch.float32, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{merger.config.local_dir} lacks {len(missing)} tensors, such as {missing[0]}.")
    else:  # save_lora_only
        model = auto_class.from_pretrained(state.run.model, config=merger.model_config, **options)
    if adapter is None:
        return model
    # verl records only rank and alpha, and an adapter that the run started from may scale in other ways.
    config = PeftConfig.from_pretrained(state.lora_adapter_path or adapter)
    adapted = PeftModel.from_pretrained(model, adapter, config=config)
    config.base_model_name_or_path = state.run.model
    adapted.save_pretrained(str(adapter_folder), save_embedding_layers=False)
    return adapted.merge_and_unload()


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The complete tensors by name, in the dtype that they were saved in.

    `folder` is a role's part of a checkpoint, such as `global_step_3/actor`.
    """
    ranks = json.loads((folder / "fsdp_config.json").read_text(encoding="utf-8-sig"))["world_size"]
    paths = [folder / f"model_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]
    try:  # mapping the files leaves the copies of replicated shards unread
        by_rank = [torch.load(path, map_location="cpu", weights_only=True, mmap=True) for path in paths]
    except pickle.UnpicklingError as error:
        raise InputError(f"{folder} holds more than tensors, and loading it could run code. {error}") from None
    return {name: _joined(name, [saved[name] for saved in by_rank]) for name in by_rank[0]}


def _joined(name: str, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """One tensor from each rank's part of it."""
    first = parts[0]
    if not isinstance(first, DTensor):  # a buffer, or a weight of a model that one rank holds
        if not all(torch.equal(first, other) for other in parts[1:]):
            raise InputError(f"{name} is not sharded, yet it differs between the ranks. Export another checkpoint.")
        return first.clone()
    # Under hybrid sharding the mesh is (replicas, shards), and the first replica's ranks hold everything.
    *replication, placement = first.placements
    if type(placement) is not Shard or not all(other.is_replicate() for other in replication):
        raise InputError(f"{name} is laid out as {first.placements}. Only FSDP's own sharding can be exported.")
    shards = [part.to_local() for part in parts[: first.device_mesh.shape[-1]] if isinstance(part, DTensor)]
    joined = torch.cat(shards, dim=placement.dim).detach()
    if joined.shape != first.shape:
        raise InputError(f"The shards of {name} give the shape {list(joined.shape)}, not {list(first.shape)}.")
    return joined
