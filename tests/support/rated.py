"""Scripted episodes over a few passages, and reward settings."""

import re
from functools import cache

from ragen_tasks.spec import load_spec
from verl_ext.algorithms.rewards.settings import RewardSettings

QUESTION = {
    "id": "q",
    "question": "In which town was the director of Glass Harbour born?",
    "answers": ["Tromvik"],
    "passages": [
        ["Glass Harbour (film)", "Glass Harbour is a drama of 1961. Its director was Edda Lunde. It won two prizes."],
        ["Edda Lunde", "Edda Lunde made eleven pictures. Lunde was born in Tromvik. She retired early."],
        ["Turnips", "Turnips are root vegetables. They like cool weather."],
        ["Comets", "Comets are icy bodies. " + " ".join(f"tail{i}" for i in range(80))],
    ],
}
FILM, DIRECTOR, TURNIPS, COMETS = (f"<search>{q}</search>" for q in ("harbour", "eleven", "turnips", "comets"))
RIGHT, WRONG = "<conclusion>Tromvik</conclusion>", "<conclusion>Oslo</conclusion>"


@cache
def _task():
    return load_spec("agentic_rag_mini", {"max_turns": 40}).open()


def play(*replies, instance=QUESTION):
    """The transcript and its instance, as a scorer takes them."""
    task = _task()
    episode = task.start(instance, 0)
    for reply in replies:
        if not episode.done:
            episode.step(reply)
    return episode.transcript, instance


def reward_settings(**changes):
    return RewardSettings.parse({"format": 0.1, "retrieval": 0.2, "memory": 0.2, **changes}, "ext.rewards")


def brevity(transcript, instance):
    """A user's own reward."""
    return [float(len(turn.reply) < 26) for turn in transcript.turns]


def record_of(transcript, process_rewards=None, group="q", sample=0, **fields):
    """As the agent loop reports an episode, with a token for each word and tag."""
    from verl_ext.trainer.rollout.records import EpisodeRecord

    tokens = [len(re.findall(r"<.*?>|\w+", turn.reply)) + 1 for turn in transcript.turns]
    return EpisodeRecord(
        transcript=transcript,
        index=0,
        sample=sample,
        group=group,
        process_rewards=process_rewards or {},
        **{"reply_tokens": tokens, "packed_tokens": sum(tokens), **fields},
    )


def assigner(*overrides, recipe="agentic_rag"):
    from support.verl_runs import varied
    from verl_ext.trainer.credit.assignment import Assigner

    return Assigner(varied(recipe, *overrides))
