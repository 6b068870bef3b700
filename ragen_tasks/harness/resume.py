"""Finished calls, kept in the file of --use_cache so that a killed run goes on where it was.

lm-eval's own entries are keyed by prompt alone, so all rollouts of an instance would get one reply.
"""

import hashlib
import json

from ragen_tasks.episode import Transcript
from ragen_tasks.harness.backends import Backend, Call, Reply

FORMAT = "ragen-call-1"  # a stored format: the key below, and the fields of `Reply`


class CallCache:
    """Without --use_cache, it keeps nothing."""

    def __init__(self, backend: Backend) -> None:
        self._db = backend.lm.cache_hook.dbdict  # requests of our own type bypass CachingLM
        strips = getattr(backend.lm, "think_end_token", None)
        self._model = None if self._db is None else [backend.identity(), backend.kwargs, strips]

    def _key(self, episode: Transcript, number: int | None, call: Call) -> str:
        """The prompt stands for the task's settings. So a run with more rollouts or instances reuses a smaller one."""
        parts = [self._model, episode.instance, episode.rollout, number, call.seed, call.prompt, *call.tools]
        return f"{FORMAT}:{hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()}"

    def get(self, episode: Transcript, number: int | None, call: Call) -> Reply | None:
        stored = None if self._db is None else self._db.get(self._key(episode, number, call))
        return None if stored is None else Reply(**json.loads(stored))

    def put(self, episode: Transcript, number: int | None, call: Call, reply: Reply) -> None:
        """A refusal is not kept: it cost nothing, and the server may be mended."""
        if self._db is not None and reply.failure is None and not reply.overflow:
            self._db[self._key(episode, number, call)] = json.dumps(reply._asdict())
            self._db.commit()  # waits until it is written
