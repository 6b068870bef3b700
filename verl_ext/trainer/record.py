"""What the trainer gets of an episode, beside its tokens."""

from pydantic import BaseModel

from ragen_tasks.episode import StopReason, Transcript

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

    @property
    def turn_rewards(self) -> list[float]:
        """Each turn's reward with its penalty. They add up to the transcript's score."""
        return [turn.reward + turn.penalty for turn in self.transcript.turns]
