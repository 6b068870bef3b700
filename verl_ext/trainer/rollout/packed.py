"""From the model calls of an agent loop to the one packed sequence that verl stores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from pydantic import Field
from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput
from verl.workers.rollout.replica import TokenOutput

from verl_ext.popmask import pack_forest
from verl_ext.sampling import SampledCall
from verl_ext.trainer.rollout.records import PLACEMENT_FIELD, RECORD_FIELD, EpisodeRecord, Placement


class PackedOutput(AgentLoopOutput):
    """A packed sequence. Depths are a field of their own, because verl recomputes `position_ids`."""

    depths: list[int]
    placement: Placement = Field(Placement(), exclude=True)
    record: EpisodeRecord | None = Field(None, exclude=True)  # only an episode of a task has one

    def as_dict(self) -> dict[str, Any]:
        """The fields that verl stores."""
        fields = {**super().as_dict(), "depths": torch.tensor(self.depths)}
        if self.record:
            fields["extra_fields"].pop(PLACEMENT_FIELD, None)  # the record holds it
            fields[RECORD_FIELD] = self.record.model_dump_json()
        return fields


def packed_output(
    calls: Iterable[tuple[Sequence[int], TokenOutput] | SampledCall],
    reward_score: float | None = None,
    extra_fields: Mapping[str, Any] | None = None,
    keep_order: bool = False,
) -> PackedOutput:
    """What an agent loop returns, to be trained on all of its calls in one sequence. It needs a `+ext=` run.

    Each sampled token is trained in the context that it was sampled in. What contexts share is computed once.

    Args:
        calls: For each call, its `prompt_ids` and what `server_manager.generate` returned for them.
        reward_score: The episode's reward. Without it, verl's reward function rates the sampled tokens of all
            calls, in the order of `calls`.
        extra_fields: As in verl's `AgentLoopOutput`.
        keep_order: Lay the calls out in their order, in which verl's GAE then discounts them. A call then shares
            its prefix only with the one before it, which suits an agent that does one thing at a time.
    """
    sampled = [call if isinstance(call, SampledCall) else _sampled_call(*call) for call in calls]
    if not any(call.reply_ids for call in sampled):
        raise ValueError("packed_output needs a call that sampled at least one token.")
    pairs = [(call.prompt_ids, call.reply_ids) for call in sampled]
    row, spans = pack_forest(pairs, keep_order)
    start, length = int(row.loss_mask.int().argmax()), len(row.input_ids)

    log_probs = None
    if any(call.log_probs for call in sampled):
        log_probs = [0.0] * length
        for number, (call, span) in enumerate(zip(sampled, spans, strict=True)):
            if len(call.log_probs) != len(call.reply_ids):
                raise ValueError(
                    f"Call {number} has {len(call.reply_ids)} sampled tokens and {len(call.log_probs)} "
                    "log-probabilities. Pass verl's sampling_params to every call, and leave its output unchanged."
                )
            log_probs[span] = call.log_probs
    laid_out = sorted(zip(spans, sampled, strict=True), key=lambda pair: pair[0].start)
    versions = [version for _, call in laid_out for version in call.weight_versions]
    placement = Placement(
        weight_versions=versions,
        packed_tokens=length,
        reply_tokens=[len(call.reply_ids) for call in sampled],
        reply_starts=[max(span.start - start, 0) for span in spans],
        # Any edit of the context counts as a pop: a window's, or a template's that drops reasoning.
        sampled_before_pop=int(row.loss_mask[row.position_ids == torch.arange(length)].sum()),
    )
    return PackedOutput(
        placement=placement,
        prompt_ids=row.input_ids[:start].tolist(),
        response_ids=row.input_ids[start:].tolist(),
        response_mask=row.loss_mask[start:].int().tolist(),
        response_logprobs=None if log_probs is None else log_probs[start:],
        depths=row.position_ids.tolist(),
        reward_score=reward_score,  # verl puts it on the last token, which in a packed sequence is a sampled one
        num_turns=len(sampled),
        metrics=AgentLoopMetrics(),
        extra_fields={
            "reward_extra_info": {},
            **(extra_fields or {}),
            "min_global_steps": min(versions),
            "max_global_steps": max(versions),
            PLACEMENT_FIELD: placement.model_dump(),
        },
    )


def _sampled_call(prompt_ids: Sequence[int], output: TokenOutput) -> SampledCall:
    if not hasattr(output, "token_ids"):
        raise TypeError(
            "packed_output takes pairs of prompt ids and what server_manager.generate returned for them, "
            f"not of prompt ids and a {type(output).__name__}."
        )
    return SampledCall.of(prompt_ids, output)
