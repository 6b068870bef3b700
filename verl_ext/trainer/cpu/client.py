"""How episodes reach the CPU backend's servers.

verl's client makes three Ray calls a request, which cost more than a small model's whole reply. This one sends all
the requests of a moment in one call, and the replies stream back as they end.
"""

import asyncio
import zlib
from collections.abc import Sequence
from typing import Any

from verl.workers.rollout.replica import TokenOutput

#: A call goes out once no request has come for this many seconds.
_PATIENCE = 0.005


class BatchingClient:
    """Stands in for verl's `LLMServerClient`."""

    def __init__(self, servers: Sequence[Any]) -> None:
        self._lines = [_Line(server) for server in servers]

    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any
    ) -> TokenOutput:
        """Equal request ids reach the same server."""
        return await self._lines[zlib.crc32(request_id.encode()) % len(self._lines)].ask(prompt_ids, sampling_params)


class _Line:
    def __init__(self, server: Any) -> None:
        self._server = server
        self._unsent: dict[asyncio.Future[TokenOutput], tuple[list[int], dict[str, Any]]] = {}
        self._calls: set[asyncio.Task[None]] = set()  # the event loop does not keep its tasks alive

    def ask(self, prompt_ids: list[int], sampling_params: dict[str, Any]) -> asyncio.Future[TokenOutput]:
        if not self._unsent:
            self._calls.add(call := asyncio.create_task(self._call()))
            call.add_done_callback(self._calls.remove)
        answer = asyncio.get_running_loop().create_future()
        self._unsent[answer] = prompt_ids, sampling_params
        return answer

    async def _call(self) -> None:
        seen = 0
        while seen < len(self._unsent):
            seen = len(self._unsent)
            await asyncio.sleep(_PATIENCE)
        answers, requests, self._unsent = list(self._unsent), list(self._unsent.values()), {}
        try:
            async for reference in self._server.generate_many.remote(requests):
                for index, result in await reference:
                    _settle(answers[index], result)
        except Exception as error:
            for answer in answers:
                _settle(answer, error)


def _settle(answer: asyncio.Future[TokenOutput], result: TokenOutput | Exception) -> None:
    if answer.done():
        return
    if isinstance(result, Exception):
        answer.set_exception(result)
    else:
        answer.set_result(result)
