"""pydantic-ai, which sends no telemetry unless it is told to. It needs `pip install pydantic-ai-slim`."""

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from ragen_tasks.episode import Session


class Finding(BaseModel):
    evidence: str
    answer: str


async def agent(session: Session) -> Finding:
    provider = OpenAIProvider(base_url=session.base_url, api_key=session.api_key)
    model = OpenAIResponsesModel(session.model, provider=provider)
    async with Agent(model, tools=list(session.tools.values()), output_type=Finding) as researcher:
        return (await researcher.run(session.prompt)).output
