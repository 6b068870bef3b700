"""The driver that plays an episode on verl's rollout servers and returns it as one packed row."""

import asyncio
import json
import logging
import math
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any
from uuid import uuid4

import torch
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register

from ragen_tasks.episode import Episode, Instance, StopReason, Task
from ragen_tasks.seeds import derive_seed
from ragen_tasks.spec import TaskSpec
from verl_ext.advantages import ProcessRewards
from verl_ext.batcher import Batcher
from verl_ext.config.schema import ExtSettings
from verl_ext.popmask import pack
from verl_ext.rewards.cases import RewardError
from verl_ext.rewards.scorer import Scorer
from verl_ext.rewards.settings import RewardSettings
from verl_ext.trainer import NAME
from verl_ext.trainer.cpu.rollout import ROLLOUT
from verl_ext.trainer.dataset import open_tasks
from verl_ext.trainer.sampling import Prompter, Reply
from verl_ext.trainer.selection import Played

logger = logging.getLogger(__name__)

Call = tuple[list[int], Reply]


class PackedOutput(AgentLoopOutput):
    """A row with its depths, which travel as a field of their own because verl recomputes `position_ids`."""

    depths: list[int]

    def as_dict(self) -> dict[str, Any]:
        return {**super().as_dict(), "depths": torch.tensor(self.depths)}


@cache
def _stepper(task: Task) -> Batcher[tuple[Episode, str], None]:
    """Advances a worker's episodes together, off the event loop."""

    def step(turns: list[tuple[Episode, str]]) -> list[None]:
        task.step([episode for episode, _ in turns], [reply for _, reply in turns])
        return [None] * len(turns)

    return Batcher(step, max_size=1024)


@cache
def _places(task: Task) -> AbstractAsyncContextManager[None]:
    """Holds a worker to the task's limit on open episodes."""
    return asyncio.Semaphore(task.max_open_episodes) if task.max_open_episodes else nullcontext()


@lru_cache(maxsize=1)
def _scorer(settings_json: str) -> Batcher[tuple[Episode, Instance], ProcessRewards | RewardError]:
    """Rates a worker's finished episodes together, while the others play on."""
    return Batcher(Scorer(RewardSettings.model_validate_json(settings_json)).score, max_size=1024)


def _failure(cause: str) -> PackedOutput:
    """A row that the trainer takes out and counts. Given an error, verl would go on with a smaller batch."""
    return PackedOutput(
        prompt_ids=[0],
        response_ids=[0],
        response_mask=[0],
        depths=[0, 1],
        reward_score=0.0,
        metrics=AgentLoopMetrics(),
        extra_fields={"failure": cause},
    )


