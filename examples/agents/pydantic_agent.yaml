task: pydantic_agent
extends: agentic_rag_mini
agent: pydantic_agent.py:agent
env: {top_k: 1}
