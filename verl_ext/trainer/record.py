"""What the trainer gets of an episode, beside its tokens."""

from pydantic import BaseModel

from ragen_tasks.episode import StopReason, Transcript

#: The field of verl's store that holds each record, as JSON.
RECORD_FIELD = "episode_record"


class EpisodeRecord(BaseModel):
    """One episode, as the agent loop reports it. Every episode has one, even if it failed."""

    transcript: Transcript
    index: int  # of its instance in the dataset
    sample: int  # which of this batch's rollouts of the instance it is, from 0

    # Of an episode that did not fail.
    counts: dict[str, float] = {}  # each is logged as a mean, `ext/NAME_per_episode`
    packed_tokens: int = 0  # the length of its packed sequence
    reply_tokens: list[int] = []  # sampled, for each turn
    sampled_before_pop: int = 0  # how many of those saw a context that nothing had left

    # Of one that did not fail, in training.
    group: str = ""  # the rollouts of one instance share it
    process_rewards: dict[str, list[float | None]] = {}  # by kind, for each turn; None where the kind does not apply

    @property
    def failure(self) -> str | None:
        """The infrastructure error that ended the episode, which then has no score."""
        if self.transcript.stop_reason is not StopReason.FAILED:
            return None
        return self.transcript.failure or "the task gave no cause"

    @property
    def turn_rewards(self) -> list[float]:
        """Each turn's reward with its penalty. They add up to the transcript's score."""
        return [turn.reward + turn.penalty for turn in self.transcript.turns]
