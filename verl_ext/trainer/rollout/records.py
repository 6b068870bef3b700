"""What the trainer gets of an episode beside its tokens, from our agent loop or from the user's."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import BaseModel
from transfer_queue import KVBatchMeta

from ragen_tasks.episode import StopReason, Transcript, Turn
from ragen_tasks.utils.seeds import derive_seed
from verl_ext.trainer.rollout.store import group_of, read_fields, write_tensors

#: The field of verl's store that holds each record, as JSON.
RECORD_FIELD = "episode_record"
#: The key of a packed sequence's `extra_fields` that holds its `Placement`, where it has no record.
PLACEMENT_FIELD = "packed_placement"


class Placement(BaseModel):
    """Where the model's calls lie in a packed sequence. Lists are in the order of the calls."""

    packed_tokens: int = 0  # the length of the sequence
    reply_tokens: list[int] = []  # how many each call sampled
    reply_starts: list[int] = []  # where those begin in verl's response, which follows the first prompt
    sampled_before_pop: int = 0  # how many of the sequence's first sampled tokens saw all that lies before them
    weight_versions: list[int] = []  # of each sampled token, in the order of the sequence

    @property
    def sampled_places(self) -> list[int]:
        """The place of each sampled token in verl's response, call after call."""
        spans = zip(self.reply_starts, self.reply_tokens, strict=True)
        return [place for start, length in spans for place in range(start, start + length)]


class EpisodeRecord(Placement):
    """One episode, as the agent loop reports it. Every episode has one, even if it failed."""

    transcript: Transcript
    index: int  # of its instance in the dataset
    sample: int  # which of this batch's rollouts of the instance it is, from 0

    # Of an episode that did not fail.
    counts: dict[str, float] = {}  # each is logged as a mean, `ext/NAME_per_episode`

    # Of one that did not fail, in training.
    group: str = ""  # the rollouts of one instance share it
    states: list[int] = []  # under GiGPO, a digest of the state that each turn began in
    process_rewards: dict[str, list[float | None]] = {}  # by kind, for each turn; None where the kind does not apply

    @property
    def failure(self) -> str | None:
        """The infrastructure error that ended the episode, which then has no score."""
        if self.transcript.stop_reason is not StopReason.FAILED:
            return None
        return self.transcript.failure or "the task gave no cause"


def apart_from_the_score(metrics: Mapping[str, float]) -> dict[str, float]:
    """A task's metrics, with its own `reward` as `task_reward`. In verl's logs, `reward` is an episode's score."""
    return {"task_reward" if name == "reward" else name: value for name, value in metrics.items()}


def read_records(batch: KVBatchMeta) -> dict[str, EpisodeRecord]:
    """The record of each episode of a task, by its key."""
    rows = read_fields(batch.partition_id, batch.keys, [RECORD_FIELD])
    return {key: EpisodeRecord.model_validate_json(row[RECORD_FIELD]) for key, row in rows.items()}


def adopt_rows(batch: KVBatchMeta, has_reward_model: bool = False) -> dict[str, EpisodeRecord]:
    """The same for any agent loop's outputs. One that is not from `packed_output` is a chain, and gets its depths."""
    if any(not key.endswith("_0") for key in batch.keys):
        raise RuntimeError(
            "An agent loop returned several outputs for one episode, which rejection and GRPO would take for several "
            "episodes. Return one verl_ext.trainer.packed_output(calls) in their place."
        )
    fields = ["prompts", "loss_mask", "rm_scores", "extra_fields", "data_source"]
    rows = read_fields(batch.partition_id, batch.keys, fields)
    records, chains = {}, {}
    for (key, row), tag in zip(rows.items(), batch.tags, strict=True):
        records[key] = record_of(key, row, tag["global_steps"], tag.get("min_global_steps") or 0)
        if PLACEMENT_FIELD not in row["extra_fields"]:
            chains[key] = torch.arange(tag["seq_len"])
        elif has_reward_model:
            raise RuntimeError(
                "reward.reward_model would read a packed sequence as one text. Turn it off, and give packed_output a "
                "reward_score."
            )
    if chains and batch.partition_id == "train":
        write_tensors(batch.partition_id, list(chains), {"depths": list(chains.values())})
    return records


def record_of(key: str, row: dict[str, Any], step: int, oldest_version: int = 0) -> EpisodeRecord:
    """Each run of sampled tokens counts as a turn, and the last one has the reward. No text is decoded.

    verl's own loops keep no version for each token, so all of theirs count as of the oldest.
    """
    edges = torch.nn.functional.pad(row["loss_mask"].bool().int(), (1, 1)).diff().nonzero().flatten().tolist()
    starts, lengths = edges[::2], [stop - start for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    # verl's own index is 0 for every row of a file without one, and its uid differs from run to run.
    index, sample = zlib.crc32(row["prompts"].numpy().tobytes()), int(key.split("_")[-2])
    transcript = Transcript(
        task=str(row.get("data_source", "unknown")), instance=f"{index:08x}", rollout=sample, prompt=""
    )
    reward = float(row["rm_scores"].sum()) if "rm_scores" in row else 0.0  # a colocated reward model scores later
    if not lengths or not math.isfinite(reward):
        transcript.stop_reason = StopReason.FAILED
        transcript.failure = f"its reward is {reward}" if lengths else "the agent loop gave no sampled token"
        return EpisodeRecord(transcript=transcript, index=index, sample=sample)
    transcript.turns = [Turn(reply="", kept="", well_formed=True, reply_tokens=length) for length in lengths]
    transcript.amend(-1, reward=reward)
    transcript.stop_reason = StopReason.FINISHED
    placement = row["extra_fields"].get(PLACEMENT_FIELD, {})
    return EpisodeRecord(
        transcript=transcript,
        index=index,
        sample=sample,
        group=f"{derive_seed(int(step), index)}:{group_of(key)}",
        packed_tokens=len(row["prompts"]) + len(row["loss_mask"]),
        reply_tokens=lengths,
        reply_starts=starts,
        sampled_before_pop=placement.get("sampled_before_pop", sum(lengths)),
        weight_versions=placement.get("weight_versions", [oldest_version] * sum(lengths)),
    )
