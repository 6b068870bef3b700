"""lm-eval's `vllm` backend, through the method that gives vLLM's own outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm import SamplingParams

from ragen_tasks.harness.backends.base import SAVE_EVERY, Backend, Call, Replies, Reply
from ragen_tasks.metrics import coarse_entropy
from ragen_tasks.utils.seeds import derive_seed


class VllmBackend(Backend):
    entropy_method = "top-k lower bound"

    def identity(self) -> dict[str, Any]:
        settings = {key: self.lm.model_args.get(key) for key in ("model", "revision", "dtype", "quantization", "seed")}
        folders = [Path(name) for name in (settings["model"], getattr(self.lm.lora_request, "lora_path", None)) if name]
        # Training overwrites a checkpoint in place.
        return {**settings, "files": {str(f): f.stat().st_mtime for folder in folders for f in folder.glob("*.*")}}

    def advice(self) -> list[str]:
        return [] if self.lm.batch_size == "auto" else ["vLLM batches best by itself; add --batch_size auto."]

    def generate(self, calls: Sequence[Call]) -> Replies:
        lm = self.lm
        kwargs, stops, _ = lm.modify_gen_kwargs(self.kwargs, eos=lm.tokenizer.decode(lm.eot_token_id) or None)
        size = lm.batch_size
        if size == "auto":  # data-parallel replicas start anew for each batch
            size = 4 * SAVE_EVERY if lm.cache_hook.dbdict is not None and lm.data_parallel_size <= 1 else len(calls)
        for first in range(0, len(calls), size or 1):
            batch = calls[first : first + size]
            sampling = [
                SamplingParams(
                    max_tokens=self.max_tokens,
                    stop=[*stops, *call.stops],
                    seed=derive_seed(lm.model_args["seed"], call.seed),
                    **kwargs,
                )
                for call in batch
            ]
            outputs = lm._model_generate([call.prompt_ids for call in batch], generate=True, sampling_params=sampling)
            for index, (call, output) in enumerate(zip(batch, outputs, strict=True), start=first):
                yield index, self._reply(call, output.outputs[0])

    def _reply(self, call: Call, output: Any) -> Reply:
        if output.finish_reason not in ("stop", "length"):
            return Reply(failure=f"vLLM ended the request with {output.finish_reason!r}")
        cut, entropy = output.finish_reason == "length", None
        if output.logprobs and self.kwargs.get("logprobs"):
            entropy = sum(coarse_entropy(token.logprob for token in step.values()) for step in output.logprobs)
        # vLLM's own text drops an unfinished character, so the next prompt would not be the one of `hf` or of training.
        ends_in_a_token = not cut and not isinstance(output.stop_reason, str)
        text = self.decode(list(output.token_ids)[: -1 if ends_in_a_token else None], call.tools)
        if isinstance(output.stop_reason, str) and output.stop_reason not in call.stops:
            text = text.partition(output.stop_reason)[0]
        return Reply(
            self._whole_reply(call, text, cut), len(call.prompt_ids or ()), len(output.token_ids), cut, entropy
        )
