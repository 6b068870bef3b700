"""The agent loop of long_tail.py, which Ray's workers import."""

import asyncio
import random
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register
from verl.trainer.ppo.v1 import PPOTrainer

from verl_ext.cpu.client import BatchingClient
from verl_ext.trainer import packed_output

PROMPT, REPLY, RESULT, SUMMARY = 600, 40, 400, 60

# verl's own client would cost the stock run three Ray calls a request.
PPOTrainer.get_llm_client = lambda self: BatchingClient(self.config, self.llm_server_manager.server_handles)


def tokens(rng, count):
    return rng.choices(range(3, 64), k=count)


@register("long_tail")
class LongTail(AgentLoopBase):
    async def run(self, sampling_params, **row):
        plan, request_id, segments = row["extra_info"], uuid4().hex, []
        rng, kept = random.Random(f"{plan['index']} {row['session_id']}"), tokens(random.Random(plan["index"]), PROMPT)

        async def ask(context, count):
            params = {**sampling_params, "max_tokens": count}
            reply = await self.server_manager.generate(request_id, prompt_ids=context, sampling_params=params)
            segments[-1].append((context, reply))
            return reply.token_ids

        turns = max(1, round(plan["turns"] * rng.uniform(0.75, 1.25)))
        for turn in range(turns):
            if turn % 2 == 0:
                context = kept
                segments.append([])
            context = context + await ask(context, REPLY) + tokens(rng, RESULT)
            if turn < turns - 1:
                await asyncio.sleep(plan["tool_seconds"])
                kept = kept + await ask(context, SUMMARY) if turn % 2 else kept
        if "ext" in self.config:
            return packed_output([call for segment in segments for call in segment], rng.random())
        reward = rng.random()
        return [as_chain(packed_output(segment, reward)) for segment in segments]


def as_chain(packed):
    fields = packed.model_dump(include={*AgentLoopOutput.model_fields} - {"metrics"})
    return AgentLoopOutput(**fields, metrics=AgentLoopMetrics())
