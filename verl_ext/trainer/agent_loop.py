"""The driver that plays an episode on verl's rollout servers and returns it as one packed row."""

import json
import logging
import time
from typing import Any
from uuid import uuid4

import torch
from cachetools import LRUCache, cached
from omegaconf import DictConfig
from pydantic import Field
from transformers import PreTrainedTokenizerBase
from verl.experimental.agent_loop.agent_loop import (
    AgentLoopBase,
    AgentLoopMetrics,
    AgentLoopOutput,
    DictConfigWrap,
    register,
)
from verl.workers.rollout.llm_server import LLMServerClient

from ragen_tasks.episode import Episode, Instance, StopReason, Transcript, rollout
from ragen_tasks.utils.batcher import Batcher
from ragen_tasks.utils.seeds import derive_seed
from verl_ext.config.schema import ExtSettings
from verl_ext.popmask import pack
from verl_ext.rewards.cases import RewardError
from verl_ext.rewards.scorer import Scorer
from verl_ext.sampling import SampledCall, ServerPolicy
from verl_ext.trainer import NAME, TRANSFORMERS_ROLLOUT
from verl_ext.trainer.dataset import open_tasks
from verl_ext.trainer.record import RECORD_FIELD, EpisodeRecord
from verl_ext.trainer.storing import batch_this_workers_rows

logger = logging.getLogger(__name__)


class PackedOutput(AgentLoopOutput):
    """A packed sequence and its episode's record. Depths are a field too, because verl recomputes `position_ids`."""

    depths: list[int]
    record: EpisodeRecord = Field(exclude=True)

    def as_dict(self) -> dict[str, Any]:
        """The fields that verl stores."""
        return {**super().as_dict(), "depths": torch.tensor(self.depths), RECORD_FIELD: self.record.model_dump_json()}


class _Worker:
    """What the episodes of one process share. OmegaConf is too slow to read for each of them."""

    def __init__(self, config: DictConfig) -> None:
        ext, server = ExtSettings.of(config.ext), config.actor_rollout_ref.rollout
        self.config = config
        self.tasks = {name: task for name, (_, task) in open_tasks(ext).items()}
        # Finished episodes are rated together, while the others play on.
        self.scorer = Batcher(Scorer(ext.rewards, ext.hang_seconds).score, max_size=1024)
        self.template_kwargs = dict(config.data.apply_chat_template_kwargs)
        self.rollouts, self.has_log_probs = server.n, server.calculate_log_probs
        # Seeds slow vLLM's sampler down, so there they are for runs that ask to be repeatable.
        self.seed = (server.seed or 0) if server.name == TRANSFORMERS_ROLLOUT or server.full_determinism else None
        self.longest_row = config.data.max_prompt_length + config.data.max_response_length


@cached(LRUCache(maxsize=1), key=id)  # the worker keeps the id in use
def _worker(config: DictConfig) -> _Worker:
    batch_this_workers_rows()
    return _Worker(config)


