"""An agent on the plain `openai` client. It runs two sub-agents at once, and each trims its own context."""

import asyncio

from openai import AsyncOpenAI

from ragen_tasks.episode import Session


async def agent(session: Session) -> str:
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:

        async def say(messages: list) -> str:
            response = await client.chat.completions.create(model=session.model, messages=messages)
            return response.choices[0].message.content or ""

        task = {"role": "user", "content": session.prompt}

        async def researcher(order: str) -> str:
            messages, found = [task, {"role": "assistant", "content": "Ready."}, {"role": "user", "content": order}], ""
            for _ in range(2):
                query = await say(messages)
                found = await session.tools["search"](query)
                step = [{"role": "assistant", "content": query}, {"role": "user", "content": f"{found}\nNext query:"}]
                messages = [task, *step]  # only the latest step stays
            return found

        notes = await asyncio.gather(researcher("Give a search query."), researcher("Give another search query."))
        report = {"role": "user", "content": "\n".join([*notes, "Answer:"])}
        return await say([task, {"role": "assistant", "content": "Ready."}, report])
