"""Which steps began in the same state, for GiGPO."""

from ragen_tasks.episode import Episode
from ragen_tasks.utils.seeds import derive_seed


def state_digest(episode: Episode) -> int:
    """Of the environment's state, at whatever turn. Without one, of the latest result, or else of the prompt."""
    transcript = episode.transcript
    if state := episode.environment.state(len(transcript.turns), is_over=False):
        text = state.text if state.position is None else state.position
    else:
        text = next((turn.observation for turn in reversed(transcript.turns) if turn.calls), transcript.prompt)
    return derive_seed(text)
