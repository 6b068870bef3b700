"""How episodes reach the CPU backend's servers.

verl's client makes three Ray calls a request, which cost more than a small model's whole reply. This one sends all
the requests of a moment in one call, and the replies stream back as they end.
"""

import asyncio
import sys
import zlib
from collections.abc import Sequence
from typing import Any

from ray.actor import ActorHandle
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from ragen_tasks.utils.batcher import Batcher

#: A call goes out once no request has come for this many seconds.
_PATIENCE = 0.005

_Request = tuple[list[int], dict[str, Any]]  # prompt ids and sampling parameters
_Answer = asyncio.Future[TokenOutput]


class BatchingClient(LLMServerClient):
    """Goes to the servers without verl's load balancer."""

    def __init__(self, config: Any, servers: Sequence[ActorHandle], **options: Any) -> None:
        super().__init__(config, **options)
        self._lines = [_Line(server) for server in servers]

    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any
    ) -> TokenOutput:
        """Equal request ids reach the same server."""
        return await self._lines[zlib.crc32(request_id.encode()) % len(self._lines)].ask(prompt_ids, sampling_params)


class _Line:
    """The calls to one server."""

    def __init__(self, server: ActorHandle) -> None:
        self._server = server
        self._batcher: Batcher[_Request, _Answer] = Batcher(self._send, max_size=sys.maxsize, patience=_PATIENCE)
        self._calls: set[asyncio.Task[None]] = set()  # the event loop does not keep its tasks alive

    async def ask(self, prompt_ids: list[int], sampling_params: dict[str, Any]) -> TokenOutput:
        answer = await self._batcher.submit((prompt_ids, sampling_params))
        return await answer

    async def _send(self, requests: list[_Request]) -> list[_Answer]:
        """Start a call without waiting for it, so that the next one can go out meanwhile."""
        answers = [asyncio.get_running_loop().create_future() for _ in requests]
        call = asyncio.create_task(self._call(requests, answers))
        self._calls.add(call)
        call.add_done_callback(self._calls.remove)
        return answers

    async def _call(self, requests: list[_Request], answers: list[_Answer]) -> None:
        try:
            async for reference in self._server.generate_many.remote(requests):
                for index, result in await reference:
                    _settle(answers[index], result)
        except Exception as error:
            for answer in answers:
                _settle(answer, error)


def _settle(answer: _Answer, result: TokenOutput | Exception) -> None:
    if answer.done():
        return
    if isinstance(result, Exception):
        answer.set_exception(result)
    else:
        answer.set_result(result)
