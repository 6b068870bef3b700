"""smolagents' own `ToolCallingAgent`, on the episode's endpoint. It needs `pip install smolagents`."""

import asyncio

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

from ragen_tasks.episode import Session


def agent(session: Session) -> str:
    @tool
    def search(query: str) -> str:
        """Gets passages.

        Args:
            query: What to look for.
        """
        return asyncio.run(session.tools["search"](query))

    model = OpenAIModel(session.model, api_base=session.base_url, api_key=session.api_key)
    return str(ToolCallingAgent([search], model, max_steps=4, verbosity_level=LogLevel.OFF).run(session.prompt))
