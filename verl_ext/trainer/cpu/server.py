"""The rollout server of the CPU backend."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.replica import TokenOutput

from verl_ext.batcher import Batcher
from verl_ext.trainer.cpu.decoding import Completion, Request, decode


class TransformersServer:
    """Answers as verl's vLLM server does, and decodes concurrent requests as one batch."""

    def __init__(self, rollout_config: Any, model_config: Any) -> None:
        source = omega_conf_to_dataclass(model_config)
        self._model = AutoModelForCausalLM.from_pretrained(
            source.local_path,
            config=source.hf_config,
            dtype=PrecisionType.to_dtype(rollout_config.dtype),
            attn_implementation="sdpa",
            trust_remote_code=source.trust_remote_code,
        ).eval()
        self._tokenizer, self._response_length = source.tokenizer, rollout_config.response_length
        ends = getattr(source.generation_config, "eos_token_id", None)
        self._end_ids = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        if rollout_config.ignore_eos:
            self._end_ids = set()
        self._batcher = Batcher(self._decode, max_size=rollout_config.max_num_seqs, patience=0.05)
        self._weights_version: int | None = None
        self._updated: set[int] = set()

    def _decode(self, requests: list[Request]) -> list[Completion]:
        return decode(self._model, self._tokenizer, self._end_ids, requests)

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> TokenOutput:
        params = {"max_tokens": self._response_length, **sampling_params}
        wants_log_probs = params.pop("logprobs", False)
        if params.pop("repetition_penalty", 1.0) != 1.0:
            raise ValueError("The transformers rollout server has no repetition penalty.")
        completion = await self._batcher.submit(Request(prompt_ids, **params))
        return TokenOutput(
            token_ids=completion.token_ids,
            log_probs=completion.log_probs if wants_log_probs else None,
            stop_reason="completed",
            extra_fields={"global_steps": self._weights_version},
        )

    async def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        """Take one part of an update."""
        own = self._model.state_dict()
        for name, tensor in weights.items():
            if name not in own:
                raise ValueError(f"The trainer sent {name}, which the rollout server's model does not have.")
            own[name].copy_(tensor)
            self._updated.add(own[name].data_ptr())  # tied weights share one address

    async def finish_update(self, global_steps: int | None) -> None:
        stale = [name for name, weight in self._model.named_parameters() if weight.data_ptr() not in self._updated]
        if stale:
            raise ValueError(f"The weight update left out {len(stale)} tensors, such as {stale[0]}.")
        self._updated.clear()
        self._weights_version = global_steps

    async def ready(self) -> None:
        """Returns once the model is loaded."""
