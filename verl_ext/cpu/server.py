"""The rollout server of the CPU backend."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from verl.utils.config import omega_conf_to_dataclass
from verl.utils.model import get_hf_auto_model_class
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.replica import TokenOutput

from ragen_tasks.utils.seeds import derive_seed
from verl_ext.cpu.allocator import release_memory
from verl_ext.cpu.decoding import Decoder, Generation, Request
from verl_ext.cpu.runners import choose_runner
from verl_ext.cpu.weights import Tensors, Weights

#: How many seconds a finished reply waits for others of its call, so that their next turns share a pass.
_HOLD = 0.5


class TransformersServer:
    """Answers as verl's vLLM server does. It is number `rank` of the `replicas` on this machine."""

    def __init__(self, rollout_config: Any, model_config: Any, replicas: int = 1, rank: int = 0) -> None:
        source = omega_conf_to_dataclass(model_config)
        self._model = (
            get_hf_auto_model_class(source.hf_config)
            .from_pretrained(
                source.local_path,
                config=source.hf_config,
                dtype=PrecisionType.to_dtype(rollout_config.dtype),
                attn_implementation=None,  # the model's default, in place of verl's flash attention
                trust_remote_code=source.trust_remote_code,
            )
            .requires_grad_(False)
        )
        self._runner, reason = choose_runner(self._model, 1 / replicas)
        if reason:
            print(f"verl_ext: the rollout server runs this model one request at a time, as {reason}.", flush=True)
        ends = getattr(source.generation_config, "eos_token_id", None)
        end_ids = {source.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._decoder = Decoder(
            self._runner, source.tokenizer, () if rollout_config.ignore_eos else end_ids, rollout_config.max_num_seqs
        )
        self._response_length = rollout_config.response_length
        self._seeds = (rollout_config.seed or 0, rank)
        self._asked: Counter[int] = Counter()  # how often each prompt has come without a seed, under these weights
        self._vocabulary = self._model.get_input_embeddings().num_embeddings
        self._answers: dict[Generation, asyncio.Future[int | None]] = {}  # each gives the weights' version
        self._decoding: asyncio.Task[None] | None = None
        self._weights = Weights(self._model)
        self._version: int | None = None
        self._received: Tensors = {}
        self._resumed = asyncio.Event()

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> TokenOutput:
        while self._decoder.aborts:
            await self._resumed.wait()
        params = {"max_tokens": self._response_length, **sampling_params}
        wants_log_probs = params.pop("logprobs", False)
        if params.pop("repetition_penalty", 1.0) != 1.0:
            raise ValueError("The transformers rollout server has no repetition penalty.")
        if params.get("seed") is None:  # verl's own agent loops send none, and `rollout.seed` must still hold
            prompt = derive_seed(*map(int, prompt_ids))
            self._asked[prompt] += 1
            params["seed"] = derive_seed(*self._seeds, self._version, prompt, self._asked[prompt])
        request = Request(prompt_ids, **params)
        request.check(self._vocabulary)  # here, where a bad request fails alone
        completion = self._decoder.add(request)
        self._answers[completion] = answer = asyncio.get_running_loop().create_future()
        if self._decoding is None or self._decoding.done():
            self._decoding = asyncio.create_task(self._decode())
        version = await answer
        return TokenOutput(
            token_ids=completion.token_ids,
            log_probs=completion.log_probs if wants_log_probs else None,
            stop_reason="aborted" if completion.is_aborted else "completed",
            extra_fields=dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), version),
        )

    async def generate_many(
        self, requests: list[tuple[list[int], dict[str, Any]]]
    ) -> AsyncIterator[list[tuple[int, TokenOutput | BaseException]]]:
        """Yields replies and errors as they come, each with the index of its request."""
        tasks = {asyncio.create_task(self.generate(*request)): index for index, request in enumerate(requests)}
        while tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done, _ = await asyncio.wait(tasks, timeout=_HOLD)
            yield [(tasks.pop(task), task.exception() or task.result()) for task in done]

    async def _decode(self) -> None:
        while self._decoder.busy:
            for completion in await asyncio.to_thread(self._decoder.advance):  # requests keep arriving meanwhile
                if (answer := self._answers.pop(completion)).cancelled():
                    continue
                if completion.error:
                    answer.set_exception(completion.error)
                else:
                    answer.set_result(self._version)

    async def sleep(self) -> None:
        """Finish every request, and give up the keys and values."""
        while self._decoding and not self._decoding.done():
            await asyncio.shield(self._decoding)
        self._runner.reset()
        release_memory()

    async def abort_all_requests(self, **_: Any) -> None:
        """End every request with the tokens that it has. New ones wait for `resume_generation`."""
        self._resumed.clear()
        self._decoder.aborts = True
        await self.sleep()

    async def resume_generation(self) -> None:
        self._decoder.aborts = False
        self._resumed.set()

    async def receive(self, weights: Tensors) -> None:
        """Take one part of an update."""
        self._received.update(weights)

    async def update(self, weights: Tensors, global_steps: int | None, peft_config: dict[str, Any] | None) -> None:
        """Take the last part, and apply the whole: a LoRA adapter if it comes with a config, or else every weight."""
        whole, self._received = {**self._received, **weights}, {}
        await self.sleep()
        if peft_config is None:
            self._weights.replace(whole)
        else:
            self._weights.merge_adapter(whole, peft_config)
        self._version = self._version if global_steps is None else global_steps  # verl sends the same ones without it
        self._asked.clear()
        del whole, weights
        release_memory()

    async def ready(self) -> None:
        """Returns once the model is loaded."""
