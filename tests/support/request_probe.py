"""Loaded into Ray's workers, this records in the folder PROBES each request to a rollout server, with its answer."""

from verl.workers.rollout.llm_server import LLMServerClient

from support.probes import record

_generate = LLMServerClient.generate


async def generate(client, request_id, *, prompt_ids, sampling_params, **options):
    output = await _generate(client, request_id, prompt_ids=prompt_ids, sampling_params=sampling_params, **options)
    answer = {"ids": output.token_ids, "log_probs": output.log_probs, **output.extra_fields}
    record("requests", {"episode": request_id, "prompt": prompt_ids, "params": sampling_params, **answer})
    return output


LLMServerClient.generate = generate
