"""Loaded into Ray's workers, this fails the episodes whose "step:rollout" matches the pattern in FAIL_EPISODES.

Those that match CRASH_EPISODES take their process with them.
"""

import os
import re
import signal

from verl_ext.trainer.rollout.agent_loop import EpisodeLoop

play = EpisodeLoop._play


async def play_or_fail(self, instance, params, row):
    place = f"{row['global_steps']}:{row['session_id']}"
    if re.fullmatch(os.environ.get("CRASH_EPISODES", ""), place):
        os.kill(os.getpid(), signal.SIGKILL)
    if re.fullmatch(os.environ["FAIL_EPISODES"], place):
        raise ConnectionError("the retriever is down")
    return await play(self, instance, params, row)


EpisodeLoop._play = play_or_fail
