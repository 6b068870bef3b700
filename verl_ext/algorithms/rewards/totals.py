"""What an episode is worth in training. No other module changes a reward.

An episode ends with its task's rewards and penalties. `rescore` applies what verl's `reward.` settings make of them,
at once, and that score is logged. `training_rewards` adds the costs that depend on the rest of its group.
"""

from collections.abc import Mapping, Sequence
from operator import add
from statistics import fmean

from ragen_tasks.episode import StopReason, Transcript
from verl_ext.algorithms.advantages import ProcessRewards

#: A search that is rated no higher counts as junk. It is the top of AgenticRAG-R1's band for irrelevant results.
JUNK = 0.3
#: An episode whose reply made the task's code fail scores this much under all others of its group.
ERROR_PENALTY = 0.1


def rescore(transcript: Transcript, score: float, replaces: bool) -> None:
    """Give an episode another score. The change is booked as penalties, so the task's rewards and metrics stay.

    If the score `replaces` the turns' rewards, all of it lies on the last turn. Otherwise only the difference does.
    """
    for number, turn in enumerate(transcript.turns if replaces else ()):
        transcript.amend(number, penalty=-turn.reward)
    transcript.amend(-1, penalty=transcript.turns[-1].penalty + score - transcript.score)


def training_rewards(group: Sequence[Transcript], charges_idling: bool) -> list[list[float]]:
    """The reward of each turn of an instance's episodes. One whose reply made the task's code fail comes last."""
    rewards = [[turn.reward + turn.penalty for turn in transcript.turns] for transcript in group]
    if charges_idling:
        rewards = [list(map(add, own, costs)) for own, costs in zip(rewards, idle_costs(group), strict=True)]
    last = min(map(sum, rewards)) - ERROR_PENALTY
    for transcript, own in zip(group, rewards, strict=True):
        if transcript.stop_reason is StopReason.CODE_ERROR:
            own[-1] += last - sum(own)
    return rewards


def process_worth(rewards: ProcessRewards, weights: Mapping[str, float], limit: float) -> float:
    """An episode's process rewards as one number from 0 to `limit`: the weighted sum of a figure for each kind.

        format      1 / (1 + malformed replies)
        retrieval   the best search's rating, or JUNK if that is higher, / (1 + junk searches)
        memory      1: a pop is compared with other pops, and neither lifts nor lowers its episode
        a user's    its mean

    So nothing but a better search raises it. A junk search counts by how far it is rated under JUNK.
    """
    total = 0.0
    for kind, values in rewards.items():
        total += weights[kind] * _figure(kind, [value for value in values if value is not None])
    return total * limit / max(limit, sum(weights.values()))


def _figure(kind: str, ratings: Sequence[float]) -> float:
    if kind == "format":
        return 1 / (1 + ratings.count(0))
    if kind == "retrieval":
        return max([JUNK, *ratings]) / (1 + sum(max(1 - rating / JUNK, 0) for rating in ratings))
    if kind == "memory":
        return 1.0
    return fmean(ratings) if ratings else 0.0


def idle_costs(group: Sequence[Transcript]) -> list[list[float]]:
    """What to add to each turn's reward, so that where moves cost something, not moving is no way to save.

    It applies to an unsuccessful episode that ran out of turns or of context. A turn without a move or a reward costs
    as much as the group's worst move, and so does each turn that an overflow saved. A memory action costs the
    episode's average move instead. The costs stop where the episode has the group's lowest return, so that its format
    penalties put it last.
    """
    worst_move = min([0.0, *(turn.reward for transcript in group for turn in transcript.turns if turn.moves)])
    lowest_return = min(map(_return, group))
    most_turns = max(len(transcript.turns) for transcript in group)
    costs = []
    for transcript in group:
        own = [0.0] * len(transcript.turns)
        if not transcript.success and transcript.stop_reason in (StopReason.TURN_LIMIT, StopReason.CONTEXT_OVERFLOW):
            own = _turn_costs(transcript, worst_move, most_turns)
        room = lowest_return - _return(transcript)
        costs.append([cost * room / sum(own) for cost in own] if sum(own) < room else own)
    return costs


def _turn_costs(transcript: Transcript, worst_move: float, most_turns: int) -> list[float]:
    moves = [turn.reward for turn in transcript.turns if turn.moves]
    usual_move = min(fmean(moves), 0.0) if moves else worst_move
    costs = []
    for turn in transcript.turns:
        due = usual_move if turn.memory_action else worst_move
        costs.append(0.0 if turn.moves or turn.reward else due)
    if transcript.stop_reason is StopReason.CONTEXT_OVERFLOW:
        costs[-1] += worst_move * (most_turns - len(transcript.turns))
    return costs


def _return(transcript: Transcript) -> float:
    return sum(turn.reward for turn in transcript.turns)
