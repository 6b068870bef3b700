"""A person plays an episode, and sees what a model would."""

import re
from contextlib import closing

from ragen_tasks.envs.games.task import SEPARATOR, GameEpisode, reply_with
from ragen_tasks.episode import Episode, Instance, Task


def play(task: Task, instance: Instance, rollout: int) -> None:
    with closing(task.start(instance, rollout)) as episode:
        transcript = episode.transcript
        print(transcript.prompt)
        if isinstance(episode, GameEpisode):
            print("\n(You may type the actions alone. End the input, or press Ctrl-C, to stop.)")
        try:
            while not episode.done:
                task.step([episode], [_as_reply(input("\n> "), episode)])
                print(transcript.turns[-1].observation)
        except (EOFError, KeyboardInterrupt):
            print("\nStopped.")
            return
    verdict = transcript.failure or ("Success" if transcript.success else "No success")
    print(f"\n{verdict}. Turns: {len(transcript.turns)}. Score: {transcript.score:g}.")


def _as_reply(line: str, episode: Episode) -> str:
    if not isinstance(episode, GameEpisode) or "<answer>" in line:
        return line
    words = episode.words
    if words is None or SEPARATOR in line or words.match(line):
        return reply_with([line])
    return reply_with(line.split(",") if any(" " in word for word in words.words) else re.split(r"[,\s]+", line))
