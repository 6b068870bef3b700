"""LangGraph, through LangChain's `create_agent`. It needs `pip install langchain langchain-openai`."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langsmith import tracing_context
from pydantic import BaseModel

from ragen_tasks.episode import Session


class Finding(BaseModel):
    evidence: str
    answer: str


async def agent(session: Session) -> Finding:
    model = ChatOpenAI(model=session.model, base_url=session.base_url, api_key=session.api_key)
    graph = create_agent(model, list(session.tools.values()), response_format=Finding)
    with tracing_context(enabled=False):
        state = await graph.ainvoke({"messages": [{"role": "user", "content": session.prompt}]})
    return state.get("structured_response")
