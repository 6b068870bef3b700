"""The driver that plays an episode on verl's rollout servers and returns it as one packed row."""

import json
import logging
import math
import time
from typing import Any
from uuid import uuid4

import torch
from cachetools import LRUCache, cached
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register

from ragen_tasks.episode import Episode, Instance, StopReason, Transcript
from ragen_tasks.utils.batcher import Batcher
from ragen_tasks.utils.seeds import derive_seed
from verl_ext.config.schema import ExtSettings
from verl_ext.popmask import pack
from verl_ext.rewards.cases import RewardError
from verl_ext.rewards.scorer import Scorer
from verl_ext.sampling import Prompter, Reply
from verl_ext.trainer import NAME
from verl_ext.trainer.cpu.rollout import ROLLOUT
from verl_ext.trainer.dataset import open_tasks
from verl_ext.trainer.host import TaskHost
from verl_ext.trainer.selection import Played
from verl_ext.trainer.storing import batch_this_workers_rows

logger = logging.getLogger(__name__)

Call = tuple[list[int], Reply]


class PackedOutput(AgentLoopOutput):
    """A row with its depths, which travel as a field of their own because verl recomputes `position_ids`."""

    depths: list[int]

    def as_dict(self) -> dict[str, Any]:
        return {**super().as_dict(), "depths": torch.tensor(self.depths)}


class _Worker:
    """What the episodes of one process share. OmegaConf is too slow to read for each of them."""

    def __init__(self, config: Any, tokenizer: Any) -> None:
        ext, rollout = ExtSettings.of(config.ext), config.actor_rollout_ref.rollout
        self.config = config
        self.specs = {name: spec for name, (spec, _) in open_tasks(ext).items()}
        self.hosts = {name: TaskHost(task, ext.hang_seconds) for name, (_, task) in open_tasks(ext).items()}
        # Finished episodes are rated together, while the others play on.
        self.scorer = Batcher(Scorer(ext.rewards, ext.hang_seconds).score, max_size=1024)
        self.prompter = Prompter(tokenizer, dict(config.data.apply_chat_template_kwargs))
        self.rollouts, self.has_log_probs = rollout.n, rollout.calculate_log_probs
        # Seeds slow vLLM's sampler down, so there they are for runs that ask to be repeatable.
        self.seed = (rollout.seed or 0) if rollout.name == ROLLOUT or rollout.full_determinism else None
        self.longest_row = config.data.max_prompt_length + config.data.max_response_length


@cached(LRUCache(maxsize=1), key=lambda config, tokenizer: id(config))  # the worker keeps the id in use
def _worker(config: Any, tokenizer: Any) -> _Worker:
    batch_this_workers_rows()
    return _Worker(config, tokenizer)


