"""The agent. Any code that speaks OpenAI's chat API can stand here."""

from openai import AsyncOpenAI

from ragen_tasks.episode import Session


async def agent(session: Session) -> str:
    """Searches four times, and returns the final answer."""
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:

        async def ask(*lines: str) -> str:
            content = "\n".join([session.prompt, *lines])
            response = await client.chat.completions.create(
                model=session.model, messages=[{"role": "user", "content": content}]
            )
            return response.choices[0].message.content or ""

        found: list[str] = []
        for _ in range(4):
            query = await ask(*found, "Reply with the next search query alone.")
            found.append(await session.tools["search"](query))
        return await ask(*found, "Reply with the answer alone.")
