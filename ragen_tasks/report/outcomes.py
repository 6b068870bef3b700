"""How an episode ended and how hard its instance is, in words."""

from bisect import bisect

from ragen_tasks.episode import StopReason, Transcript
from ragen_tasks.results.played import Played

SOLVED = "Solved"

_ENDINGS = {
    StopReason.TURN_LIMIT: "Out of turns",
    StopReason.ACTION_LIMIT: "Out of actions",
    StopReason.CONTEXT_OVERFLOW: "Context overflow",
    StopReason.FAILED: "Server failure",
    None: "Unfinished",
}
_LOST = {
    "bandit": "Wrong arm",
    "frozenlake": "Fell into a hole",
    "webshop": "Wrong purchase",
    "agentic_rag": "Wrong answer",
}
_BANDS = (10, 30, 50)  # random play's chance, in percent


def kind_of(played: Played) -> str | None:
    """Transcripts do not name their kind, but its metrics give it away."""
    metrics = {name for transcript in played.transcripts for name in transcript.metrics}
    return played.kind or ("agentic_rag" if "pops" in metrics else "webshop" if "purchased" in metrics else None)


def outcome(transcript: Transcript, kind: str | None) -> str:
    """One reason for each episode. Running out of turns is put down to the replies if most of them held no action."""
    turns, reason = transcript.turns, transcript.stop_reason
    if transcript.success and reason is not StopReason.FAILED:
        return SOLVED
    if reason is StopReason.FINISHED:
        return _LOST.get(kind or "", "Lost")
    idle = [turn for turn in turns if not turn.actions]
    if reason is not StopReason.TURN_LIMIT or 2 * len(idle) <= len(turns):
        return _ENDINGS[reason]
    causes = [
        "Invalid actions" if turn.well_formed else "Cut replies" if turn.cut else "Malformed replies" for turn in idle
    ]
    return max(causes, key=causes.count)


def difficulty(played: Played, instance_id: str) -> tuple[float, str] | None:
    """A place in the order from easy to hard, and a label. None where nothing is known of the instance."""
    instance, bounds = played.instances.get(instance_id, {}), played.bounds.get(instance_id)
    if grade := played.groups[instance_id][0].grade:
        return 0, grade.replace("_", " ")
    for key, unit in (("path", "hop"), ("options", "option")):  # of a made-up world, and of a shopping goal
        if isinstance(parts := instance.get(key), list | dict):
            return len(parts), f"{len(parts)} {unit}{'s' * (len(parts) != 1)}"
    if bounds and bounds.floor is not None:
        band, edges = bisect(_BANDS, 100 * bounds.floor), (0, *_BANDS, 100)
        return -band, f"Random play wins {edges[band]} to {edges[band + 1]}%"
    return None
