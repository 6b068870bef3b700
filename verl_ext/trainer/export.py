"""From a sharded checkpoint to a folder that transformers, vLLM and lm-eval load."""

import contextlib
import io
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoTokenizer
from verl.model_merger.base_model_merger import ModelMergerConfig
from verl.model_merger.fsdp_model_merger import FSDPModelMerger

from ragen_tasks.errors import InputError
from ragen_tasks.utils.atomic import new_folder
from verl_ext.trainer import checkpoints

_NEEDED = ("actor/model_", "actor/huggingface/", "actor/fsdp_config", "actor/lora_")


def export(path: Path, out: Path, dtype: str | None = None, trust_remote_code: bool = False) -> str:
    """Write the actor of a checkpoint, or of a run's latest one, with any LoRA merged in. Says what was done."""
    folder = _locate(path)
    state = checkpoints.read_state(folder, _NEEDED)
    if not any(name.startswith("actor/model_") for name in state.files):
        raise InputError(f"{folder} holds no weights. Train with `model` in actor.checkpoint.save_contents.")
    dtype = dtype or state.dtype
    with new_folder(out) as draft:
        settings = ModelMergerConfig(
            operation="merge",
            backend="fsdp",
            local_dir=str(folder / "actor"),
            hf_model_config_path=str(folder / "actor/huggingface"),
            target_dir=str(draft.parent),
            trust_remote_code=trust_remote_code,
        )
        merger = _Merger(settings)
        merger.model(state).to(getattr(torch, dtype)).save_pretrained(draft)
        merger.save_generation_config(draft)
        tokenizer = AutoTokenizer.from_pretrained(settings.hf_model_config_path, trust_remote_code=trust_remote_code)
        tokenizer.save_pretrained(draft)
    return f"{out} holds step {state.step} in {dtype}{', with its LoRA merged in' if state.run.lora_rank else ''}."


def _locate(path: Path) -> Path:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run's folder under checkpoints/, or a global_step_N in it.")
    path = path.resolve()
    folder = path.parent if path.name == "actor" else path
    if (folder / "actor").exists() or (folder / checkpoints.STATE).exists():
        return folder
    if found := checkpoints.latest(folder, _NEEDED):
        return found
    runs = sorted({str(state.parents[1]) for state in path.glob(f"*/**/global_step_*/{checkpoints.STATE}")})
    fix = f"Give one of: {', '.join(runs)}" if runs else "Train with trainer.save_freq above 0."
    raise InputError(f"{path} holds no checkpoint. {fix}")


class _Merger(FSDPModelMerger):
    """verl's merger casts to bf16, and leaves a LoRA beside the base weights, where lm-eval would not see it."""

    def save_hf_model_and_tokenizer(self, state_dict: dict[str, torch.Tensor]) -> None:
        self._weights = state_dict

    def model(self, state: checkpoints.State) -> Any:
        """In fp32, so that a LoRA is added before anything is rounded."""
        with patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor), contextlib.redirect_stdout(io.StringIO()):
            self.merge_and_save()  # no setting turns that cast off
        adapter = self.save_lora_adapter(self._weights)  # takes its tensors out of the others
        options = {"dtype": torch.float32, "trust_remote_code": self.config.trust_remote_code}
        auto_class = self.get_transformers_auto_model_class()
        if self._weights:
            with torch.device("meta"):
                model_class = type(auto_class.from_config(self.model_config, **options))
            model, report = model_class.from_pretrained(
                None, config=self.model_config, state_dict=self._weights, dtype=torch.float32, output_loading_info=True
            )
            if missing := sorted(report["missing_keys"]):
                raise InputError(f"{self.config.local_dir} lacks {len(missing)} tensors, such as {missing[0]}.")
        else:  # save_lora_only
            model = auto_class.from_pretrained(state.run.model, config=self.model_config, **options)
        if adapter is None:
            return model
        # verl records only rank and alpha, and an adapter that the run started from may scale in other ways.
        config = PeftConfig.from_pretrained(state.lora_adapter_path or adapter)
        return PeftModel.from_pretrained(model, adapter, config=config).merge_and_unload()
