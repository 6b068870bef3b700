"""Loaded into Ray's workers, this has every fourth instance sample past its end token, for so long that a step ends."""

from support import stragglers
from verl_ext.trainer.rollout.agent_loop import EpisodeLoop


class Rambling:
    def __init__(self, client):
        self.client, self.longer = client, {"max_tokens": 1000, "ignore_eos": True}

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        params, self.longer = sampling_params | self.longer, {}
        return await self.client.generate(request_id, prompt_ids=prompt_ids, sampling_params=params)


async def play_at_length(self, instance, params, row):
    if row.get("training") and row["index"] % 4 == 0 and row["session_id"] == 0:
        self.server_manager = Rambling(self.server_manager)
    return await stragglers.play(self, instance, params, row)


EpisodeLoop._play = play_at_length
