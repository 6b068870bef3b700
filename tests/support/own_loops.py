"""What a user of stock verl brings: a Parquet file, a reward function, a tool and agent loops."""

import asyncio
import json
import re
import zlib
from uuid import uuid4

import pandas as pd
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, register
from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser

from ragen_tasks import load_task
from verl_ext.trainer import packed_output

TOOLS = '''
from verl.tools.function_tool import function_tool

@function_tool
def search(query: str) -> str:
    """Look something up.

    Args:
        query: What to look for.
    """
    return "The mentor of Bo is Ki."
'''


def write_recipe(folder, loops, rows=4):
    """Gives the overrides for a file whose rows take turns at these loops, with prompts that the tiny agent knows."""
    task = load_task("agentic_rag_mini", env={"train_size": 2 * rows})
    table = [
        {
            "prompt": task.start(instance).messages(),
            "data_source": "mine",
            "agent_name": loops[number % len(loops)],
            "reward_model": {"ground_truth": "yes"},
            "extra_info": {"index": number},
        }
        for number, instance in enumerate(task.instances("train"))
    ]
    pd.DataFrame(table[:rows]).to_parquet(folder / "train.parquet")
    pd.DataFrame(table[rows:]).to_parquet(folder / "test.parquet")
    (folder / "tools.py").write_text(TOOLS)
    tools = {"function_tool_path": folder / "tools.py", "format": "search_tags", "max_assistant_turns": 3}
    return [
        *(f"data.train_files={folder}/train.parquet", f"data.val_files={folder}/test.parquet"),
        *(f"data.train_batch_size={rows}", "data.max_prompt_length=1024", "data.max_response_length=200"),
        *("reward.custom_reward_function.path=pkg://support.own_loops", "algorithm.adv_estimator=grpo"),
        *(f"actor_rollout_ref.rollout.multi_turn.{key}={value}" for key, value in tools.items()),
    ]


def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"score": zlib.crc32(solution_str.encode()) % 100 / 100, "saw_a_prompt": "assistant" in solution_str}


@ToolParser.register("search_tags")
class SearchTags(ToolParser):
    async def extract_tool_calls(self, responses_ids, tools=None):
        text = self.tokenizer.decode(responses_ids, skip_special_tokens=True)
        queries = re.findall("<search>(.*?)</search>", text)
        return text, [FunctionCall(name="search", arguments=json.dumps({"query": query})) for query in queries]


@register("branching")
class Branching(AgentLoopBase):
    """Two sub-agents at once, and then a call that has forgotten the first of them."""

    async def run(self, sampling_params, **row):
        calls, request_id = [], uuid4().hex

        async def ask(messages):
            prompt_ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            output = await self.server_manager.generate(
                request_id, prompt_ids=prompt_ids, sampling_params=sampling_params
            )
            calls.append((prompt_ids, output))
            reply = self.tokenizer.decode(output.token_ids, skip_special_tokens=True)
            return [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": "Go on."}]

        _, second = await asyncio.gather(ask(list(row["raw_prompt"])), ask(list(row["raw_prompt"])))
        await ask(second)
        return packed_output(calls)
