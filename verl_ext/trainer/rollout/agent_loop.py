"""The driver that plays an episode on verl's rollout servers and returns it as one packed sequence."""

import json
import logging
import time
from typing import Any
from uuid import uuid4

from cachetools import LRUCache, cached
from omegaconf import DictConfig
from transformers import PreTrainedTokenizerBase
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, DictConfigWrap, register
from verl.workers.rollout.llm_server import LLMServerClient

from ragen_tasks.episode import Episode, Instance, StopReason, Transcript, rollout
from ragen_tasks.episode.chat.decoding import ReplyDecoder
from ragen_tasks.user_code.blame import Bug
from ragen_tasks.utils.batcher import Batcher
from ragen_tasks.utils.seeds import derive_seed
from verl_ext.algorithms.rewards.cases import RewardError
from verl_ext.algorithms.rewards.scorer import Scorer
from verl_ext.config.view import RunConfig
from verl_ext.sampling import SampledCall, ServerPolicy
from verl_ext.trainer import NAME, TRANSFORMERS_ROLLOUT
from verl_ext.trainer.dataset import open_tasks
from verl_ext.trainer.rollout.packed import PackedOutput, packed_output
from verl_ext.trainer.rollout.records import EpisodeRecord, apart_from_the_score
from verl_ext.trainer.rollout.reward_managers import VerlReward, has_verl_reward
from verl_ext.trainer.rollout.store import batch_this_workers_rows

logger = logging.getLogger(__name__)


class _Worker:
    """What the episodes of one process share. OmegaConf is too slow to read for each of them."""

    def __init__(self, raw: DictConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.config = config = RunConfig(raw)
        ext, server = config.ext, config.rollout
        self.tasks = open_tasks(ext)
        batch_this_workers_rows()
        # Finished episodes are rated together, while the others play on.
        self.scorer = Batcher(Scorer(ext.rewards, ext.hang_seconds).score, max_size=1024)
        self.template_kwargs = dict(config.data.apply_chat_template_kwargs)
        self.decoder = ReplyDecoder(tokenizer, self.template_kwargs, ext.think_end_token)
        self.verl_reward = VerlReward(config, tokenizer) if has_verl_reward(config) else None
        self.rollouts, self.needs_states = server.n, ext.gigpo > 0
        # Seeds slow vLLM's sampler down, so there they are for runs that ask to be repeatable.
        self.seed = (server.seed or 0) if server.name == TRANSFORMERS_ROLLOUT or server.full_determinism else None


_worker = cached(LRUCache(maxsize=1), key=lambda raw, _: id(raw))(_Worker)  # it keeps the id in use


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
        self._states: list[int] = []

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> PackedOutput:
        """Play the dataset's `row`. An error comes back in the record, and is never raised."""
        instance = json.loads(row["instance"])
        try:
            self._shared = _worker(self.config, self.tokenizer)
            episode, calls = await self._play(instance, sampling_params, row)
            if episode.transcript.stop_reason is StopReason.FAILED:
                return _failure(episode.transcript, row)
            output = await self._output(episode, instance, calls, row)
            assert output.record
            if row.get("training"):  # validation reports outcomes, so it needs no judge
                await self._rate(output.record, instance, row)
            return output
        except Exception as error:
            if not isinstance(error, Bug):  # its message has the traceback, and every later episode raises it too
                logger.exception("An episode of %s failed", row["data_source"])
            transcript = Transcript(
                task=row["data_source"],
                instance=instance["id"],
                rollout=row["session_id"],
                prompt="",
                stop_reason=StopReason.FAILED,
                failure=str(error) if isinstance(error, RewardError | Bug) else f"{type(error).__name__}: {error}",
            )
            return _failure(transcript, row)

    async def _play(
        self, instance: Instance, params: dict[str, Any], row: dict[str, Any]
    ) -> tuple[Episode, list[SampledCall]]:
        shared, step, sample = self._shared, int(row["global_steps"]), int(row["session_id"])
        request_id = uuid4().hex  # one for the episode keeps it on the server that has cached its context

        async def generate(prompt_ids: list[int], sampling_params: dict[str, Any]) -> Any:
            if shared.needs_states:
                self._states.append(state_digest(episode))
            return await self.server_manager.generate(
                request_id, prompt_ids=prompt_ids, sampling_params=sampling_params
            )

        seed = None if shared.seed is None else [shared.seed, step, int(row["index"]), sample]
        policy = ServerPolicy(generate, self.tokenizer, shared.template_kwargs, params, seed, shared.decoder)
        # In training, an instance that comes round again meets new randomness.
        number = sample + step * shared.rollouts if row.get("training") else sample
        episode = shared.tasks[row["data_source"]].episode(instance, number)
        await rollout(episode, policy)
        if shared.needs_states and episode.agent:  # its calls may overlap, and all that each began from is its prompt
            self._states = [derive_seed(*call.prompt_ids) for call in policy.calls]
        return episode, policy.calls

    async def _rate(self, record: EpisodeRecord, instance: Instance, row: dict[str, Any]) -> None:
        started = time.monotonic()
        rewards = await self._shared.scorer.submit((record.transcript, instance))
        if isinstance(rewards, RewardError):
            raise rewards
        for i in range(len(record.transcript.turns)):
            rated = {kind: value for kind, own in rewards.items() if (value := own[i]) is not None}
            record.transcript.amend(i, process_rewards=rated)
        record.counts["judge_seconds"] = time.monotonic() - started
        record.process_rewards = {kind: list(by_turn) for kind, by_turn in rewards.items()}
        # Groups' names break ties in rejection. These favour no instance, and sort alike in every run.
        record.group = f"{derive_seed(int(row['global_steps']), record.index)}:{row['uid']}"

    async def _output(
        self, episode: Episode, instance: Instance, calls: list[SampledCall], row: dict[str, Any]
    ) -> PackedOutput:
        transcript = episode.transcript
        if not calls and episode.agent and transcript.stop_reason is not StopReason.CONTEXT_OVERFLOW:
            raise ValueError("The agent sent no request to session.base_url, so there is nothing to train.")
        if not calls:
            raise ValueError(f"Instance {transcript.instance!r} does not fit in ext.max_context_tokens.")
        figures = apart_from_the_score(transcript.metrics) | dict.fromkeys(
            ("success_rate", "acc"), float(transcript.success)
        )
        if self._shared.verl_reward:
            figures |= await self._shared.verl_reward.apply(transcript, instance, calls)
        figures.setdefault("score", transcript.score)
        output = packed_output(calls, transcript.score, {"reward_extra_info": figures}, keep_order=not episode.agent)
        output.record = EpisodeRecord(
            transcript=transcript,
            index=int(row["index"]),
            sample=row["session_id"],
            counts=episode.counts(),
            states=self._states[: len(calls)],
            **dict(output.placement),
        )
        return output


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


def state_digest(episode: Episode) -> int:
    """Of the environment's state, at whatever turn. Without one, of the latest result, or else of the prompt."""
    transcript = episode.transcript
    if state := episode.environment.state(len(transcript.turns), is_over=False):
        text = state.text if state.position is None else state.position
    else:
        text = next((turn.observation for turn in reversed(transcript.turns) if turn.calls), transcript.prompt)
    return derive_seed(text)
