"""Loaded into Ray's workers, this has every fourth instance wait for an update after its first reply.

It also records each update's tokens, and kills the trainer before that of the step in KILL_AT.
"""

import asyncio
import os
import signal
from pathlib import Path

from support.probes import before, record
from verl_ext.trainer.rollout.agent_loop import EpisodeLoop
from verl_ext.trainer.rollout.store import read_fields
from verl_ext.trainer.trainer import ExtTrainer

PATIENCE = 5  # seconds, since a step may need the stragglers to fill its batch
FIELDS = ["input_ids", "depths", "loss_mask", "old_log_probs", "rollout_log_probs", "rollout_is_weights"]
play = EpisodeLoop._play


def updates():
    path = Path(os.environ["PROBES"], "tokens.jsonl")
    return path.stat().st_size if path.exists() else 0


class Straggling:
    def __init__(self, client):
        self.client, self.calls = client, 0

    async def generate(self, *args, **kwargs):
        self.calls += 1
        seen = updates()
        for _ in range(10 * PATIENCE * (self.calls == 2)):
            await asyncio.sleep(0.1)
            if updates() > seen:
                break
        return await self.client.generate(*args, **kwargs)


async def play_slowly(self, instance, params, row):
    if row.get("training") and row["index"] % 4 == 0:
        self.server_manager = Straggling(self.server_manager)
    return await play(self, instance, params, row)


EpisodeLoop._play = play_slowly


@before(ExtTrainer, "_update_actor")
def note_tokens(trainer, batch, metrics):
    if str(trainer.global_steps) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    rows = read_fields(batch.partition_id, batch.keys, FIELDS + ["teacher_logprobs"] * bool(trainer.teacher))
    rows = {key: {name: value.flatten().tolist() for name, value in row.items()} for key, row in rows.items()}
    record("tokens", {"step": trainer.global_steps, "rows": rows})
