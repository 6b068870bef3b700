"""verl's FSDP engines with pop_mask attention, for actor, reference and critic."""

from typing import Any
from unittest.mock import patch

import torch
from tensordict import TensorDict
from transformers import AutoModelForTokenClassification
from verl.utils.device import get_device_name
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead, FSDPEngineWithValueHead

from verl_ext.popmask import ATTENTION, guard
from verl_ext.trainer import NAME

_WHERE = {"backend": ["fsdp", "fsdp2"], "device": ["cuda", "cpu"], "vendor": NAME}


@EngineRegistry.register(model_type="language_model", **_WHERE)
class PopMaskEngine(FSDPEngineWithLMHead):
    """Depths become positions only here, for a model that is guarded."""

    def _build_module(self) -> torch.nn.Module:
        self.model_config.hf_config._attn_implementation = ATTENTION
        module = super()._build_module()
        guard(module)
        return module

    def _build_fsdp_module(self, module: torch.nn.Module) -> torch.nn.Module:
        if get_device_name() != "cpu":
            return super()._build_fsdp_module(module)
        # A forward-only model is offloaded to pinned memory, which needs a GPU, and no setting turns that off.
        forward_only, self.engine_config.forward_only = self.engine_config.forward_only, False
        try:
            return super()._build_fsdp_module(module)
        finally:
            self.engine_config.forward_only = forward_only

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict[str, Any], dict[str, Any]]:
        depths, input_ids = micro_batch["depths"], micro_batch["input_ids"]
        if not torch.equal(depths.offsets(), input_ids.offsets()):
            raise RuntimeError("The depths of a micro-batch do not line up with its tokens.")
        micro_batch["position_ids"] = depths
        return super().prepare_model_inputs(micro_batch)


@EngineRegistry.register(model_type="value_model", **_WHERE)
class PopMaskValueEngine(PopMaskEngine, FSDPEngineWithValueHead):
    def _build_module(self) -> torch.nn.Module:
        # verl's loader for critics hard-codes flash attention.
        with patch("verl.utils.model.load_valuehead_model", _load_value_model):
            return super()._build_module()


def _load_value_model(local_path: str, torch_dtype: torch.dtype, model_config: Any, trust_remote_code: bool) -> Any:
    return AutoModelForTokenClassification.from_pretrained(
        local_path, dtype=torch_dtype, config=model_config, trust_remote_code=trust_remote_code
    )