@register(NAME)
class EpisodeLoop(AgentLoopBase):
    """verl makes one of these for each episode."""

    def __init__(
        self,
        trainer_config: DictConfigWrap,
        server_manager: LLMServerClient,
        tokenizer: PreTrainedTokenizerBase,
        **_: Any,
    ) -> None:
        # Not verl's __init__: it makes a prompt builder that we do not use, and that warns for every episode.
        self.config, self.server_manager, self.tokenizer = trainer_config.config, server_manager, tokenizer

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> PackedOutput:
        """Play the dataset's `row`. An error comes back in the record, and is never raised."""
        instance = json.loads(row["instance"])
        try:
            self._shared = _worker(self.config)
            episode, calls = await self._play(instance, sampling_params, row)
            if episode.transcript.stop_reason is StopReason.FAILED:
                return _failure(episode.transcript, row)
            output = self._output(episode, calls, row)
            if row.get("training"):  # validation reports outcomes, so it needs no judge
                await self._rate(output.record, instance, row)
            return output
        except Exception as error:
            logger.exception("An episode of %s failed", row["data_source"])
            transcript = Transcript(
                task=row["data_source"],
                instance=instance["id"],
                rollout=row["session_id"],
                prompt="",
                stop_reason=StopReason.FAILED,
                failure=str(error) if isinstance(error, RewardError) else f"{type(error).__name__}: {error}",
            )
            return _failure(transcript, row)

    async def _play(
        self, instance: Instance, params: dict[str, Any], row: dict[str, Any]
    ) -> tuple[Episode, list[SampledCall]]:
        shared, step, sample = self._shared, int(row["global_steps"]), int(row["session_id"])
        request_id = uuid4().hex  # one for the episode keeps it on the server that has cached its context

        async def generate(prompt_ids: list[int], sampling_params: dict[str, Any]) -> Any:
            return await self.server_manager.generate(
                request_id, prompt_ids=prompt_ids, sampling_params=sampling_params
            )

        seed = None if shared.seed is None else [shared.seed, step, int(row["index"]), sample]
        policy = ServerPolicy(generate, self.tokenizer, shared.template_kwargs, params, seed)
        # In training, an instance that comes round again meets new randomness.
        number = sample + step * shared.rollouts if row.get("training") else sample
        episode = shared.tasks[row["data_source"]].episode(instance, number)
        await rollout(episode, policy)
        return episode, policy.calls

    async def _rate(self, record: EpisodeRecord, instance: Instance, row: dict[str, Any]) -> None:
        started = time.monotonic()
        rewards = await self._shared.scorer.submit((record.transcript, instance))
        if isinstance(rewards, RewardError):
            raise rewards
        for i, turn in enumerate(record.transcript.turns):
            turn.process_rewards = {kind: value for kind, own in rewards.items() if (value := own[i]) is not None}
        record.counts["judge_seconds"] = time.monotonic() - started
        record.process_rewards = {kind: list(by_turn) for kind, by_turn in rewards.items()}
        # Groups' names break ties in rejection. These favour no instance, and sort alike in every run.
        record.group = f"{derive_seed(int(row['global_steps']), record.index)}:{row['uid']}"

    def _output(self, episode: Episode, calls: list[SampledCall], row: dict[str, Any]) -> PackedOutput:
        transcript = episode.transcript
        if not calls:
            raise ValueError(f"Instance {transcript.instance!r} does not fit in ext.max_context_tokens.")
        packed = pack((call.prompt_ids, call.reply_ids) for call in calls)
        start, length = len(calls[0].prompt_ids), len(packed.input_ids)
        if length > self._shared.longest_row:
            raise ValueError(f"A row has {length} tokens. Raise data.max_response_length to {length - start}.")

        log_probs = None
        if self._shared.has_log_probs:
            log_probs = torch.zeros(length)
            log_probs[packed.loss_mask] = torch.tensor([value for call in calls for value in call.log_probs])
        versions = [version for call in calls for version in call.weight_versions]
        record = EpisodeRecord(
            transcript=transcript,
            index=int(row["index"]),
            sample=row["session_id"],
            counts=episode.counts(),
            packed_tokens=length,
            reply_tokens=[len(call.reply_ids) for call in calls],
            # Any edit of the context counts as a pop: a window's, or a template's that drops reasoning.
            sampled_before_pop=int(packed.loss_mask[packed.position_ids == torch.arange(length)].sum()),
        )
        return PackedOutput(
            record=record,
            prompt_ids=packed.input_ids[:start].tolist(),
            response_ids=packed.input_ids[start:].tolist(),
            response_mask=packed.loss_mask[start:].int().tolist(),
            response_logprobs=None if log_probs is None else log_probs[start:].tolist(),
            depths=packed.position_ids.tolist(),
            reward_score=transcript.score,  # verl puts it on the last token, which in a packed row is a sampled one
            num_turns=len(calls),
            metrics=AgentLoopMetrics(),
            extra_fields={  # the keys that verl reads
                "min_global_steps": min(versions, default=None),
                "max_global_steps": max(versions, default=None),
                "reward_extra_info": {**transcript.metrics, "success_rate": float(transcript.success)},
            },
        )


def _failure(transcript: Transcript, row: dict[str, Any]) -> PackedOutput:
    """A row that the trainer takes out and counts. Given an error, verl would go on with a smaller batch."""
    return PackedOutput(
        prompt_ids=[0],
        response_ids=[0],
        response_mask=[0],
        depths=[0, 1],
        reward_score=0.0,
        metrics=AgentLoopMetrics(),
        record=EpisodeRecord(transcript=transcript, index=int(row["index"]), sample=row["session_id"]),
    )