@register(NAME)
class EpisodeLoop(AgentLoopBase):
    """verl makes one of these for each episode."""

    def __init__(self, trainer_config: Any, server_manager: Any, tokenizer: Any, **_: Any) -> None:
        # Not verl's __init__: it makes a prompt builder that we do not use, and that warns for every episode.
        self.config, self.server_manager, self.tokenizer = trainer_config.config, server_manager, tokenizer
        self.rollout_config = self.config.actor_rollout_ref.rollout

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> PackedOutput:
        try:
            ext = ExtSettings.of(self.config.ext)
            episode, calls = await self._play(ext, sampling_params, row)
            if episode.transcript.stop_reason is StopReason.FAILED:
                return _failure(episode.transcript.failure or "the task gave no cause")
            output = self._output(episode, calls, masked=ext.pop_mask != "off")
            # Validation reports outcomes, so it needs no judge.
            return await self._rated(output, ext, episode, calls, row) if row.get("training") else output
        except Exception as error:
            logger.exception("An episode of %s failed", row["data_source"])
            return _failure(f"{type(error).__name__}: {error}")

    async def _play(self, ext: ExtSettings, params: dict[str, Any], row: dict[str, Any]) -> tuple[Episode, list[Call]]:
        spec, task = open_tasks(ext)[row["data_source"]]
        # In training, an instance that comes round again gets new draws of chance.
        rollout = row["session_id"] + (int(row["global_steps"]) * self.rollout_config.n if row.get("training") else 0)
        async with _places(task):
            episode = task.start(json.loads(row["instance"]), rollout)
            try:
                return episode, await self._take_turns(episode, spec, task, params, row)
            finally:
                if not episode.done:
                    episode.close()

    async def _take_turns(
        self, episode: Episode, spec: TaskSpec, task: Task, params: dict[str, Any], row: dict[str, Any]
    ) -> list[Call]:
        prompter = Prompter(self.tokenizer, self.config.data.apply_chat_template_kwargs)
        request_id = uuid4().hex  # one for the episode keeps it on the server that has cached its context

        async def generate(prompt_ids: list[int], sampling_params: dict[str, Any]) -> Any:
            return await self.server_manager.generate(
                request_id, prompt_ids=prompt_ids, sampling_params=sampling_params
            )

        calls: list[Call] = []
        while not episode.done:
            prompt = prompter.encode(episode.messages())
            if len(prompt.ids) + spec.max_tokens > spec.max_context_tokens:
                episode.stop(StopReason.CONTEXT_OVERFLOW)
                break
            # Seeds slow vLLM's sampler down, so there they are for runs that ask to be repeatable.
            if self.rollout_config.name == ROLLOUT or self.rollout_config.full_determinism:
                place = (int(row[key]) for key in ("global_steps", "index", "session_id"))
                params = {**params, "seed": derive_seed(self.rollout_config.seed, *place, len(calls))}
            reply = await prompter.sample(generate, episode, prompt, params, spec.max_tokens)
            calls.append((prompt.ids, reply))
            await _stepper(task).submit((episode, reply.text))
        return calls

    async def _rated(
        self, output: PackedOutput, ext: ExtSettings, episode: Episode, calls: list[Call], row: dict[str, Any]
    ) -> PackedOutput:
        started = time.monotonic()
        rewards = await _scorer(ext.rewards.model_dump_json()).submit((episode, json.loads(row["instance"])))
        if isinstance(rewards, RewardError):
            return _failure(str(rewards))
        output.extra_fields["counts"]["judge_seconds"] = time.monotonic() - started
        output.extra_fields["played"] = Played(
            # Groups' names break ties in rejection. These favour no instance, and sort alike in every run.
            group=f"{derive_seed(int(row['global_steps']), int(row['index']))}:{row['uid']}",
            rollout=row["session_id"],
            outcome=episode.transcript.score,
            rewards=rewards,
            reply_tokens=[len(reply.ids) for _, reply in calls],
            row_tokens=len(output.depths),
        )._asdict()
        return output

    def _output(self, episode: Episode, calls: list[Call], masked: bool) -> PackedOutput:
        transcript, data = episode.transcript, self.config.data
        if not calls:
            raise ValueError(f"Instance {transcript.instance!r} does not fit in ext.max_context_tokens.")
        if not math.isfinite(transcript.score):
            raise ValueError(f"Instance {transcript.instance!r} paid the reward {transcript.score}.")
        row = pack((prompt, reply.ids) for prompt, reply in calls)
        start, length = len(calls[0][0]), len(row.input_ids)
        if length > data.max_prompt_length + data.max_response_length:
            raise ValueError(f"A row has {length} tokens. Raise data.max_response_length to {length - start}.")

        replies = [reply for _, reply in calls]
        log_probs = None
        if self.rollout_config.calculate_log_probs:
            log_probs = torch.zeros(length)
            log_probs[row.loss_mask] = torch.tensor([value for reply in replies for value in reply.log_probs])
        versions = [version for reply in replies for version in reply.weight_versions if version is not None]
        first_pop = next((i for i, turn in enumerate(transcript.turns) if turn.popped), len(replies))
        return PackedOutput(
            prompt_ids=row.input_ids[:start].tolist(),
            response_ids=row.input_ids[start:].tolist(),
            response_mask=row.loss_mask[start:].int().tolist(),
            response_logprobs=None if log_probs is None else log_probs[start:].tolist(),
            depths=row.position_ids.tolist() if masked else list(range(length)),
            reward_score=transcript.score,  # verl puts it on the last token, which in a packed row is a sampled one
            num_turns=len(replies),
            metrics=AgentLoopMetrics(),
            extra_fields={
                "min_global_steps": min(versions, default=None),
                "max_global_steps": max(versions, default=None),
                "reward_extra_info": {**transcript.metrics, "success_rate": float(transcript.success)},
                "counts": episode.counts(),
                "sampled_before_pop": sum(len(reply.ids) for reply in replies[: first_pop + 1]),
            },
        )
