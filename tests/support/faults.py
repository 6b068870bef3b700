"""Loaded into Ray's workers, this fails the episodes whose "step:rollout" matches the pattern in FAIL_EPISODES."""

import os
import re

from verl_ext.trainer.agent_loop import EpisodeLoop

play = EpisodeLoop._play


async def play_or_fail(self, ext, params, row):
    if re.fullmatch(os.environ["FAIL_EPISODES"], f"{row['global_steps']}:{row['session_id']}"):
        raise ConnectionError("the retriever is down")
    return await play(self, ext, params, row)


EpisodeLoop._play = play_or_fail
