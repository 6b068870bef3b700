task: agents_sdk
extends: agentic_rag_mini
agent: agents_sdk.py:agent
env: {top_k: 1}
