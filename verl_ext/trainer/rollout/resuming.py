"""Replies that span weight updates. verl's client resumes them, but keeps only the first and the last version."""

from typing import Any

from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from ragen_tasks.utils.seeds import derive_seed
from verl_ext.sampling import VERSIONS_FIELD


class _PieceClient(LLMServerClient):
    """Lies under verl's loop, which calls it once for each piece of a reply."""

    async def generate(
        self, request_id: str, *, sampling_params: dict[str, Any], versions: list[int], **options: Any
    ) -> TokenOutput:
        if versions and sampling_params.get("seed") is not None:  # or this piece would repeat the first one's draws
            sampling_params = {**sampling_params, "seed": derive_seed(sampling_params["seed"], len(versions))}
        piece = await super().generate(request_id, sampling_params=sampling_params, **options)
        versions += [piece.extra_fields["global_steps"]] * len(piece.token_ids)
        return piece


class _ResumingClient(FullyAsyncLLMServerClient, _PieceClient):
    """Gives each token's version in the reply's `extra_fields`."""

    async def generate(self, request_id: str, **options: Any) -> TokenOutput:
        versions: list[int] = []
        reply = await super().generate(request_id, versions=versions, **options)
        reply.extra_fields[VERSIONS_FIELD] = versions
        return reply


def resuming(client: type[LLMServerClient]) -> type[LLMServerClient]:
    """A class that sends each piece of a reply as `client` sends a request."""
    return type(f"Resuming{client.__name__}", (_ResumingClient, client), {})