@register(NAME)
class EpisodeLoop(AgentLoopBase):
    """verl makes one of these for each episode."""

    def __init__(self, trainer_config: Any, server_manager: Any, tokenizer: Any, **_: Any) -> None:
        # Not verl's __init__: it makes a prompt builder that we do not use, and that warns for every episode.
        self.config, self.server_manager, self.tokenizer = trainer_config.config, server_manager, tokenizer

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> PackedOutput:
        instance = json.loads(row["instance"])
        try:
            self._shared = _worker(self.config, self.tokenizer)
            episode, calls = await self._play(instance, sampling_params, row)
            transcript = episode.transcript
            if transcript.stop_reason is StopReason.FAILED:
                output = _failure(transcript)
            else:
                output = self._output(episode, calls)
                if row.get("training"):  # validation reports outcomes, so it needs no judge
                    await self._rate(output, episode, instance, calls, row)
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
            output = _failure(transcript)
        output.extra_fields |= {
            "place": [int(row["index"]), row["session_id"]],
            "transcript": transcript.model_dump_json(),
        }
        return output

    async def _play(
        self, instance: Instance, params: dict[str, Any], row: dict[str, Any]
    ) -> tuple[Episode, list[Call]]:
        shared, place = self._shared, [int(row[key]) for key in ("global_steps", "index", "session_id")]
        spec, host = shared.specs[row["data_source"]], shared.hosts[row["data_source"]]
        # In training, an instance that comes round again gets new draws of chance.
        rollout = row["session_id"] + (int(row["global_steps"]) * shared.rollouts if row.get("training") else 0)
        request_id = uuid4().hex  # one for the episode keeps it on the server that has cached its context

        async def generate(prompt_ids: list[int], sampling_params: dict[str, Any]) -> Any:
            return await self.server_manager.generate(
                request_id, prompt_ids=prompt_ids, sampling_params=sampling_params
            )

        calls: list[Call] = []
        async with host.playing(instance, rollout) as episode:
            while not episode.done:
                prompt = shared.prompter.encode(episode.messages())
                if len(prompt.ids) + spec.max_tokens > spec.max_context_tokens:
                    await host.stop(episode, StopReason.CONTEXT_OVERFLOW)
                    break
                if shared.seed is not None:
                    params = {**params, "seed": derive_seed(shared.seed, *place, len(calls))}
                reply = await shared.prompter.sample(generate, episode, prompt, params, spec.max_tokens)
                calls.append((prompt.ids, reply))
                await host.step(episode, reply.text)
        for turn, (prompt_ids, reply) in zip(episode.transcript.turns, calls, strict=False):
            turn.prompt_tokens, turn.reply_tokens = len(prompt_ids), len(reply.ids)
            ended = reply.ids[-1] in self.tokenizer.all_special_ids if len(reply.ids) >= spec.max_tokens else True
            turn.cut = not (ended or episode.is_complete(reply.text))
        return episode, calls

    async def _rate(
        self, output: PackedOutput, episode: Episode, instance: Instance, calls: list[Call], row: dict[str, Any]
    ) -> None:
        started, transcript = time.monotonic(), episode.transcript
        rewards = await self._shared.scorer.submit((episode, instance))
        if isinstance(rewards, RewardError):
            raise rewards
        for i, turn in enumerate(transcript.turns):
            turn.process_rewards = {kind: value for kind, own in rewards.items() if (value := own[i]) is not None}
        output.extra_fields["counts"]["judge_seconds"] = time.monotonic() - started
        output.extra_fields["played"] = Played(
            # Groups' names break ties in rejection. These favour no instance, and sort alike in every run.
            group=f"{derive_seed(int(row['global_steps']), int(row['index']))}:{row['uid']}",
            rollout=row["session_id"],
            outcome=transcript.score,
            rewards=rewards,
            reply_tokens=[len(reply.ids) for _, reply in calls],
            row_tokens=len(output.depths),
            task=transcript.task,
            turn_rewards=[turn.reward + turn.penalty for turn in transcript.turns],
        )._asdict()

    def _output(self, episode: Episode, calls: list[Call]) -> PackedOutput:
        transcript = episode.transcript
        if not calls:
            raise ValueError(f"Instance {transcript.instance!r} does not fit in ext.max_context_tokens.")
        for name, value in {**transcript.metrics, "reward": transcript.score}.items():
            if not math.isfinite(value):
                raise ValueError(f"Instance {transcript.instance!r} gave the {name} {value}.")
        row = pack((prompt, reply.ids) for prompt, reply in calls)
        start, length = len(calls[0][0]), len(row.input_ids)
        if length > self._shared.longest_row:
            raise ValueError(f"A row has {length} tokens. Raise data.max_response_length to {length - start}.")

        replies = [reply for _, reply in calls]
        log_probs = None
        if self._shared.has_log_probs:
            log_probs = torch.zeros(length)
            log_probs[row.loss_mask] = torch.tensor([value for reply in replies for value in reply.log_probs])
        versions = [version for reply in replies for version in reply.weight_versions if version is not None]
        return PackedOutput(
            prompt_ids=row.input_ids[:start].tolist(),
            response_ids=row.input_ids[start:].tolist(),
            response_mask=row.loss_mask[start:].int().tolist(),
            response_logprobs=None if log_probs is None else log_probs[start:].tolist(),
            depths=row.position_ids.tolist(),
            reward_score=transcript.score,  # verl puts it on the last token, which in a packed row is a sampled one
            num_turns=len(replies),
            metrics=AgentLoopMetrics(),
            extra_fields={
                "min_global_steps": min(versions, default=None),
                "max_global_steps": max(versions, default=None),
                "reward_extra_info": {**transcript.metrics, "success_rate": float(transcript.success)},
                "counts": episode.counts(),
                # Any edit of the context counts as a pop: a window's, or a template's that drops reasoning.
                "sampled_before_pop": int(row.loss_mask[row.position_ids == torch.arange(length)].sum()),
            },
        )


def _failure(transcript: Transcript) -> PackedOutput:
    """A row that the trainer takes out and counts. Given an error, verl would go on with a smaller batch."""
    return PackedOutput(
        prompt_ids=[0],
        response_ids=[0],
        response_mask=[0],
        depths=[0, 1],
        reward_score=0.0,
        metrics=AgentLoopMetrics(),
        extra_fields={"failure": transcript.failure or "the task gave no cause"},
    )
