"""Putting what the trainer sends into the rollout server's model."""

from typing import Any

import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from verl.utils.model import convert_weight_keys
from verl.workers.engine.fsdp.utils import unfuse_moe_params

Tensors = dict[str, torch.Tensor]


class Weights:
    """Takes whole updates only. An adapter is merged in the model's own dtype, so decoding pays nothing for it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._base: Tensors | None = None  # kept once there is an adapter: unmerging would pile up rounding errors

    def replace(self, sent: Tensors) -> None:
        # verl's own renaming, so that the names agree. Each expert that it splits off is a view.
        renamed = convert_weight_keys(self._model.state_dict(), self._model)
        own = dict(unfuse_moe_params(renamed.items(), self._model.config.model_type))
        sent = {name.replace(".base_layer.", "."): tensor for name, tensor in sent.items()}
        _check_names(sent, own)
        for name, tensor in sent.items():
            own[name].copy_(tensor)
        self._base = None

    def merge_adapter(self, sent: Tensors, peft_config: dict[str, Any]) -> None:
        """Take the place of any earlier adapter."""
        if self._base is None:
            self._untie()
            self._base = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        else:
            self._model.load_state_dict(self._base)
        # Some ways to initialise an adapter change the base weights.
        wrapped = get_peft_model(self._model, PeftConfig.from_peft_type(**{**peft_config, "init_lora_weights": True}))
        try:
            _check_names(sent, get_peft_model_state_dict(wrapped, save_embedding_layers=False), spare=".base_layer.")
            set_peft_model_state_dict(wrapped, sent)
            wrapped.merge_adapter()
        finally:
            wrapped.unload().eval()

    def _untie(self) -> None:
        """An adapter on the embedding or on the output layer must not reach the other."""
        head = self._model.get_output_embeddings()
        if head.weight is self._model.get_input_embeddings().weight:
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
            self._model.config.tie_word_embeddings = False


def _check_names(sent: Tensors, own: Tensors, spare: str | None = None) -> None:
    """Names that contain `spare` need no counterpart."""
    for name in sent.keys() - own.keys():
        if spare is None or spare not in name:
            raise ValueError(f"The trainer sent {name}, which the rollout server's model does not have.")
    covered = {own[name].data_ptr() for name in sent.keys() & own.keys()}  # tied weights share one address
    if stale := [name for name, tensor in own.items() if tensor.data_ptr() not in covered]:
        raise ValueError(f"The weight update left out {len(stale)} tensors, such as {stale[0]}.")
