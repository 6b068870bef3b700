"""The OpenAI Agents SDK, which speaks the Responses API. It needs `pip install openai-agents`."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool, set_tracing_disabled
from pydantic import BaseModel

from ragen_tasks.episode import Session

set_tracing_disabled(True)


class Finding(BaseModel):
    evidence: str
    answer: str


async def agent(session: Session) -> Finding:
    tools = [function_tool(tool) for tool in session.tools.values()]
    researcher = Agent(name="researcher", model=session.model, tools=tools, output_type=Finding)
    provider = OpenAIProvider(base_url=session.base_url, api_key=session.api_key)
    result = await Runner.run(researcher, session.prompt, run_config=RunConfig(model_provider=provider))
    return result.final_output
